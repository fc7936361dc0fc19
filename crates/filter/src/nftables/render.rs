//! Writes scripts for `nft`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use authkey_net::Interface;

use super::listing;
use super::names::{DROP_SET, FALLBACK_TABLE, PORT_TABLE, TABLE, dropped_peer_set, path_set};
use crate::drops::Counter;
use crate::rules::{self, Chain, Family, Field, Link, Side, Stage, Test, Verdict};
use crate::tool::emit;
use crate::{Direction, DropReason, Layout, Path, PathChange, Paths};

/// How many dropped peers of each family are kept between two readings.
const MAX_DROPPED_PEERS: usize = 256;

/// The kernel rounds a timeout down to its ticks, and takes zero to mean "for ever".
const MIN_TIMEOUT: Duration = Duration::from_millis(20);
const MAX_TIMEOUT: Duration = Duration::from_secs(3650 * 86_400);

const TO_GROUP: &str = "ether daddr & 01:00:00:00:00:00 == 01:00:00:00:00:00";
const TO_BRIDGE: &str = "ether daddr & ff:ff:ff:ff:ff:f0 == 01:80:c2:00:00:00";

/// The chains by which the ports' frames enter the rules: each one's name, hook, port and direction.
const ENTRIES: [(&str, &str, &str, Direction); 3] = [
    ("from_hosts", "prerouting", "iifname", Direction::FromHost),
    ("to_hosts", "forward", "oifname", Direction::ToHost),
    ("from_here", "output", "oifname", Direction::ToHost),
];
/// This bit of a frame's mark tells the fallback table that the rules have seen it.
const CHECKED: u32 = 1 << 30;

#[derive(Default)]
pub(super) struct Rules {
    pub(super) script: String,
    chains: BTreeSet<String>,
}

impl Rules {
    fn chain(&mut self, name: &str, hook: Option<&str>, rules: &[String]) {
        emit!(self.script, "\tchain {name} {{");
        if let Some(hook) = hook {
            emit!(self.script, "\t\ttype filter hook {hook} priority -400;");
        }
        for rule in rules {
            emit!(self.script, "\t\t{rule}");
        }
        emit!(self.script, "\t}}");
        self.chains.insert(name.to_owned());
    }

    /// Deletes the other chains of the `old` listing. That takes a transaction of its own, because
    /// older kernels hold a chain until the rules that named it are gone.
    pub(super) fn delete_others(&self, table: &str, old: &str) -> String {
        let unused = listing::chains(old).filter(|chain| !self.chains.contains(*chain));
        unused.map(|chain| format!("delete chain {table} {chain}\n")).collect()
    }
}

/// Replaces every rule of the `old` table, and leaves the paths and the hooks where they are.
pub(super) fn layout(layout: &Layout, old: &str) -> Rules {
    let mut rules = Rules { script: declare_sets(), ..Rules::default() };
    emit!(rules.script, "table {TABLE} {{");
    counter_chains(&mut rules);
    // The bridge's own copy of a broadcast is not counted, since the frame itself went on.
    let not_to_bridge = TO_BRIDGE.replace("==", "!=");
    let mut local = vec![format!("iifname @ports {TO_GROUP} {not_to_bridge} drop")];
    for (index, port) in layout.ports().iter().enumerate() {
        let sides = Side::both(layout, port).map(|side| Writer { side, index });
        for writer in &sides {
            for chain in rules::chains(writer.side) {
                rules.chain(&writer.name(chain.stage), None, &writer.rules(&chain));
            }
        }
        let drop = sides[0].verdict(Verdict::Drop(DropReason::Local));
        local.push(format!("iifname \"{}\" {drop}", port.interface));
    }
    for (name, hook, port, direction) in ENTRIES {
        let mark = format!("{port} @ports meta mark set meta mark | {CHECKED:#x}");
        rules.chain(name, Some(hook), &[mark, format!("{port} vmap @{}", port_map(direction))]);
    }
    rules.chain("to_here", Some("input"), &local);
    emit!(rules.script, "}}");
    update_sets(&mut rules.script, layout, old);
    rules
}

/// Brings the sets of ports and hosts up to date, and touches no element that stays. A frame that
/// is still in the old rules as a transaction ends would find no replaced element, and would pass.
fn update_sets(script: &mut String, layout: &Layout, old: &str) {
    let mut update = |kind: &str, name: &str, new: BTreeMap<String, String>| {
        let gone = listing::keys(old, kind, name).into_iter().filter(|key| !new.contains_key(*key));
        element_command(script, "delete", name, gone.map(String::from));
        element_command(script, "add", name, new.into_iter().map(|(key, value)| key + &value));
    };
    let quoted = |port: &Interface| format!("\"{port}\"");
    update("set", "ports", layout.interfaces().map(|port| (quoted(port), String::new())).collect());
    for direction in Direction::ALL {
        let first = |port| (quoted(port), format!(" : goto {}", name(direction, port, Stage::Mac)));
        update("map", &port_map(direction), layout.interfaces().map(first).collect());
    }
    for family in Family::ALL {
        let hosts = layout.ports().iter().flat_map(|port| &port.addresses);
        let hosts = hosts.filter(|host| Family::of(**host) == family);
        update(
            "set",
            host_set(family),
            hosts.map(|host| (host.to_string(), String::new())).collect(),
        );
    }
}

/// A bridge runs no hook for LLDP or spanning-tree frames: it learns their source, and hands them
/// to the port's own stack. Given another reserved address first, they meet the rules like the
/// rest. A port that is not on a bridge would hand everything to its stack, and send what it is
/// given.
///
/// Each port comes with its index, and whether it is on a bridge. Its chain lasts as long as it
/// does, since a frame could slip between an old hook and a new one.
pub(super) fn ports<'a>(
    ports: impl Iterator<Item = (&'a Interface, u32, bool)>,
    has_egress: bool,
) -> Rules {
    let mut rules = Rules::default();
    emit!(rules.script, "add table {PORT_TABLE}\nflush table {PORT_TABLE}\ntable {PORT_TABLE} {{");
    let reserved = ["ether daddr set 01:80:c2:00:00:0f accept", "drop"];
    let reserved = reserved.map(|step| format!("{TO_BRIDGE} {step}"));
    let closed = ["drop".into()];
    for (port, index, is_bridged) in ports {
        let steps = if is_bridged { &reserved[..] } else { &closed };
        let hook = format!("ingress device \"{port}\"");
        rules.chain(&format!("from/{port}/{index}"), Some(&hook), steps);
        if has_egress && !is_bridged {
            let hook = format!("egress device \"{port}\"");
            rules.chain(&format!("to/{port}/{index}"), Some(&hook), &closed);
        }
    }
    emit!(rules.script, "}}");
    rules
}

/// The owned table that drops the ports' frames which the rules have not seen. It is one line.
pub(super) fn fallback(layout: &Layout) -> String {
    let ports = Vec::from_iter(layout.interfaces().map(|port| format!("\"{port}\""))).join(", ");
    let mut script = format!("table {FALLBACK_TABLE} {{ flags owner; ");
    for (name, hook, port, _) in ENTRIES.into_iter().filter(|_| !ports.is_empty()) {
        script += &format!(
            "chain {name} {{ type filter hook {hook} priority -399; {port} != {{ {ports} }} accept; \
             meta mark & {CHECKED:#x} == 0 drop; meta mark set meta mark & {:#x}; }}; ",
            !CHECKED
        );
    }
    script + "}\n"
}

/// Deletes a table that may not exist.
pub(super) fn delete(table: &str) -> String {
    format!("add table {table}\ndelete table {table}\n")
}

/// Declares the sets, and empties the rules and the counts.
fn declare_sets() -> String {
    let mut script = format!("add table {TABLE}\nflush table {TABLE}\n");
    for map in Direction::ALL.map(port_map) {
        emit!(script, "add map {TABLE} {map} {{ type ifname : verdict; }}");
    }
    let mut add =
        |name: &str, kind: &str| emit!(script, "add set {TABLE} {name} {{ type {kind}; }}");
    add("ports", "ifname");
    add(DROP_SET, "mark; size 65535; flags dynamic");
    for family in Family::ALL {
        let address = family.pick("ipv4_addr", "ipv6_addr");
        add(host_set(family), address);
        let peer_type = format!("mark . {address}; size {MAX_DROPPED_PEERS}; flags dynamic");
        add(dropped_peer_set(family), &peer_type);
        add(path_set(family), &format!("ifname . {address}; flags timeout; gc-interval 1m"));
    }
    for set in Family::ALL.map(dropped_peer_set).into_iter().chain([DROP_SET]) {
        emit!(script, "flush set {TABLE} {set}");
    }
    script
}

/// A frame that is to be dropped gets its counter as its mark, and comes to these chains. All the
/// counters are then one small set, which `nft` can list without fetching the paths.
fn counter_chains(rules: &mut Rules) {
    let count = format!("update @{DROP_SET} {{ meta mark counter }}");
    rules.chain("refuse", None, &[count, "drop".into()]);
    for direction in Direction::ALL {
        let note = |family| {
            format!(
                "add @{} {{ meta mark . {} }}",
                dropped_peer_set(family),
                peer(direction, family)
            )
        };
        let steps = [note(Family::V4), note(Family::V6), "goto refuse".into()];
        rules.chain(&format!("stranger_{}", prefix(direction)), None, &steps);
    }
}

struct Writer<'a> {
    side: Side<'a>,
    index: usize,
}

impl Writer<'_> {
    fn name(&self, stage: Stage) -> String {
        name(self.side.direction, &self.side.port.interface, stage)
    }

    fn rules(&self, chain: &Chain) -> Vec<String> {
        let mut rules = Vec::new();
        let otherwise = self.verdict(chain.otherwise);
        if let Stage::Paths(family) = chain.stage {
            let peer = peer(self.side.direction, family);
            if !self.side.is_from_host() {
                // A guarded host's packets come by its port. Others in its name are forged.
                rules.push(format!("{peer} @{} iifname != @ports {otherwise}", host_set(family)));
            }
            let port = if self.side.is_from_host() { "iifname" } else { "oifname" };
            rules.push(format!("{port} . {peer} @{} accept", path_set(family)));
        }
        for (test, verdict) in &chain.rules {
            let tests = match test {
                Test::Link(test) => link(*test),
                Test::Packet(fields) => vec![Vec::from_iter(fields.iter().map(field)).join(" ")],
            };
            rules.extend(tests.iter().map(|test| format!("{test} {}", self.verdict(*verdict))));
        }
        rules.push(otherwise);
        rules
    }

    fn verdict(&self, verdict: Verdict) -> String {
        match verdict {
            Verdict::Pass => "accept".into(),
            Verdict::Goto(stage) => format!("goto {}", self.name(stage)),
            Verdict::Drop(reason) => {
                let Counter(mark) = Counter::new(self.index, self.side.direction, reason);
                let chain = match reason {
                    DropReason::NoPath => &format!("stranger_{}", prefix(self.side.direction)),
                    _ => "refuse",
                };
                format!("meta mark set {mark:#x} goto {chain} comment \"{}\"", reason.name())
            }
        }
    }
}

fn name(direction: Direction, port: &Interface, stage: Stage) -> String {
    format!("{}/{port}/{}", prefix(direction), stage.name_and_number().0)
}

pub(super) fn port_map(direction: Direction) -> String {
    format!("{}_port", prefix(direction))
}

fn host_set(family: Family) -> &'static str {
    family.pick("hosts4", "hosts6")
}

fn prefix(direction: Direction) -> &'static str {
    if direction == Direction::FromHost { "from" } else { "to" }
}

fn peer(direction: Direction, family: Family) -> String {
    let end = if direction == Direction::FromHost { "daddr" } else { "saddr" };
    format!("{} {end}", family.pick("ip", "ip6"))
}

/// Expressions, of which one matches if the test holds.
fn link(test: Link) -> Vec<String> {
    match test {
        Link::From(mac) => vec![format!("ether saddr {mac}")],
        Link::To(mac) => vec![format!("ether daddr {mac}")],
        Link::ToGroup => vec![TO_GROUP.into()],
        Link::ToBridge => vec![TO_BRIDGE.into()],
        Link::Vlan(id) => vec![format!("ether type 0x8100 vlan id {id}")],
        Link::Tagged(kind) => vec![format!("ether type {kind:#06x}")],
        // `meta protocol` would not do, since in newer kernels it looks past a second tag.
        Link::Carries(kind) => vec![
            format!("ether type {kind:#06x}"),
            format!("ether type 0x8100 vlan type {kind:#06x}"),
        ],
    }
}

fn field(field: &Field) -> String {
    let ip = |address| Family::of(address).pick("ip", "ip6");
    match field {
        Field::Source(network) => format!("{} saddr {network}", ip(network.addr())),
        Field::Destination(network) => format!("{} daddr {network}", ip(network.addr())),
        Field::Protocol(_, number) => format!("meta l4proto {number}"),
        Field::SourcePort(_, ports) => format!("th sport {ports}"),
        Field::DestinationPort(_, ports) => format!("th dport {ports}"),
        Field::Flag(_, flag) => format!("tcp flags & {flag:#x} == {flag:#x}"),
        // Otherwise nft would look for IPv6's type in the Ethernet header, where a tag may be.
        Field::IcmpType(family, kind) => {
            format!("meta protocol {} type {kind}", family.pick("ip icmp", "ip6 icmpv6"))
        }
        Field::Bytes(offset, bytes) => {
            let value = bytes.iter().fold(0, |value, byte| value << 8 | u128::from(*byte));
            format!("@nh,{},{} {value:#x}", offset * 8, bytes.len() * 8)
        }
        Field::Unfragmented => "ip frag-off & 0x3fff == 0".into(),
    }
}

/// Adds paths to sets that don't have them.
pub(super) fn paths(paths: &Paths, now: SystemTime) -> String {
    let mut script = String::new();
    for family in Family::ALL {
        let paths = paths.iter().filter(|(path, _)| Family::of(path.peer) == family);
        let elements = paths.filter_map(|(path, end)| timed(path, *end, now));
        element_command(&mut script, "add", path_set(family), elements);
    }
    script
}

/// Linux 5.15 can neither change an element's timeout nor delete one that may be missing. So each
/// is added, deleted, and added again if it goes on; packets see only the transaction's result.
pub(super) fn changes(changes: &[PathChange], now: SystemTime) -> String {
    let mut script = String::new();
    for family in Family::ALL {
        let set = path_set(family);
        let changes = changes.iter().filter(|(path, _)| Family::of(path.peer) == family);
        let keys = changes.clone().map(|(path, _)| key(path));
        element_command(&mut script, "add", set, keys.clone());
        element_command(&mut script, "delete", set, keys);
        let open = changes.filter_map(|(path, end)| timed(path, (*end)?, now));
        element_command(&mut script, "add", set, open);
    }
    script
}

fn key(path: &Path) -> String {
    format!("\"{}\" . {}", path.port, path.peer)
}

fn timed(path: &Path, end: SystemTime, now: SystemTime) -> Option<String> {
    let left = end.duration_since(now).ok().filter(|left| *left >= MIN_TIMEOUT)?.min(MAX_TIMEOUT);
    let (days, seconds) = (left.as_secs() / 86_400, left.as_secs() % 86_400);
    Some(format!("{} timeout {days}d{seconds}s{}ms", key(path), left.subsec_millis()))
}

fn element_command(
    script: &mut String,
    verb: &str,
    set: &str,
    elements: impl IntoIterator<Item = String>,
) {
    let elements = Vec::from_iter(elements);
    if !elements.is_empty() {
        emit!(script, "{verb} element {TABLE} {set} {{\n\t{}\n}}", elements.join(",\n\t"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_too_short_for_the_kernels_clock_is_closed_and_not_made_endless() {
        let now = SystemTime::now();
        let path = Path { port: "a".parse().unwrap(), peer: [10, 0, 0, 2].into() };
        let script =
            |millis| changes(&[(path.clone(), Some(now + Duration::from_millis(millis)))], now);
        assert!(script(86_401_020).ends_with("\"a\" . 10.0.0.2 timeout 1d1s20ms\n}\n"));
        assert_eq!(script(3), changes(&[(path.clone(), None)], now));
        assert!(
            script(3)
                .ends_with("delete element bridge authkey paths4_v1 {\n\t\"a\" . 10.0.0.2\n}\n")
        );
    }
}
