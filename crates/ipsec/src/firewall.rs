//! The firewall's rules, which close two gaps that IPsec's policies leave.
//!
//! Replies from a clear port must pass, and a policy can't tell them from a caller that has chosen that
//! port as its own. And other IKE daemons' scripts run `ip xfrm policy flush`, after which nothing else
//! stops a packet in the clear until the service has put the policies back.

use std::collections::BTreeSet;
use std::fmt::Display;

use authkey_net::PortRange;
use ipnet::Ipv4Net;

use crate::{Error, kernel};

const TABLE: &str = "ip authkey_ipsec";

/// The script for `install`. Packets between `local` and `remote` addresses must be encrypted.
///
/// Outgoing packets are checked after source NAT. Those that wait for an association never get that far,
/// so their senders get no error.
pub(crate) fn rules(local: &[Ipv4Net], remote: &[Ipv4Net], clear_ports: &BTreeSet<u16>) -> String {
    let local = set("local", "ipv4_addr", local);
    let remote = set("remote", "ipv4_addr", remote);
    let clear_ports = set("clear_ports", "inet_service", clear_ports);
    let ike = PortRange::IKE;
    format!(
        "table {TABLE} {{
            {local}
            {remote}
            {clear_ports}
            chain unencrypted {{
                meta l4proto esp accept
                udp dport {{ 500, 4500, {ike} }} accept
                tcp dport @clear_ports accept
                tcp sport @clear_ports accept
                drop
            }}
            chain incoming {{
                type filter hook input priority filter
                ip saddr @remote tcp flags & (syn | ack) == syn tcp sport @clear_ports tcp dport != @clear_ports drop
                ip saddr @remote ip daddr @local meta iiftype != loopback meta ipsec missing goto unencrypted
            }}
            chain outgoing {{
                type filter hook postrouting priority srcnat + 1
                ip daddr @remote ip saddr @local meta oiftype != loopback rt ipsec missing goto unencrypted
            }}
        }}\n"
    )
}

/// Replaces the table in one transaction. With no rules, it only removes the table.
pub(crate) fn install(rules: &str) -> Result<(), Error> {
    let script = format!("add table {TABLE}\ndelete table {TABLE}\n{rules}");
    kernel::run("nft", &["-f", "-"], &script).map(drop)
}

/// The table as `nft` prints it, if there is one and `nft` works.
pub(crate) fn listing() -> Option<String> {
    kernel::run("nft", &["list table", TABLE], "").ok()
}

fn set(name: &str, kind: &str, items: impl IntoIterator<Item: Display>) -> String {
    let items = Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(", ");
    let elements = if items.is_empty() { items } else { format!("elements = {{ {items} }};") };
    format!("set {name} {{ type {kind}; flags interval; {elements} }}")
}
