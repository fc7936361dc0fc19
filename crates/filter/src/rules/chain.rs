//! Chains, rules and their tests, in terms that both back ends can express.

use std::net::IpAddr;

use authkey_net::{MacAddress, PortRange};
use ipnet::IpNet;

use crate::DropReason;

pub(crate) const TCP: u8 = 6;
pub(crate) const UDP: u8 = 17;
pub(crate) const ESP: u8 = 50;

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

/// A chain's name. A frame starts at `Mac`, and only ever moves down this list.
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
    AllowList(Family),
}

impl Stage {
    /// Its name for nftables, and its number for tc, which is below 100.
    pub(crate) fn name_and_number(self) -> (&'static str, u32) {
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
            Self::AllowList(family) => family.pick(("listed4", 64), ("listed6", 66)),
        }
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
    Unfragmented,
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
    pub(super) fn new(stage: Stage, otherwise: Verdict) -> Self {
        Self { stage, rules: Vec::new(), otherwise }
    }

    pub(super) fn link(&mut self, test: Link, verdict: Verdict) {
        self.rules.push((Test::Link(test), verdict));
    }

    pub(super) fn packet(&mut self, fields: impl Into<Vec<Field>>, verdict: Verdict) {
        self.rules.push((Test::Packet(fields.into()), verdict));
    }
}

pub(crate) fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}
