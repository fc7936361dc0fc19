//! The rules that the kernel runs. They hold the whole policy, with or without offload.

use std::net::IpAddr;

use authkey_net::{Interface, Port};

use super::cookie::Cookie;
use super::hook::{
    ENTRY_PRIORITY, Hook, PATH_PRIORITY, RULE_PRIORITY, Rule, TAGGED_PATH_PRIORITY, chain,
};
use super::keys;
use crate::drops::Counter;
use crate::rules::{self, Chain, Family, Side, Stage, Test, Verdict};
use crate::tool::emit;
use crate::{Direction, DropReason, Layout};

/// Each chain ends with a rule for everything, since tc passes what no rule matches.
const LAST_PRIORITY: u32 = 1000;

/// Sets a hook's first rule, in one step.
pub(super) fn entry(script: &mut String, hook: &Hook, generation: u32, action: &str) {
    let cookie = Cookie::Entry(generation);
    emit!(
        script,
        "filter replace {hook} prio {ENTRY_PRIORITY} handle 1 protocol all flower skip_hw \
         action {action} {cookie}"
    );
}

/// Leads a hook into a generation's chains.
pub(super) fn open(script: &mut String, hook: &Hook, generation: u32) {
    entry(script, hook, generation, &format!("goto chain {}", chain(generation, Stage::Mac)));
}

/// Writes the chains of these ports, which nothing leads to yet. Each port comes with its index.
pub(super) fn chains<'a>(
    script: &mut String,
    layout: &Layout,
    ports: impl Iterator<Item = (usize, &'a Port)>,
    generation: u32,
) {
    for (index, port) in ports {
        for side in Side::both(layout, port) {
            let writer =
                Writer { hook: Hook::of(side), direction: side.direction, index, generation };
            for chain in rules::chains(side) {
                writer.chain(script, &chain);
            }
        }
    }
}

/// Keeps hosts from the bridge's own interface. By now their MAC addresses have been checked.
pub(super) fn guard_bridge<'a>(
    script: &mut String,
    bridge: &Interface,
    ports: impl Iterator<Item = (usize, &'a Port)>,
    generation: u32,
) {
    let hook = Hook::ingress(bridge);
    let place = format!("filter add {hook} chain {}", chain(generation, Stage::Mac));
    let mut add = |priority: u32, rule: &str| {
        emit!(script, "{place} prio {priority} protocol all flower skip_hw {rule}");
    };
    for (index, port) in ports {
        let writer =
            Writer { hook: hook.clone(), direction: Direction::FromHost, index, generation };
        let action = writer.action(Verdict::Drop(DropReason::Local));
        let priority = RULE_PRIORITY + 2 * index as u32;
        for mac in &port.macs {
            // The bridge's own copy of a broadcast is not counted, since the frame itself went on.
            add(priority, &format!("src_mac {mac} {} action drop", keys::TO_GROUP));
            add(priority + 1, &format!("src_mac {mac} {action}"));
        }
    }
    add(LAST_PRIORITY, "action pass");
}

/// A path has a rule for each direction, with and without a VLAN tag.
pub(super) fn path(layout: &Layout, port: &Port, peer: IpAddr, generation: u32) -> Vec<Rule> {
    let family = Family::of(peer);
    let chain = chain(generation, Stage::Paths(family));
    // A guarded host's packets come by its port. Others in its name are forged.
    let owners = layout.ports().iter().filter(|owner| owner.addresses.contains(&peer));
    let by = |port: &Interface| (Some(port.clone()), format!("indev {port} src_ip {peer}"));
    let mut inward = Vec::from_iter(owners.map(|owner| by(&owner.interface)));
    if inward.is_empty() {
        inward.push((None, format!("src_ip {peer}")));
    }

    let ip = family.pick("ip", "ipv6");
    let mut rules = Vec::new();
    let outward = vec![(None, format!("dst_ip {peer}"))];
    for (hook, tests) in Hook::both(&port.interface).iter().zip([outward, inward]) {
        for (from, keys) in tests {
            let tagged = (TAGGED_PATH_PRIORITY, "802.1Q", format!("vlan_ethtype {ip} {keys}"));
            rules.extend([(PATH_PRIORITY, ip, keys), tagged].map(|(priority, protocol, keys)| {
                let place = format!("chain {chain} prio {priority}");
                let keys = format!("skip_hw {keys}");
                Rule {
                    hook: hook.clone(),
                    place,
                    protocol,
                    keys,
                    redirect: None,
                    from: from.clone(),
                }
            }));
        }
    }
    rules
}

struct Writer {
    hook: Hook,
    direction: Direction,
    index: usize,
    generation: u32,
}

impl Writer {
    /// Flower can't see IP options, extension headers or the inside of neighbour discovery, and its
    /// rules within one priority have no order. So a chain's tests of the packet are one u32 list.
    fn chain(&self, script: &mut String, rules: &Chain) {
        let place =
            format!("filter add {} chain {}", self.hook, chain(self.generation, rules.stage));
        let mut count = 0;
        for (test, verdict) in &rules.rules {
            let action = self.action(*verdict);
            match test {
                Test::Link(test) => {
                    for (protocol, keys) in keys::link(*test) {
                        let priority = RULE_PRIORITY + count;
                        count += 1;
                        emit!(
                            script,
                            "{place} prio {priority} protocol {protocol} flower skip_hw {keys} {action}"
                        );
                    }
                }
                Test::Packet(fields) => {
                    for selector in keys::selectors(fields) {
                        // A list keeps its order for 2048 rules.
                        let list = RULE_PRIORITY + count / 2000;
                        count += 1;
                        emit!(
                            script,
                            "{place} prio {list} protocol all u32 skip_hw{selector} {action}"
                        );
                    }
                }
            }
        }
        let action = self.action(rules.otherwise);
        emit!(script, "{place} prio {LAST_PRIORITY} protocol all flower skip_hw {action}");
    }

    fn action(&self, verdict: Verdict) -> String {
        match verdict {
            Verdict::Pass => "action pass".into(),
            Verdict::Goto(stage) => format!("action goto chain {}", chain(self.generation, stage)),
            Verdict::Drop(reason) => {
                let counter = Counter::new(self.index, self.direction, reason);
                format!("action drop {}", Cookie::Drop(self.generation, counter))
            }
        }
    }
}
