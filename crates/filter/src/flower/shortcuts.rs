//! The rules for a NIC's switch, which carry allowed traffic between a port and the uplink.
//!
//! mlx5 offloads only ingress rules, so each shortcut makes every test at once and forwards the
//! packet itself. None drops anything: what they don't match is trapped, and judged in software.

use authkey_net::{Interface, Port};
use ipnet::IpNet;

use super::keys;
use super::slot::{Hook, LISTED_SHORTCUT_PRIORITY, PATH_SHORTCUT_PRIORITY, Rule, TRAP_PRIORITY};
use crate::Layout;
use crate::rules::{Family, Field, Side, TCP, Test, Verdict};

pub(super) struct Shortcuts<'a> {
    pub(super) layout: &'a Layout,
    pub(super) uplink: &'a Interface,
    /// `skip_sw` or `skip_hw`.
    pub(super) flag: &'static str,
}

/// Without this the NIC would forward the rest by its copy of the bridge's table.
pub(super) fn trap(device: &Interface) -> String {
    let hook = Hook::ingress(device);
    format!(
        "filter replace {hook} prio {TRAP_PRIORITY} handle 1 protocol all flower skip_sw action trap\n"
    )
}

impl Shortcuts<'_> {
    pub(super) fn path(&self, port: &Port, peer: IpNet) -> Vec<Rule> {
        let family = Family::of(peer.addr());
        let mut rules = Vec::new();
        for side in Side::both(self.layout, port) {
            for kind in Field::fabric(family) {
                let fields = [vec![side.peer(peer)], kind].concat();
                rules.extend(self.rules(side, family, &fields, PATH_SHORTCUT_PRIORITY));
            }
        }
        rules
    }

    /// The allow-list's TCP and RoCE. Other UDP would first need RoCE dropped.
    pub(super) fn listed(&self) -> Vec<Rule> {
        let mut rules = Vec::new();
        for side in self.layout.ports().iter().flat_map(|port| Side::both(self.layout, port)) {
            for family in Family::ALL {
                let mut past_roce = false;
                for (test, verdict) in side.listed(family).rules {
                    past_roce |= verdict != Verdict::Pass;
                    let Test::Packet(fields) = test else { continue };
                    let tcp = fields.iter().any(|field| matches!(field, Field::Protocol(_, TCP)));
                    if tcp || !past_roce {
                        rules.extend(self.rules(side, family, &fields, LISTED_SHORTCUT_PRIORITY));
                    }
                }
            }
        }
        // Two entries may give the same rule.
        rules.sort_by(|a, b| (&a.hook, &a.place, &a.keys).cmp(&(&b.hook, &b.place, &b.keys)));
        rules.dedup_by(|a, b| (&a.hook, &a.place, &a.keys) == (&b.hook, &b.place, &b.keys));
        rules
    }

    /// One for each of the host's MACs, addresses and VLANs. None if the other end could be a
    /// guarded host, which is not behind the uplink and has its own rules to pass.
    fn rules(&self, side: Side<'_>, family: Family, fields: &[Field], first: u32) -> Vec<Rule> {
        let hosts = || self.layout.ports().iter().flat_map(|port| &port.addresses);
        let guarded = fields.iter().any(|field| match field {
            Field::Source(peer) | Field::Destination(peer) => {
                hosts().any(|host| peer.contains(host))
            }
            _ => false,
        });
        // At the NIC's speed, frames for a group would swamp every other enforcer's processors.
        let (from, to, end) = match side.is_from_host() {
            true => (&side.port.interface, self.uplink, format!("{} src_mac", keys::TO_ONE)),
            false => (self.uplink, &side.port.interface, "dst_mac".into()),
        };
        let (priority, ip) = family.pick((first, "ip"), (first + 1, "ipv6"));
        let vlans = side.port.vlans.iter().map(|vlan| u16::from(*vlan)).chain([0]);
        let tagged =
            vlans.map(|id| (first + 2, "802.1Q", format!(" vlan_id {id} vlan_ethtype {ip}")));

        let mut rules = Vec::new();
        for (priority, protocol, tag) in
            tagged.chain([(priority, ip, String::new())]).filter(|_| !guarded)
        {
            for address in side.port.addresses.iter().filter(|own| Family::of(**own) == family) {
                let Some(tests) = keys::offloadable(&[&[side.host(*address)], fields].concat())
                else {
                    continue;
                };
                rules.extend(side.port.macs.iter().map(|mac| Rule {
                    hook: Hook::ingress(from),
                    place: format!("prio {priority}"),
                    protocol,
                    keys: format!("{}{tag} {end} {mac} {tests} ip_flags nofrag", self.flag),
                    redirect: Some(to.clone()),
                    from: None,
                }));
            }
        }
        rules
    }
}
