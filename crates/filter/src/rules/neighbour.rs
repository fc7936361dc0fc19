//! The rules for ARP (RFC 826), neighbour discovery (RFC 4861) and MLD (RFC 3810).

use std::net::{IpAddr, Ipv6Addr};

use authkey_net::Protocol;

use super::Family::{V4, V6};
use super::Field::{self, Bytes, IcmpType, Source};
use super::Verdict::{Drop, Goto, Pass};
use super::{Chain, Side, Stage, octets};
use crate::DropReason;

const ROUTER_SOLICITATION: u8 = 133;
const ROUTER_ADVERTISEMENT: u8 = 134;
const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;
const REDIRECT: u8 = 137;

const SOURCE_MAC_OPTION: u8 = 1;
const TARGET_MAC_OPTION: u8 = 2;
const NONCE_OPTION: u8 = 14;

const UNSPECIFIED: IpAddr = IpAddr::V6(Ipv6Addr::UNSPECIFIED);

pub(super) fn chains(side: Side<'_>) -> Vec<Chain> {
    if side.is_from_host() {
        vec![arp(side), arp_sender(side), discovery(side), option(side), target(side)]
    } else {
        vec![arp(side), discovery_to_host(side)]
    }
}

/// Adds the rules that take these messages out of IPv6's ordinary way.
pub(super) fn divert(side: Side<'_>, header: &mut Chain) {
    for kind in ROUTER_SOLICITATION..=REDIRECT {
        header.packet([Bytes(6, vec![V6.icmp()]), IcmpType(V6, kind)], Goto(Stage::Discovery));
    }
    // A switch that snoops forwards solicitations only to hosts that answer its queries. These
    // messages have a hop limit of 1, and one hop-by-hop header of 8 bytes.
    let mld = |kind: u8| {
        let to_group = Bytes(24, vec![0xff]);
        vec![Bytes(6, vec![0, 1]), to_group, Bytes(40, vec![V6.icmp(), 0]), Bytes(48, vec![kind])]
    };
    if !side.is_from_host() {
        return header.packet(mld(130), Pass);
    }
    for source in side.addresses(V6).filter(|address| is_link_local(*address)).chain([UNSPECIFIED])
    {
        for report in [131, 132, 143] {
            header.packet([mld(report), vec![Source(source.into())]].concat(), Pass);
        }
    }
}

fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}

fn dropping_by_default(stage: Stage) -> Chain {
    Chain::new(stage, Drop(DropReason::Neighbour))
}

fn arp(side: Side<'_>) -> Chain {
    let ipv4_on_ethernet = || Bytes(0, vec![0, 1, 8, 0, 6, 4]);
    let mut chain = dropping_by_default(Stage::Arp);
    if side.is_from_host() {
        for mac in &side.port.macs {
            let sender = Bytes(8, mac.octets().into());
            chain.packet([ipv4_on_ethernet(), sender], Goto(Stage::ArpSender));
        }
    } else {
        chain.packet([ipv4_on_ethernet()], Pass);
    }
    chain
}

fn arp_sender(side: Side<'_>) -> Chain {
    let mut chain = dropping_by_default(Stage::ArpSender);
    for address in side.addresses(V4) {
        chain.packet([Bytes(14, octets(address))], Pass);
        // A probe (RFC 5227) for another's address would make its owner give it up.
        chain.packet([Bytes(14, vec![0; 4]), Bytes(24, octets(address))], Pass);
    }
    chain
}

/// A message of `len` bytes, then `option` as the start of its only option, if that isn't empty.
fn message(kind: u8, len: u8, option: &[u8]) -> Vec<Field> {
    let whole = if option.is_empty() { len } else { len + 8 };
    let mut fields = vec![IcmpType(V6, kind), Bytes(4, vec![0, whole])];
    if !option.is_empty() {
        fields.push(Bytes(V6.header_len() + usize::from(len), option.into()));
    }
    fields
}

fn discovery(side: Side<'_>) -> Chain {
    let mut chain = dropping_by_default(Stage::Discovery);
    for address in side.addresses(V6) {
        chain.packet([side.host(address)], Goto(Stage::DiscoveryOption));
    }
    // This is duplicate address detection, with or without the nonce of RFC 7527.
    for option in [&[][..], &[NONCE_OPTION, 1]] {
        let probe = [vec![Source(UNSPECIFIED.into())], message(SOLICITATION, 24, option)].concat();
        chain.packet(probe, Goto(Stage::DiscoveryTarget));
    }
    chain
}

fn option(side: Side<'_>) -> Chain {
    let mut chain = dropping_by_default(Stage::DiscoveryOption);
    for (kind, len, option, verdict) in [
        (SOLICITATION, 24, SOURCE_MAC_OPTION, Pass),
        (ADVERTISEMENT, 24, TARGET_MAC_OPTION, Goto(Stage::DiscoveryTarget)),
        (ROUTER_SOLICITATION, 8, SOURCE_MAC_OPTION, Pass),
    ] {
        chain.packet(message(kind, len, &[]), verdict);
        for mac in &side.port.macs {
            chain.packet(message(kind, len, &[&[option, 1][..], &mac.octets()].concat()), verdict);
        }
    }
    chain
}

fn target(side: Side<'_>) -> Chain {
    let mut chain = dropping_by_default(Stage::DiscoveryTarget);
    for address in side.addresses(V6) {
        chain.packet([Bytes(48, octets(address))], Pass);
    }
    chain
}

/// A host may receive from its neighbours, and from the routers that the allow-list names.
fn discovery_to_host(side: Side<'_>) -> Chain {
    let mut chain = dropping_by_default(Stage::Discovery);
    let on_link = || Bytes(7, vec![255]);
    for kind in [SOLICITATION, ADVERTISEMENT] {
        chain.packet([IcmpType(V6, kind), on_link()], Pass);
    }
    for entry in side.allow {
        if is_link_local(entry.network.addr()) && entry.protocol == Some(Protocol::Icmp) {
            let router = Source(entry.network);
            chain.packet([IcmpType(V6, ROUTER_ADVERTISEMENT), on_link(), router], Pass);
        }
    }
    chain
}
