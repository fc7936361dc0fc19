//! The rules for a NIC's switch, which carry allowed traffic between a port and the uplink.
//!
//! mlx5 offloads only ingress rules, so each shortcut makes every test at once and forwards the
//! packet itself. None drops anything: what they don't match is trapped, and filtered in software.

use authkey_net::{Interface, Port};
use ipnet::IpNet;

use super::hook::{ALLOW_SHORTCUT_PRIORITY, Hook, PATH_SHORTCUT_PRIORITY, Rule, TRAP_PRIORITY};
use super::keys;
use crate::Layout;
use crate::rules::{self, Family, Field, Side, TCP, Test, Verdict};

/// Whether the NIC forwards allowed traffic. The `uplink` is the port that leads to the wire.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Offload {
    /// The kernel filters, and the bridge forwards, every frame.
    Off,
    /// The NIC must take every shortcut (`skip_sw`).
    Required { uplink: Interface },
    /// The kernel runs the same shortcuts, so that they can be tried with no such NIC.
    Rehearsed { uplink: Interface },
}

impl Offload {
    pub(super) fn is_required(&self) -> bool {
        matches!(self, Self::Required { .. })
    }

    pub(super) fn uplink(&self) -> Option<&Interface> {
        match self {
            Self::Off => None,
            Self::Required { uplink } | Self::Rehearsed { uplink } => Some(uplink),
        }
    }
}

pub(super) struct Shortcuts<'a> {
    pub(super) layout: &'a Layout,
    pub(super) uplink: &'a Interface,
    /// `skip_sw` or `skip_hw`.
    pub(super) flag: &'static str,
}

/// Without this rule the NIC would forward the rest by its copy of the bridge's table.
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
            for kind in rules::fabric_traffic(side, family) {
                let fields = [vec![side.peer(peer)], kind].concat();
                rules.extend(self.rules(side, family, &fields, PATH_SHORTCUT_PRIORITY));
            }
        }
        rules
    }

    /// Only TCP and RoCE get shortcuts. Other UDP would need a rule before it that drops RoCE.
    pub(super) fn allow_list(&self) -> Vec<Rule> {
        let mut rules = Vec::new();
        for side in self.layout.ports().iter().flat_map(|port| Side::both(self.layout, port)) {
            for family in Family::ALL {
                let mut past_roce = false;
                for (test, verdict) in rules::allow_list(side, family).rules {
                    past_roce |= verdict != Verdict::Pass;
                    let Test::Packet(fields) = test else { continue };
                    let tcp = fields.iter().any(|field| matches!(field, Field::Protocol(_, TCP)));
                    if tcp || !past_roce {
                        rules.extend(self.rules(side, family, &fields, ALLOW_SHORTCUT_PRIORITY));
                    }
                }
            }
        }
        // Two entries may give the same rule.
        rules.sort_by(|a, b| (&a.hook, &a.place, &a.keys).cmp(&(&b.hook, &b.place, &b.keys)));
        rules.dedup_by(|a, b| (&a.hook, &a.place, &a.keys) == (&b.hook, &b.place, &b.keys));
        rules
    }

    /// Gives a rule for each of the host's MACs, addresses and VLANs. There are none if the peer
    /// could be a guarded host, which is not behind the uplink and has its own rules to pass.
    fn rules(&self, side: Side<'_>, family: Family, fields: &[Field], first: u32) -> Vec<Rule> {
        let hosts = || self.layout.ports().iter().flat_map(|port| &port.addresses);
        let is_guarded = fields.iter().any(|field| match field {
            Field::Source(peer) | Field::Destination(peer) => {
                hosts().any(|host| peer.contains(host))
            }
            _ => false,
        });
        if is_guarded {
            return Vec::new();
        }
        // At the NIC's speed, frames for a group would swamp every other enforcer's processors.
        let (from, to, end) = if side.is_from_host() {
            (&side.port.interface, self.uplink, format!("{} src_mac", keys::TO_ONE))
        } else {
            (self.uplink, &side.port.interface, "dst_mac".into())
        };
        let (priority, ip) = family.pick((first, "ip"), (first + 1, "ipv6"));
        let vlans = side.port.vlans.iter().map(|vlan| u16::from(*vlan)).chain([0]);
        let tagged =
            vlans.map(|id| (first + 2, "802.1Q", format!(" vlan_id {id} vlan_ethtype {ip}")));

        let mut rules = Vec::new();
        for (priority, protocol, tag) in tagged.chain([(priority, ip, String::new())]) {
            for address in side.port.addresses.iter().filter(|own| Family::of(**own) == family) {
                let all_fields = [&[side.host(*address)], fields].concat();
                let Some(tests) = keys::offloadable(&all_fields) else { continue };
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
