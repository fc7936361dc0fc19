//! The policy as chains of rules, which each back end writes in its own language.

mod ip;
mod link;
mod neighbour;

use std::fmt;
use std::net::IpAddr;

use authkey_net::{AllowRule, MacAddress, Port, PortRange};
use ipnet::IpNet;

use crate::{Direction, DropReason, Layout};

pub(crate) const TCP: u8 = 6;
pub(crate) const UDP: u8 = 17;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    V4,
    V6,
}

impl Family {
    pub(crate) const ALL: [Self; 2] = [Self::V4, Self::V6];

    pub(crate) fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    /// `v4` for IPv4, and `v6` for IPv6.
    pub(crate) fn pick<T>(self, v4: T, v6: T) -> T {
        if self == Self::V4 { v4 } else { v6 }
    }

    /// Where the transport's header starts, since options and extension headers are dropped first.
    pub(crate) fn header_len(self) -> usize {
        self.pick(20, 40)
    }

    pub(crate) fn icmp(self) -> u8 {
        self.pick(1, 58)
    }
}

/// A chain's name. A frame starts at `MacAddress`, and only ever moves down this list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    Mac,
    Tag,
    Kind,
    Arp,
    ArpSender,
    Header(Family),
    Discovery,
    DiscoveryOption,
    DiscoveryTarget,
    Address(Family),
    Transport(Family),
    Paths(Family),
    Listed(Family),
}

impl Stage {
    /// Its name, and a number below 100.
    fn label(self) -> (&'static str, u32) {
        match self {
            Self::Mac => ("mac", 0),
            Self::Tag => ("tag", 1),
            Self::Kind => ("kind", 2),
            Self::Arp => ("arp", 3),
            Self::ArpSender => ("arp_sender", 4),
            Self::Header(family) => family.pick(("header4", 14), ("header6", 16)),
            Self::Discovery => ("nd", 20),
            Self::DiscoveryOption => ("nd_option", 21),
            Self::DiscoveryTarget => ("nd_target", 22),
            Self::Address(family) => family.pick(("address4", 34), ("address6", 36)),
            Self::Transport(family) => family.pick(("transport4", 44), ("transport6", 46)),
            Self::Paths(family) => family.pick(("paths4", 54), ("paths6", 56)),
            Self::Listed(family) => family.pick(("listed4", 64), ("listed6", 66)),
        }
    }

    pub(crate) fn number(self) -> u32 {
        self.label().1
    }
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.label().0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Pass,
    Drop(DropReason),
    Goto(Stage),
}

/// A test of the Ethernet header.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Link {
    From(MacAddress),
    To(MacAddress),
    /// To a multicast or the broadcast address.
    ToGroup,
    /// To one of the addresses that a bridge hands to its own machine and doesn't forward.
    ToBridge,
    /// The outer tag is 802.1Q's, with this number.
    Vlan(u16),
    /// The outer tag has this type.
    Tagged(u16),
    /// What follows the first tag, if there is one, has this type.
    Carries(u16),
}

/// A test of what follows the Ethernet header.
#[derive(Clone, Debug)]
pub(crate) enum Field {
    Source(IpNet),
    Destination(IpNet),
    Protocol(Family, u8),
    SourcePort(Family, PortRange),
    DestinationPort(Family, PortRange),
    /// This one of TCP's flags is set.
    Flag(Family, u8),
    IcmpType(Family, u8),
    /// These bytes, 16 at most, are at this offset in the packet.
    Bytes(usize, Vec<u8>),
    /// An IPv4 packet that is not a fragment.
    Whole,
}

#[derive(Clone, Debug)]
pub(crate) enum Test {
    Link(Link),
    /// All of these hold. They are tried in order, so none may read past what the earlier imply.
    Packet(Vec<Field>),
}

/// Rules, of which the first that matches decides. The back end fills [`Stage::Paths`].
#[derive(Clone, Debug)]
pub(crate) struct Chain {
    pub(crate) stage: Stage,
    pub(crate) rules: Vec<(Test, Verdict)>,
    pub(crate) otherwise: Verdict,
}

impl Chain {
    fn new(stage: Stage, otherwise: Verdict) -> Self {
        Self { stage, rules: Vec::new(), otherwise }
    }

    fn link(&mut self, test: Link, verdict: Verdict) {
        self.rules.push((Test::Link(test), verdict));
    }

    fn packet(&mut self, fields: impl Into<Vec<Field>>, verdict: Verdict) {
        self.rules.push((Test::Packet(fields.into()), verdict));
    }
}

/// One direction of one port.
#[derive(Clone, Copy)]
pub(crate) struct Side<'a> {
    pub(crate) port: &'a Port,
    pub(crate) direction: Direction,
    allow: &'a [AllowRule],
}

impl<'a> Side<'a> {
    pub(crate) fn both(layout: &'a Layout, port: &'a Port) -> [Self; 2] {
        Direction::ALL.map(|direction| Self { port, direction, allow: layout.allow() })
    }

    pub(crate) fn chains(self) -> Vec<Chain> {
        if self.port.macs.is_empty() {
            return vec![Chain::new(Stage::Mac, Verdict::Drop(DropReason::Mac))];
        }
        let mut chains = link::chains(self);
        chains.extend(neighbour::chains(self));
        chains.extend(Family::ALL.into_iter().flat_map(|family| ip::chains(self, family)));
        chains
    }

    /// The allow-list's chain alone.
    pub(crate) fn listed(self, family: Family) -> Chain {
        ip::listed(self, family)
    }

    pub(crate) fn is_from_host(self) -> bool {
        self.direction == Direction::FromHost
    }

    /// Tests the address at the host's end.
    pub(crate) fn host(self, address: IpAddr) -> Field {
        let field = if self.is_from_host() { Field::Source } else { Field::Destination };
        field(address.into())
    }

    /// Tests the address at the other end.
    pub(crate) fn peer(self, network: IpNet) -> Field {
        if self.is_from_host() { Field::Destination(network) } else { Field::Source(network) }
    }

    /// The host's addresses, with the link-local one that each of its MACs gives (RFC 4291).
    fn addresses(self, family: Family) -> impl Iterator<Item = IpAddr> {
        let link_local = self.port.macs.iter().map(|mac| {
            let [a, b, c, d, e, f] = mac.octets();
            IpAddr::from([0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f])
        });
        let all = self.port.addresses.iter().copied().chain(link_local);
        all.filter(move |address| Family::of(*address) == family)
    }
}

pub(crate) fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}
