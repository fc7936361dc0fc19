//! The firewall rule that keeps the clear ports from opening all others.
//!
//! Replies from a clear port must pass, and an IPsec policy can't tell them from a caller that has
//! chosen that port as its own.

use std::collections::BTreeSet;
use std::fmt::Display;

use ipnet::Ipv4Net;

use crate::{Error, kernel};

const TABLE: &str = "ip authkey_ipsec";

/// With nothing protected or no clear port, it only removes the rule.
pub(crate) fn install(protected: &[Ipv4Net], clear_ports: &BTreeSet<u16>) -> Result<(), Error> {
    let mut script = format!("add table {TABLE}\ndelete table {TABLE}\n");
    if !protected.is_empty() && !clear_ports.is_empty() {
        let (networks, ports) = (set(protected), set(clear_ports));
        script += &format!(
            "table {TABLE} {{ chain input {{ type filter hook input priority 0; ip saddr {networks} \
             tcp flags & (syn | ack) == syn tcp sport {ports} tcp dport != {ports} drop; }}; }}\n"
        );
    }
    kernel::run("nft", &["-f", "-"], &script).map(drop)
}

pub(crate) fn is_installed() -> Result<bool, Error> {
    let tables = kernel::run("nft", &["list tables"], "")?;
    Ok(tables.lines().any(|line| line.strip_prefix("table ") == Some(TABLE)))
}

fn set(items: impl IntoIterator<Item: Display>) -> String {
    format!("{{ {} }}", Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(", "))
}
