//! The rules for IP packets.

use authkey_net::{AllowRule, Opener, PortRange, Protocol};

use super::Field::{self, Bytes, DestinationPort, Flag, IcmpType, SourcePort, Unfragmented};
use super::Verdict::{Drop, Goto, Pass};
use super::{Chain, ESP, Family, Side, Stage, TCP, UDP, neighbour};
use crate::DropReason;

const IPV6_FRAGMENT: u8 = 44;
const RST: u8 = 0x04;
const ACK: u8 = 0x10;

pub(super) fn chains(side: Side<'_>, family: Family) -> [Chain; 5] {
    let mut address = Chain::new(Stage::Address(family), Drop(DropReason::Address));
    for own in side.addresses(family) {
        address.packet([side.host(own)], Goto(Stage::Transport(family)));
    }
    let paths = Chain::new(Stage::Paths(family), Goto(Stage::AllowList(family)));
    [header(side, family), address, transport(side, family), paths, allow_list(side, family)]
}

/// Lets through only packets whose transport header is where the later rules look for it.
fn header(side: Side<'_>, family: Family) -> Chain {
    let mut chain = Chain::new(Stage::Header(family), Drop(DropReason::Protocol));
    let onward = Goto(Stage::Address(family));
    if family == Family::V4 {
        let no_options = || Bytes(0, vec![0x45]);
        chain.packet([no_options(), Unfragmented], onward);
        chain.packet([no_options()], Drop(DropReason::Fragment));
    } else {
        let next_header = |number| [Bytes(6, vec![number])];
        chain.packet(next_header(UDP), onward);
        chain.packet(next_header(TCP), onward);
        chain.packet(next_header(IPV6_FRAGMENT), Drop(DropReason::Fragment));
        neighbour::divert(side, &mut chain);
        chain.packet(next_header(family.icmp()), onward);
    }
    chain
}

fn transport(side: Side<'_>, family: Family) -> Chain {
    let mut chain = Chain::new(Stage::Transport(family), Drop(DropReason::Protocol));
    let ike = vec![Field::Protocol(family, UDP), DestinationPort(family, PortRange::IKE)];
    for fields in
        fabric_traffic(side, family).into_iter().chain(has_ipsec(side, family).then_some(ike))
    {
        chain.packet(fields, Goto(Stage::Paths(family)));
    }
    chain.packet([Field::Protocol(family, UDP)], Goto(Stage::AllowList(family)));

    let icmp = || Field::Protocol(family, family.icmp());
    if !side.is_from_host() {
        // Any router on the way may have to say that a packet was too big.
        let too_big = family.pick(Bytes(family.header_len(), vec![3, 4]), IcmpType(family, 2));
        chain.packet([icmp(), too_big], Pass);
    }
    let echoes_and_errors: &[u8] = family.pick(&[0, 8, 3, 11, 12], &[128, 129, 1, 2, 3, 4]);
    for kind in echoes_and_errors {
        chain.packet([icmp(), IcmpType(family, *kind)], Goto(Stage::Paths(family)));
    }
    chain
}

/// RoCE is decided first, so that no choice of source port gets it through another entry.
pub(crate) fn allow_list(side: Side<'_>, family: Family) -> Chain {
    let mut chain = Chain::new(Stage::AllowList(family), Drop(DropReason::NoPath));
    let entries = side.allow.iter().filter(|entry| Family::of(entry.network.addr()) == family);
    let (for_roce, others): (Vec<_>, Vec<_>) =
        entries.partition(|entry| entry.protocol == Some(Protocol::Roce));
    let add = |chain: &mut Chain, entries: Vec<&AllowRule>| {
        for entry in entries {
            for fields in packet_kinds(side, family, entry) {
                chain.packet([vec![side.peer(entry.network)], fields].concat(), Pass);
            }
        }
    };
    add(&mut chain, for_roce);
    chain.packet(roce(family), Drop(DropReason::NoPath));
    add(&mut chain, others);
    chain
}

/// The kinds of packet that an entry lets through on this side.
fn packet_kinds(side: Side<'_>, family: Family, entry: &AllowRule) -> Vec<Vec<Field>> {
    let only = |protocol| vec![Field::Protocol(family, protocol)];
    let protocol = match entry.protocol {
        None => return vec![only(TCP), only(UDP), only(family.icmp())],
        Some(Protocol::Icmp) => return vec![only(family.icmp())],
        Some(Protocol::Roce) => return vec![roce(family)],
        Some(Protocol::Tcp) => TCP,
        Some(Protocol::Udp) => UDP,
    };
    let at = |end: fn(Family, PortRange) -> Field| {
        [only(protocol), entry.port.map(|ports| end(family, ports)).into_iter().collect()].concat()
    };
    let sender = if side.is_from_host() { Opener::Host } else { Opener::Network };

    let mut packet_kinds = Vec::new();
    if entry.opened_by == sender || entry.opened_by == Opener::Either {
        packet_kinds.push(at(DestinationPort));
    }
    if entry.opened_by != sender && protocol == TCP {
        // A server's segments have one of these flags, with which none can open a connection.
        packet_kinds
            .extend([ACK, RST].map(|flag| [at(SourcePort), vec![Flag(family, flag)]].concat()));
    } else if entry.opened_by != sender {
        packet_kinds.push(at(SourcePort));
    }
    packet_kinds
}

fn roce(family: Family) -> Vec<Field> {
    vec![Field::Protocol(family, UDP), DestinationPort(family, PortRange::ROCE)]
}

/// The kinds of packet in which a path carries data.
pub(crate) fn fabric_traffic(side: Side<'_>, family: Family) -> Vec<Vec<Field>> {
    let esp = has_ipsec(side, family).then(|| vec![Field::Protocol(family, ESP)]);
    [roce(family), vec![Field::Protocol(family, TCP)]].into_iter().chain(esp).collect()
}

fn has_ipsec(side: Side<'_>, family: Family) -> bool {
    side.carries_ipsec && family == Family::V4
}
