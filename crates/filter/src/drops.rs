//! What the filter has dropped.

use std::net::IpAddr;

use authkey_net::Interface;

use crate::Layout;

/// The way a frame was going, seen from the guarded port's host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Direction {
    /// The host sent it.
    FromHost,
    /// It was on its way to the host.
    ToHost,
}

impl Direction {
    /// Both.
    pub const ALL: [Self; 2] = [Self::FromHost, Self::ToHost];

    /// Its name in audit records and metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::FromHost => "from-host",
            Self::ToHost => "to-host",
        }
    }
}

/// Why a frame was dropped.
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
    /// It is a fragment.
    Fragment,
    /// It is ARP or neighbour discovery that claims what is not the host's, or plays the router.
    Neighbour,
    /// No path and no entry of the allow-list lets it through.
    NoPath,
    /// It was for the enforcer's own machine.
    Local,
}

impl DropReason {
    /// Every reason.
    pub const ALL: [Self; 8] = [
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

/// The frames dropped on one port, in one direction, for one reason.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DropCount {
    /// The guarded port.
    pub port: Interface,
    /// The way they were going.
    pub direction: Direction,
    /// Why.
    pub reason: DropReason,
    /// How many.
    pub packets: u64,
}

/// An address at the other end of packets that were dropped for [`DropReason::NoPath`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DroppedPeer {
    /// The guarded port.
    pub port: Interface,
    /// The way they were going.
    pub direction: Direction,
    /// Their destination if the host sent them, or else the source that they claimed.
    pub peer: IpAddr,
}

/// One reading of the counters.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Drops {
    /// The counts that are not zero.
    pub counts: Vec<DropCount>,
    /// A bounded sample since the last reading. Only nftables gives one.
    pub dropped_peers: Vec<DroppedPeer>,
}

/// A counter's identity, as rules carry it: the port's place in the layout, a direction, a reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Counter(pub(crate) u32);

impl Counter {
    pub(crate) fn new(port: usize, direction: Direction, reason: DropReason) -> Self {
        Self((port as u32) << 16 | (direction as u32) << 8 | reason as u32)
    }

    pub(crate) fn read(self, layout: &Layout, packets: u64) -> Option<DropCount> {
        let [high, low, direction, reason] = self.0.to_be_bytes().map(usize::from);
        Some(DropCount {
            port: layout.ports().get(high << 8 | low)?.interface.clone(),
            direction: *Direction::ALL.get(direction)?,
            reason: *DropReason::ALL.get(reason)?,
            packets,
        })
    }
}
