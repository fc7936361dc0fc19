//! What the filter has dropped.

use std::collections::BTreeMap;
use std::net::IpAddr;

use authkey_net::Interface;

use crate::Layout;

/// The way a frame was going, seen from the guarded port's host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Direction {
    FromHost,
    ToHost,
}

impl Direction {
    pub(crate) const ALL: [Self; 2] = [Self::FromHost, Self::ToHost];

    /// Its name in audit records and metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::FromHost => "from-host",
            Self::ToHost => "to-host",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum DropReason {
    /// The MAC address at the host's end is not the host's.
    Mac,
    /// The IP address at the host's end is not the host's.
    Address,
    /// It is on a VLAN that the port doesn't have.
    Vlan,
    /// It is not IP or ARP under at most one 802.1Q tag, or it has IP options or extension headers.
    Protocol,
    Fragment,
    /// It is ARP or neighbour discovery that claims what is not the host's, or plays the router.
    Neighbour,
    /// No path and no entry of the allow-list lets it through.
    NoPath,
    /// It was for the enforcer's own machine.
    Local,
}

impl DropReason {
    const ALL: [Self; 8] = [
        Self::Mac,
        Self::Address,
        Self::Vlan,
        Self::Protocol,
        Self::Fragment,
        Self::Neighbour,
        Self::NoPath,
        Self::Local,
    ];

    /// Its name in audit records and metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Mac => "mac",
            Self::Address => "address",
            Self::Vlan => "vlan",
            Self::Protocol => "protocol",
            Self::Fragment => "fragment",
            Self::Neighbour => "neighbour",
            Self::NoPath => "no-path",
            Self::Local => "local",
        }
    }
}

/// What dropped frames are counted by.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DropKind {
    pub port: Interface,
    pub direction: Direction,
    pub reason: DropReason,
}

/// One reading of the counters.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Drops {
    pub counts: BTreeMap<DropKind, u64>,
    /// A bounded sample of the addresses at the other end of packets that had no path, since the
    /// last reading. Only nftables gives one.
    pub peers: Vec<(DropKind, IpAddr)>,
}

/// A [`DropKind`] as a number that rules can carry. It names the port by its index in the layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Counter(pub(crate) u32);

impl Counter {
    pub(crate) fn new(port: usize, direction: Direction, reason: DropReason) -> Self {
        Self((port as u32) << 16 | (direction as u32) << 8 | reason as u32)
    }

    pub(crate) fn kind(self, layout: &Layout) -> Option<DropKind> {
        let [high, low, direction, reason] = self.0.to_be_bytes().map(usize::from);
        Some(DropKind {
            port: layout.ports().get(high << 8 | low)?.interface.clone(),
            direction: *Direction::ALL.get(direction)?,
            reason: *DropReason::ALL.get(reason)?,
        })
    }
}
