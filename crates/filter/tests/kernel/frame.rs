//! Builds frames, well formed or not. A bridge looks at no checksum, so all are zero.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::network::Place;

pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const ACK: u8 = 0x10;

#[derive(Clone, Debug)]
pub struct Frame {
    pub from: Place,
    pub to: Place,
    source_mac: [u8; 6],
    destination_mac: [u8; 6],
    tags: Vec<u8>,
    source: IpAddr,
    destination: IpAddr,
    /// An Ethernet type that replaces IP's, for a bare payload.
    kind: Option<u16>,
    protocol: u8,
    fragment: u16,
    options: Vec<u8>,
    hops: u8,
    payload: Vec<u8>,
}

impl Frame {
    /// RoCEv2 over IPv4, with both ends' own addresses.
    pub fn between(from: Place, to: Place) -> Self {
        let frame = Self {
            from,
            to,
            source_mac: from.mac(),
            destination_mac: to.mac(),
            tags: Vec::new(),
            source: [10, 0, 0, from as u8].into(),
            destination: [10, 0, 0, to as u8].into(),
            kind: None,
            protocol: 0,
            fragment: 0,
            options: Vec::new(),
            hops: 255,
            payload: Vec::new(),
        };
        frame.udp(50000, 4791)
    }

    fn with(&self, change: impl FnOnce(&mut Self)) -> Self {
        let mut frame = self.clone();
        change(&mut frame);
        frame
    }

    pub fn v6(&self) -> Self {
        self.src(&format!("fd00::{}", self.from as u8)).dst(&format!("fd00::{}", self.to as u8))
    }

    pub fn src(&self, address: &str) -> Self {
        self.with(|frame| frame.source = address.parse().unwrap())
    }

    pub fn dst(&self, address: &str) -> Self {
        self.with(|frame| frame.destination = address.parse().unwrap())
    }

    pub fn src_mac(&self, mac: [u8; 6]) -> Self {
        self.with(|frame| frame.source_mac = mac)
    }

    pub fn dst_mac(&self, mac: [u8; 6]) -> Self {
        self.with(|frame| frame.destination_mac = mac)
    }

    /// Adds a tag inside those that it has.
    pub fn tag(&self, kind: u16, control: u16) -> Self {
        self.with(|frame| frame.tags.extend([kind, control].map(u16::to_be_bytes).concat()))
    }

    pub fn vlan(&self, control: u16) -> Self {
        self.tag(0x8100, control)
    }

    pub fn hops(&self, hops: u8) -> Self {
        self.with(|frame| frame.hops = hops)
    }

    /// IPv4's flags and offset.
    pub fn fragment(&self, field: u16) -> Self {
        self.with(|frame| frame.fragment = field)
    }

    pub fn options(&self, options: [u8; 4]) -> Self {
        self.with(|frame| frame.options = options.into())
    }

    pub fn carrying(&self, protocol: u8, payload: &[u8]) -> Self {
        self.with(|frame| (frame.protocol, frame.payload) = (protocol, payload.into()))
    }

    /// Puts an IPv6 extension header before the payload.
    pub fn extension(&self, kind: u8) -> Self {
        self.carrying(kind, &[&[self.protocol, 0, 0, 0, 0, 0, 0, 0], &self.payload[..]].concat())
    }

    /// Wraps the packet in another with the same addresses.
    pub fn tunnelled(&self) -> Self {
        self.carrying(if self.source.is_ipv4() { 4 } else { 41 }, &self.packet())
    }

    pub fn udp(&self, from: u16, to: u16) -> Self {
        self.carrying(17, &[from, to, 16, 0, 0, 0, 0, 0].map(u16::to_be_bytes).concat())
    }

    pub fn tcp(&self, from: u16, to: u16, flags: u8) -> Self {
        let words = [from, to, 0, 1, 0, 0, 0x5000 | u16::from(flags), 512, 0, 0];
        self.carrying(6, &words.map(u16::to_be_bytes).concat())
    }

    pub fn icmp(&self, kind: u8, code: u8) -> Self {
        self.carrying(if self.source.is_ipv4() { 1 } else { 58 }, &[kind, code, 0, 0, 0, 0, 0, 0])
    }

    /// A neighbour solicitation or advertisement.
    pub fn nd(&self, kind: u8, target: &str) -> Self {
        let target = target.parse::<Ipv6Addr>().unwrap().octets();
        self.icmp(kind, 0).with(|frame| frame.payload.extend(target))
    }

    pub fn nd_option(&self, kind: u8, value: [u8; 6]) -> Self {
        self.with(|frame| frame.payload.extend([&[kind, 1][..], &value].concat()))
    }

    pub fn ethertype(&self, kind: u16) -> Self {
        self.with(|frame| (frame.kind, frame.payload) = (Some(kind), self.packet()))
    }

    /// Wraps an IPv4 packet in a PPPoE session.
    pub fn pppoe(&self) -> Self {
        let header = [0x11, 0, 0, 1, 0, self.packet().len() as u8 + 2, 0, 0x21];
        self.ethertype(0x8864).with(|frame| frame.payload = [&header[..], &frame.payload].concat())
    }

    /// An ARP request with the frame's own addresses.
    pub fn arp(&self) -> Self {
        self.arp_from(self.source_mac)
    }

    pub fn arp_from(&self, mac: [u8; 6]) -> Self {
        let v4 = |address: IpAddr| address.to_string().parse::<Ipv4Addr>().unwrap().octets();
        let header = [0, 1, 8, 0, 6, 4, 0, 1];
        let payload =
            [&header[..], &mac, &v4(self.source), &[0; 6], &v4(self.destination)].concat();
        self.with(|frame| (frame.kind, frame.payload) = (Some(0x0806), payload))
    }

    /// Changes one byte of the payload.
    pub fn byte(&self, index: usize, value: u8) -> Self {
        self.with(|frame| frame.payload[index] = value)
    }

    fn packet(&self) -> Vec<u8> {
        let header = match (self.source, self.destination) {
            _ if self.kind.is_some() => Vec::new(),
            (IpAddr::V4(source), IpAddr::V4(destination)) => {
                let len = 20 + self.options.len() as u16;
                let hops = u16::from_be_bytes([self.hops, self.protocol]);
                let words =
                    [0x4000 | len << 6, len + self.payload.len() as u16, 0, self.fragment, hops, 0];
                let start = words.map(u16::to_be_bytes).concat();
                [&start[..], &source.octets(), &destination.octets(), &self.options].concat()
            }
            (IpAddr::V6(source), IpAddr::V6(destination)) => {
                let start = [0x60, 0, 0, 0, 0, self.payload.len() as u8, self.protocol, self.hops];
                [&start[..], &source.octets(), &destination.octets()].concat()
            }
            _ => panic!("addresses of two families: {self:?}"),
        };
        [&header[..], &self.payload].concat()
    }

    pub fn bytes(&self) -> Vec<u8> {
        let kind = self.kind.unwrap_or(if self.source.is_ipv4() { 0x0800 } else { 0x86dd });
        let macs = [self.destination_mac, self.source_mac].concat();
        [&macs[..], &self.tags, &kind.to_be_bytes(), &self.packet()].concat()
    }
}
