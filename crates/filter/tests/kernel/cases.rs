//! Frames to refuse, each with a like one that must get through. The policy is `testbed::layout`.

use authkey_filter::Direction::{self, FromHost, ToHost};
use authkey_filter::DropReason::{self, Address, Fragment, Mac, Neighbour, NoPath, Protocol, Vlan};
use authkey_filter::Path;

use crate::frame::{ACK, Frame, RST, SYN};
use crate::network::Place::{self, A, B, Wire};

const OTHER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 0x66];
const LINK_LOCAL: &str = "fe80::ff:fe00:1";

/// A name, the refused frame, and its control.
pub type Case = (&'static str, Frame, Frame);

/// Cases, and where and why they are dropped.
pub type Group = ((Place, Direction, DropReason), Vec<Case>);

/// A and B have paths to each other over IPv4, but over IPv6 only A has one. B has none to the
/// wire.
pub fn paths() -> Vec<Path> {
    let of_a = ["10.0.0.2", "fd00::2", "10.0.0.3", "fd00::3"].map(|peer| A.path(peer));
    of_a.into_iter().chain([B.path("10.0.0.1")]).collect()
}

pub fn all() -> Vec<Group> {
    let mut groups = vec![spoofed_mac(), spoofed_address(), claims(), unlisted_out()];
    groups.extend([misdelivered(), unlisted_in(), between_hosts()].concat());
    groups.extend(shapes(FromHost, &out()));
    groups.extend(shapes(ToHost, &inward()));
    groups
}

fn out() -> Frame {
    Frame::between(A, Wire)
}

fn inward() -> Frame {
    Frame::between(Wire, A)
}

fn spoofed_mac() -> Group {
    let cases = vec![
        ("an unknown MAC", out().src_mac(OTHER_MAC), out()),
        ("a neighbour's MAC", out().v6().src_mac(B.mac()), out().v6()),
        ("an unknown MAC under a tag", out().vlan(5).src_mac(OTHER_MAC), out().vlan(5)),
        ("ARP in a frame from another MAC", out().arp().src_mac(OTHER_MAC), out().arp()),
    ];
    ((A, FromHost, Mac), cases)
}

fn spoofed_address() -> Group {
    let listed = out().v6().dst("fd02::1").udp(1, 2);
    let cases = vec![
        ("a neighbour's address", out().src("10.0.0.2"), out()),
        ("a neighbour's IPv6 address", out().v6().src("fd00::2"), out().v6()),
        ("a neighbour's address under a tag", out().vlan(5).src("10.0.0.2"), out().vlan(5)),
        ("no address", out().src("0.0.0.0"), out()),
        ("no IPv6 address", listed.src("::"), listed.clone()),
        ("another's link-local address", listed.src("fe80::ff:fe00:2"), listed.src(LINK_LOCAL)),
    ];
    ((A, FromHost, Address), cases)
}

/// What is refused in both directions, even along a path.
fn shapes(direction: Direction, v4: &Frame) -> [Group; 3] {
    let v6 = v4.v6();
    let vlans = vec![
        ("another VLAN", v4.vlan(6), v4.vlan(5)),
        ("another VLAN, beside a priority tag", v6.vlan(0x6006), v6.vlan(0x6000)),
        ("ARP on another VLAN", v4.arp().vlan(6), v4.arp().vlan(0x6005)),
    ];
    let protocols = vec![
        ("two tags", v4.vlan(5).vlan(6), v4.vlan(5)),
        ("a VLAN behind a priority tag", v4.vlan(0).vlan(6), v4.vlan(0)),
        ("a tag that reads as an IP header", v4.vlan(5).vlan(0x4500), v4.vlan(5)),
        ("802.1ad", v4.tag(0x88a8, 5), v4.vlan(5)),
        ("802.1ad inside", v6.vlan(5).tag(0x88a8, 5), v6.vlan(5)),
        ("the old QinQ type", v4.tag(0x9100, 5), v4.clone()),
        ("RoCEv1", v6.ethertype(0x8915), v6.clone()),
        ("RoCEv1 under a tag", v6.ethertype(0x8915).vlan(5), v6.vlan(5)),
        ("PPPoE", v4.pppoe(), v4.clone()),
        ("PPPoE under a tag", v4.pppoe().vlan(5), v4.vlan(5)),
        ("MPLS", v4.ethertype(0x8847), v4.clone()),
        ("an 802.3 length", v4.ethertype(36), v4.clone()),
        ("IP options", v4.options([1, 1, 1, 0]), v4.clone()),
        ("a tunnel", v4.tunnelled(), v4.clone()),
        ("an IPv6 tunnel", v6.tunnelled(), v6.clone()),
        ("SCTP", v4.carrying(132, &[0; 12]), v4.tcp(1, 2, SYN)),
        ("hop-by-hop options", v6.extension(0), v6.clone()),
        ("a routing header", v6.extension(43), v6.clone()),
        ("destination options", v6.tcp(1, 2, SYN).extension(60), v6.tcp(1, 2, SYN)),
        ("a router advertisement behind a header", v6.icmp(134, 0).extension(60), v6.icmp(128, 0)),
        ("an ICMP redirect", v4.icmp(5, 1), v4.icmp(8, 0)),
        ("an ICMP router advertisement", v4.icmp(9, 0), v4.icmp(3, 3)),
    ];
    let fragments = vec![
        ("a first fragment", v4.fragment(0x2000), v4.fragment(0x4000)),
        ("a later fragment", v4.fragment(1), v4.clone()),
        ("an IPv6 fragment", v6.extension(44), v6.clone()),
    ];
    [(Vlan, vlans), (Protocol, protocols), (Fragment, fragments)]
        .map(|(reason, cases)| ((A, direction, reason), cases))
}

fn claims() -> Group {
    let (arp, v6) = (out().dst_mac([0xff; 6]), out().v6());
    let (own, probe) =
        (A.mac(), v6.src("::").dst("ff02::1:ff00:1").dst_mac([0x33, 0x33, 0xff, 0, 0, 1]));
    let (ask, tell) = (v6.nd(135, "fd00::7"), v6.nd(136, "fd00::1"));
    let solicit = v6.src(LINK_LOCAL).dst("ff02::2").icmp(133, 0);
    let cases = vec![
        ("ARP for another's address", arp.src("10.0.0.2").arp(), arp.arp()),
        (
            "an ARP reply for another",
            out().src("10.0.0.2").arp().byte(7, 2),
            out().arp().byte(7, 2),
        ),
        ("ARP with another's MAC inside", arp.arp_from(B.mac()), arp.arp()),
        ("ARP with other lengths", arp.arp().byte(4, 8), arp.arp()),
        (
            "an ARP probe for another",
            arp.src("0.0.0.0").arp(),
            arp.src("0.0.0.0").dst("10.0.0.1").arp(),
        ),
        ("advertising another's address", v6.nd(136, "fd00::2"), tell.clone()),
        (
            "the same with its own MAC",
            v6.nd(136, "fd00::2").nd_option(2, own),
            tell.nd_option(2, own),
        ),
        ("advertising another's MAC", tell.nd_option(2, B.mac()), tell.nd_option(2, own).vlan(5)),
        ("a second option", tell.nd_option(2, own).nd_option(2, B.mac()), tell.clone()),
        ("soliciting with another's MAC", ask.nd_option(1, B.mac()), ask.nd_option(1, own)),
        ("soliciting in another's name", ask.src("fd00::2"), ask.src(LINK_LOCAL)),
        ("detecting another's address", probe.nd(135, "fd00::2"), probe.nd(135, "fd00::1")),
        (
            "the same with a nonce",
            probe.nd(135, "fd00::2").nd_option(14, [7; 6]),
            probe.nd(135, LINK_LOCAL).nd_option(14, [7; 6]),
        ),
        (
            "asking routers with another's MAC",
            solicit.nd_option(1, B.mac()),
            solicit.nd_option(1, own),
        ),
        ("a router advertisement", solicit.icmp(134, 0), solicit.clone()),
        ("a redirect", v6.src(LINK_LOCAL).nd(137, LINK_LOCAL), tell.clone()),
    ];
    ((A, FromHost, Neighbour), cases)
}

fn unlisted_out() -> Group {
    let (outsider, storage, trusted) =
        (out().dst("10.0.0.7"), out().dst("10.1.0.5"), out().dst("10.2.0.5"));
    let report = out().v6().src(LINK_LOCAL).dst("ff02::16").hops(1).icmp(143, 0).extension(0);
    let cases = vec![
        ("RoCE to an outsider", outsider.clone(), out()),
        ("the same under a tag", outsider.vlan(5), out().vlan(5)),
        ("the same over IPv6", out().v6().dst("fd00::7"), out().v6()),
        ("TCP to an outsider", outsider.tcp(40000, 5000, SYN), out().tcp(40000, 5000, SYN)),
        ("ping to an outsider", outsider.icmp(8, 0), out().icmp(8, 0)),
        ("too big, to an outsider", outsider.icmp(3, 4), out().icmp(3, 4)),
        ("other UDP along a path", out().udp(4791, 4792), out()),
        ("multicast", out().v6().dst("ff02::1").udp(1, 2), report),
        (
            "connecting from a listed port",
            outsider.tcp(22, 5000, SYN),
            outsider.tcp(22, 5000, SYN | ACK),
        ),
        ("a port beside a listed one", outsider.tcp(40000, 23, SYN), outsider.tcp(40000, 22, SYN)),
        (
            "a listed port of another network",
            trusted.dst("10.1.1.5").tcp(1, 2049, SYN),
            storage.tcp(1, 2049, SYN),
        ),
        ("a listed port's other protocol", storage.udp(1, 2049), storage.udp(1, 53)),
        (
            "opening what only the network may",
            storage.tcp(1, 60001, SYN),
            storage.tcp(60001, 1, RST),
        ),
        ("RoCE from a listed port", storage.udp(53, 4791), storage.udp(53, 4790)),
        ("RoCE to a listed network", trusted.clone(), trusted.udp(1, 2)),
        ("the same over IPv6", out().v6().dst("fd02::5"), out().v6().dst("fd02::5").tcp(1, 2, SYN)),
        (
            "TCP where only RoCE is listed",
            out().dst("10.3.0.1").tcp(1, 2, SYN),
            out().dst("10.3.0.1"),
        ),
    ];
    ((A, FromHost, NoPath), cases)
}

fn unlisted_in() -> Vec<Group> {
    let (outsider, storage) = (inward().src("10.0.0.7"), inward().src("10.1.0.5"));
    let (trusted, outsider6) = (inward().src("10.2.0.5"), inward().v6().src("fd00::7"));
    let cases = vec![
        ("RoCE from an outsider", outsider.clone(), inward()),
        ("the same under a tag", outsider6.vlan(5), inward().v6().vlan(5)),
        ("the same to every MAC", outsider.dst_mac([0xff; 6]), inward()),
        ("TCP from an outsider", outsider6.tcp(1, 5000, SYN), inward().v6().tcp(1, 5000, SYN)),
        ("a guarded peer's address, from the wire", inward().src("10.0.0.2"), Frame::between(B, A)),
        ("an error other than too big", outsider.icmp(3, 3), outsider.icmp(3, 4)),
        ("the same over IPv6", outsider6.icmp(1, 4), outsider6.icmp(2, 0)),
        (
            "connecting from a listed port",
            storage.tcp(2049, 5000, SYN),
            storage.tcp(2049, 5000, ACK),
        ),
        ("the same with no flags", outsider.tcp(22, 5000, 0), outsider.tcp(5000, 22, SYN)),
        ("opening what only the host may", storage.tcp(1, 2049, SYN), storage.tcp(2049, 1, RST)),
        ("below a range", storage.tcp(1, 60000, SYN), storage.tcp(1, 60001, SYN)),
        ("above a range", storage.tcp(1, 63001, SYN), storage.tcp(1, 63000, SYN)),
        ("RoCE from a listed port", storage.udp(53, 4791), storage.udp(53, 40000)),
        ("RoCE from a listed network", trusted.clone(), trusted.icmp(8, 0)),
        ("RoCE from beside a listed server", inward().src("10.3.0.2"), inward().src("10.3.0.1")),
    ];
    vec![((A, ToHost, NoPath), cases)]
}

fn misdelivered() -> Vec<Group> {
    let router = inward().v6().src("fe80::99").dst("ff02::1").dst_mac([0x33, 0x33, 0, 0, 0, 1]);
    let query = router.hops(1).icmp(130, 0).extension(0);
    let ask = inward().v6().src("fd00::7").nd(135, "fd00::1");
    let addresses = vec![
        ("a peer's packet for another host", inward().dst("10.0.0.2"), inward()),
        ("a broadcast", inward().dst("255.255.255.255"), inward()),
        ("multicast", router.udp(1, 2), query),
    ];
    let claims = vec![
        ("an unlisted router", router.src("fe80::98").icmp(134, 0), router.icmp(134, 0)),
        ("a redirect", router.nd(137, "fe80::98"), ask.clone()),
        ("a solicitation from afar", ask.hops(254), ask.clone()),
    ];
    vec![
        ((A, ToHost, Mac), vec![("a flooded frame", inward().dst_mac(OTHER_MAC), inward())]),
        ((A, ToHost, Address), addresses),
        ((A, ToHost, Neighbour), claims),
    ]
}

/// Each of two guarded hosts needs its own path.
fn between_hosts() -> Vec<Group> {
    let (there, back) = (Frame::between(A, B), Frame::between(B, A));
    let to_b = vec![
        ("only the sender has a path", there.v6(), there.clone()),
        ("another port's peer", Frame::between(Wire, B), there.clone()),
    ];
    vec![
        ((B, ToHost, NoPath), to_b),
        ((B, FromHost, NoPath), vec![("only the receiver has a path", back.v6(), back.clone())]),
    ]
}
