//! Flower's shortcuts, as far as they can be tried with no NIC to take them.

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

use authkey_filter::{Error, Filter, Flower, Layout, Offload};

use crate::cases;
use crate::counted::Counted;
use crate::frame::{ACK, Frame, SYN};
use crate::lifetime::sleep_past;
use crate::namespace::{feed, intercept, ip, wrap};
use crate::network::Place::{A, B, Wire};
use crate::network::await_forwarding;
use crate::testbed::{NewBackend, Testbed, guard, lasting, layout};

pub fn rehearsed() -> Flower {
    Flower::new(Offload::Rehearsed { uplink: Wire.bound().interface })
}

fn plain_layout() -> Layout {
    let fabric = ["10.0.0.0/16", "fd00::/64"].map(|network| network.parse().unwrap());
    Layout::new(vec![A.bound()], fabric.into(), Vec::new()).unwrap()
}

pub fn a_port_that_keeps_rejoining_waits_closed(backend: NewBackend) {
    let testbed = Testbed::new();
    let mut filter = Filter::start(backend(), plain_layout()).unwrap();
    filter.replace(plain_layout(), lasting([A.path("10.0.0.3")], 600)).unwrap();
    let mut rejoin = || {
        for change in ["nomaster", "master BRIDGE"] {
            ip(&format!("link set dev a {change}"));
            filter.drops().unwrap();
            filter.maintain().unwrap();
        }
        await_forwarding(A);
        let (out, control) = (Frame::between(A, Wire), Frame::between(B, Wire));
        let passed = [out.arp(), out].map(|frame| testbed.arrives_before(&frame, &control));
        (passed, filter.last_error().is_some())
    };
    assert_eq!([rejoin(), rejoin()], [([true; 2], false), ([false; 2], true)]);
}

/// The new device gets the old one's shortcuts, since `tc` goes by name.
pub fn a_port_that_is_remade_midway_keeps_no_shortcut(backend: NewBackend) {
    let _bed = Testbed::new();
    let remake = "ip link del dev b; ip link add name b type veth peer name host";
    intercept("tc", "qdisc add dev b ", remake);
    let has_shortcuts = |port| ingress_rules(port).contains("mirred");
    let mut filter = Filter::start(backend(), layout()).unwrap();
    assert!(has_shortcuts("b"));
    filter.drops().unwrap();
    assert!(has_shortcuts("a") && !has_shortcuts("b"));
}

fn ingress_rules(port: &str) -> String {
    let shown = Command::new("tc").args(["filter", "show", "dev", port, "ingress"]).output();
    String::from_utf8(shown.unwrap().stdout).unwrap()
}

/// The kernel stands in for the NIC, with a trap that lets the next rule decide.
pub fn a_closed_port_is_closed_in_the_nic_too(_: NewBackend) {
    let _bed = Testbed::new();
    wrap("tc", "sed 's/skip_sw/skip_hw/; s/action trap/action continue/' | tc \"$@\"");
    let is_trapped = |port| ingress_rules(port).contains("action continue");
    ip("link set dev b nomaster");
    let required = Flower::new(Offload::Required { uplink: Wire.bound().interface });
    let mut filter = Filter::start(Box::new(required), layout()).unwrap();
    assert!(is_trapped("a") && is_trapped("b"));
    ip("link del dev b\nlink add name b master BRIDGE type veth peer name host");
    assert!(!is_trapped("b"));
    filter.drops().unwrap();
    assert!(is_trapped("b"));
}

/// A veth offloads nothing, so it refuses every rule that has `skip_sw`.
pub fn a_refused_offload_closes_the_ports(backend: NewBackend) {
    let testbed = Testbed::new();
    let (out, inward) = (Frame::between(A, Wire), Frame::between(Wire, A));
    let refuse = || {
        let required = Flower::new(Offload::Required { uplink: Wire.bound().interface });
        let error = Filter::start(Box::new(required), layout()).err().unwrap();
        assert!(matches!(error, Error::Offload(_)), "{error}");
        assert!([&out, &inward, &out.arp()].into_iter().all(|frame| testbed.is_lost(frame)));
    };
    assert!(!testbed.is_lost(&out));
    refuse();
    guard(backend(), lasting([A.path("10.0.0.3")], 600));
    assert!(testbed.arrives(&out) && testbed.arrives(&inward));
    refuse();
}

/// Another classifier has the place of IPv6's shortcuts, so that the kernel refuses them.
pub fn a_refused_path_holds_up_no_other(backend: NewBackend) {
    let testbed = Testbed::new();
    let (backend, installs) = Counted::wrap(backend());
    let mut filter = Filter::start(backend, plain_layout()).unwrap();
    let later = Some(SystemTime::now() + Duration::from_secs(600));
    filter.update([(A.path("10.0.0.3"), later), (A.path("10.0.0.4"), later)]).unwrap();
    let tc = |command| feed("tc", &["-batch", "-"], command);
    tc("filter add dev a ingress prio 2 protocol ipv6 u32 match u32 0 0 action continue\n");

    let out = Frame::between(A, Wire);
    let refused = filter.update([(A.path("fd00::3"), later), (A.path("10.0.0.4"), None)]);
    assert!(matches!(refused, Err(Error::Offload(_))), "{refused:?}");
    filter.update([(A.path("10.0.0.5"), later)]).unwrap();
    filter.maintain().unwrap();
    assert!(matches!(filter.last_error(), Some(Error::Offload(_))));
    assert!(
        !testbed.arrives_before(&out.v6(), &out)
            && !testbed.arrives_before(&out.v6().vlan(5), &out)
    );
    assert!(!testbed.arrives_before(&out.dst("10.0.0.4"), &out.dst("10.0.0.5")));
    filter.update([(A.path("fd00::4"), later)]).unwrap_err();
    filter.update([(A.path("fd00::4"), None)]).unwrap();

    tc("filter del dev a ingress prio 2\n");
    filter.maintain().unwrap();
    assert!(filter.last_error().is_none() && testbed.arrives(&out.v6()));
    assert!(!testbed.arrives_before(&out.v6().dst("fd00::4").vlan(5), &out));
    assert_eq!(installs.load(Ordering::Relaxed), 1);
}

pub fn shortcuts_refuse_what_software_does(backend: NewBackend) {
    let testbed = Testbed::new();
    guard(backend(), lasting(cases::paths(), 600));
    let cases = cases::all().into_iter().flat_map(|(_, cases)| cases);
    let passed = cases.filter(|(_, frame, control)| testbed.arrives_before(frame, control));
    // Flower's keys can't see these, and so they pass along a path.
    let unseen = ["IP options", "destination options", "hop-by-hop options", "a routing header"];
    assert_eq!(BTreeSet::from_iter(passed.map(|(name, ..)| name)), unseen.into());
}

pub fn shortcuts_carry_what_is_allowed_and_expire(backend: NewBackend) {
    let testbed = Testbed::new();
    // Now only a shortcut can reach the wire.
    ip("link set wire nomaster");
    // The allow-list has RoCE for the last of these too.
    let mut filter = guard(
        backend(),
        lasting(["10.0.0.3", "fd00::3", "10.0.0.4", "10.0.0.8"].map(|peer| A.path(peer)), 600),
    );

    let (out, inward) = (Frame::between(A, Wire), Frame::between(Wire, A));
    let (storage, trusted) = (out.dst("10.1.0.5"), out.dst("10.2.0.5"));
    for (frame, control) in [
        (out.dst("10.0.0.7"), out.clone()),
        (out.src("10.0.0.2"), out.tcp(1, 2, SYN)),
        (out.src_mac([2, 0, 0, 0, 0, 2]), out.v6()),
        (out.dst_mac([0xff; 6]), out.clone()),
        (storage.tcp(1, 2049, SYN).dst_mac([1, 0, 0x5e, 0, 0, 1]), storage.tcp(1, 2049, SYN)),
        (out.vlan(6), out.vlan(5)),
        (out.vlan(5).vlan(6), out.v6().vlan(0x6000)),
        (out.fragment(0x2000), out.clone()),
        (out.udp(1, 2), out.dst("10.3.0.1")),
        (out.dst("10.0.0.8").udp(1, 2), out.dst("10.0.0.8")),
        (storage.tcp(2049, 1, SYN), storage.tcp(1, 2049, SYN)),
        (storage.udp(53, 4791), storage.tcp(1, 2049, ACK)),
        (trusted.clone(), trusted.tcp(1, 2, SYN)),
        (inward.src("10.0.0.7"), inward.clone()),
        (inward.v6().dst("fd00::2"), inward.v6().vlan(5)),
    ] {
        assert!(!testbed.arrives_before(&frame, &control), "got through: {frame:02x?}");
    }

    let (control, ending) = (out.v6(), out.dst("10.0.0.4"));
    let end = SystemTime::now() + Duration::from_secs(2);
    filter.update([(A.path("10.0.0.3"), None), (A.path("10.0.0.4"), Some(end))]).unwrap();
    drop(filter);
    assert!(!testbed.arrives_before(&out, &control));
    sleep_past(end);
    assert!(
        testbed.arrives_before(&ending, &control),
        "a shortcut is documented to outlive its path"
    );
    authkey_filter::remove_expired_rules().unwrap();
    assert!(!testbed.arrives_before(&ending, &control));
}
