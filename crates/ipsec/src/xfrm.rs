//! Reads and changes the kernel's IPsec policies with `ip xfrm`, and removes associations. It never
//! adds one, and never reads a key.
//!
//! What is ours is known by its request id or its priority, so a site's own tunnels are left alone.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use authkey_cluster::ipsec::Ends;
use ipnet::Ipv4Net;

use crate::{Error, kernel};

/// A lower number wins. All win over the priorities that IKE daemons work out, so that no bypass of
/// the local network can take protected traffic.
pub(crate) const UP_PEER_PRIORITY: u32 = 7460;
pub(crate) const CLEAR_PRIORITY: u32 = 7461;
pub(crate) const PEER_PRIORITY: u32 = 7462;
pub(crate) const GUARD_PRIORITY: u32 = 7463;

/// Each comes with what it does, in the words of `ip`.
pub(crate) type Policies = BTreeMap<Policy, String>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Policy {
    /// It is written as `ip` prints it, such as `src 10.0.0.0/8 dst 10.0.0.0/8 proto tcp dport 22`.
    pub(crate) selector: String,
    pub(crate) is_inbound: bool,
    pub(crate) priority: u32,
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} dir {}", self.selector, if self.is_inbound { "in" } else { "out" })
    }
}

impl Policy {
    pub(crate) fn both_ways(
        local: Ipv4Net,
        remote: Ipv4Net,
        protocol: &str,
        priority: u32,
    ) -> [Self; 2] {
        [(local, remote, false), (remote, local, true)].map(|(source, destination, is_inbound)| {
            Self {
                selector: format!("src {source} dst {destination}{protocol}"),
                is_inbound,
                priority,
            }
        })
    }

    pub(crate) fn removal(&self) -> String {
        format!("xfrm policy delete {self}\n")
    }
}

/// One of an association's four keys. Each direction has a child, and each child has two keys.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct State {
    pub(crate) ends: Ends,
    pub(crate) is_inbound: bool,
    /// Whether its direction is that of its child. No policy asks for the others.
    pub(crate) is_used: bool,
    spi: String,
    /// Whether the adapter handles its packets whole.
    pub(crate) is_offloaded: bool,
}

impl State {
    pub(crate) fn removal(&self) -> String {
        let Ends { local, remote } = self.ends;
        let (source, destination) = if self.is_inbound { (remote, local) } else { (local, remote) };
        format!("xfrm state delete src {source} dst {destination} proto esp spi {}\n", self.spi)
    }
}

/// That of the child for one direction. It is the peer's address or its complement, and so far above the
/// ids that an IKE daemon hands out by itself.
pub(crate) fn request_id(ends: Ends, is_inbound: bool) -> u32 {
    if is_inbound { ends.remote } else { !ends.remote }.into()
}

pub(crate) fn needs_esp(request_id: u32) -> String {
    format!("tmpl proto esp reqid {request_id} mode transport")
}

/// The script that makes those of `present` that have one of `priorities` into `wanted`. New ones come first.
pub(crate) fn changes(wanted: &Policies, present: &BTreeSet<Policy>, priorities: &[u32]) -> String {
    let mut script = String::new();
    for (policy, action) in wanted.iter().filter(|(policy, _)| !present.contains(policy)) {
        script += &format!("xfrm policy update {policy} priority {} {action}\n", policy.priority);
    }
    for old in present.iter().filter(|old| priorities.contains(&old.priority)) {
        // An update to another priority has replaced it.
        if !priorities
            .iter()
            .any(|&priority| wanted.contains_key(&Policy { priority, ..old.clone() }))
        {
            script += &old.removal();
        }
    }
    script
}

pub(crate) fn policies() -> Result<BTreeSet<Policy>, Error> {
    Ok(kernel::run("ip", &["-oneline", "xfrm", "policy", "list"], "")?
        .lines()
        .filter_map(parse_policy)
        .collect())
}

pub(crate) fn states() -> Result<Vec<State>, Error> {
    Ok(kernel::run("ip", &["-oneline", "xfrm", "state", "list", "nokeys"], "")?
        .lines()
        .filter_map(parse_state)
        .collect())
}

/// Tries every line of `script`, and fails if any does.
pub(crate) fn apply(script: &str) -> Result<(), Error> {
    if script.is_empty() {
        Ok(())
    } else {
        kernel::run("ip", &["-force", "-batch", "-"], script).map(drop)
    }
}

fn parse_policy(line: &str) -> Option<Policy> {
    let (selector, rest) = line.split_once('\\')?;
    let priority = after(rest, "priority")?
        .parse()
        .ok()
        .filter(|priority| (UP_PEER_PRIORITY..=GUARD_PRIORITY).contains(priority))?;
    let direction = after(rest, "dir").filter(|direction| ["in", "out"].contains(direction))?;
    Some(Policy { selector: selector.trim().into(), is_inbound: direction == "in", priority })
}

/// A state with no cipher only marks that a packet has waited for one.
fn parse_state(line: &str) -> Option<State> {
    let id: u32 = after(line, "aead").and(after(line, "reqid"))?.parse().ok()?;
    let (source, destination) =
        (after(line, "src")?.parse().ok()?, after(line, "dst")?.parse().ok()?);
    let (ends, is_inbound) = [
        (Ends { local: destination, remote: source }, true),
        (Ends { local: source, remote: destination }, false),
    ]
    .into_iter()
    .find(|(ends, _)| id == request_id(*ends, true) || id == request_id(*ends, false))?;
    Some(State {
        ends,
        is_inbound,
        is_used: id == request_id(ends, is_inbound),
        spi: after(line, "spi")?.into(),
        is_offloaded: line
            .split_once("offload parameters")
            .is_some_and(|(_, rest)| after(rest, "mode") == Some("packet")),
    })
}

/// The word that follows the first `word`.
fn after<'a>(text: &'a str, word: &str) -> Option<&'a str> {
    let words = text.split([' ', '\t', '\\']).filter(|word| !word.is_empty());
    words.skip_while(|found| *found != word).nth(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_policies_are_read() {
        let line = |rest| {
            format!(
                "src 10.0.0.1/32 dst 10.0.0.2/32 \\\t{rest} ptype main \\\ttmpl src 0.0.0.0 dst 0.0.0.0"
            )
        };
        let ours = parse_policy(&line("dir in priority 7461")).unwrap();
        assert_eq!(ours.removal(), "xfrm policy delete src 10.0.0.1/32 dst 10.0.0.2/32 dir in\n");
        for theirs in ["dir in priority 366975", "socket in priority 0", "dir fwd priority 7461"] {
            assert_eq!(parse_policy(&line(theirs)), None);
        }
    }

    #[test]
    fn a_change_of_priority_removes_nothing_and_other_priorities_are_left() {
        let policy = |selector: &str, priority| Policy {
            selector: selector.into(),
            is_inbound: false,
            priority,
        };
        let present =
            [policy("kept", 1), policy("raised", 2), policy("ended", 2), policy("other", 3)];
        let wanted =
            [policy("kept", 1), policy("raised", 1)].map(|policy| (policy, "action".into()));
        assert_eq!(
            changes(&wanted.into(), &present.into(), &[1, 2]),
            "xfrm policy update raised dir out priority 1 action\nxfrm policy delete ended dir out\n"
        );
    }

    #[test]
    fn each_child_is_used_in_one_direction() {
        let read = |source, destination, id: u32| {
            let line = format!("src {source} dst {destination} spi 0xc1 reqid {id} aead gcm");
            let state = parse_state(&line).unwrap();
            assert_eq!(state.ends.remote.octets(), [10, 0, 0, 2]);
            (state.is_inbound, state.is_used)
        };
        let (ours, theirs, id) = ("10.0.0.1", "10.0.0.2", 0x0a00_0002);
        assert_eq!(
            [read(theirs, ours, id), read(theirs, ours, !id)],
            [(true, true), (true, false)]
        );
        assert_eq!(
            [read(ours, theirs, !id), read(ours, theirs, id)],
            [(false, true), (false, false)]
        );
    }

    #[test]
    fn only_our_own_keyed_states_are_read_and_only_packet_offload_counts() {
        let line = |id, rest| {
            format!(
                "src 10.0.0.1 dst 10.0.0.2\\\tproto esp spi 0xc1 reqid {id} mode transport\\\t{rest}"
            )
        };
        let offload = |mode| {
            format!(
                "aead rfc4106(gcm(aes)) <<Keys hidden>> 128\\\tcrypto offload parameters: dev eth0 dir out{mode}\\"
            )
        };
        let read = |id, rest| parse_state(&line(id, rest)).map(|state| state.is_offloaded);
        assert_eq!(
            [" mode packet", " mode crypto", ""].map(|mode| read(0x0a00_0002, offload(mode))),
            [true, false, false].map(Some)
        );
        assert_eq!(
            (read(1, offload("")), read(0x0a00_0002, "replay-window 0".into())),
            (None, None)
        );
    }
}
