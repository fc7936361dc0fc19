//! Ports that are not where they should be.

use std::net::{Ipv4Addr, UdpSocket};
use std::process::Command;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

use authkey_filter::{DropReason, Filter, Path};
use authkey_net::Port;

use crate::counted::Counted;
use crate::frame::Frame;
use crate::namespace::{feed, intercept, ip, wrap};
use crate::network::Place::{A, B, Wire};
use crate::network::{TIMEOUT, await_forwarding};
use crate::testbed::{NewBackend, Testbed, guard, lasting, layout, layout_of};

/// A host can make and destroy its virtual functions, and their ports with them.
pub fn a_failing_port_holds_up_no_other(backend: NewBackend) {
    let testbed = Testbed::new();
    feed("tc", &["-batch", "-"], "qdisc add dev b ingress\n");
    let (backend, installs) = Counted::wrap(backend());
    let mut filter = guard(backend, lasting([A.path("10.0.0.3")], 600));
    assert!(filter.last_error().is_none());
    let from_b = Frame::between(B, Wire);
    let mut after = |change: &str, peer: &str| {
        assert!(!testbed.arrives(&from_b.dst(peer)));
        ip(change);
        let counts = filter.drops().unwrap().counts;
        assert!(
            counts
                .keys()
                .any(|kind| (kind.port.as_str(), kind.reason) == ("b", DropReason::NoPath))
        );
        let paths = [A.path("10.0.0.3"), B.path("10.0.0.1"), B.path(peer)];
        filter.replace(layout(), lasting(paths, 600)).unwrap();
        assert!(testbed.arrives(&from_b.dst(peer)));
        filter.last_error().map(|last_error| last_error.to_string()).unwrap_or_default()
    };

    let last_error = after("link set dev a nomaster", "10.0.0.4");
    assert!(last_error.contains("a is not a port of a Linux bridge"), "{last_error}");
    assert!(!testbed.arrives_before(&Frame::between(A, Wire), &from_b.arp()));
    assert_eq!(installs.load(Ordering::Relaxed), 1);
    assert_eq!(after("link set dev a master BRIDGE", "10.0.0.5"), "");
    await_forwarding(A);
    assert!(testbed.arrives(&Frame::between(A, Wire)));

    let before = installs.load(Ordering::Relaxed);
    let last_error = after("link del dev a", "10.0.0.6");
    assert!(last_error.contains("there is no interface a"), "{last_error}");
    after("link add name a master BRIDGE type veth peer name host", "10.0.0.7");
    assert_eq!(installs.load(Ordering::Relaxed), before);
}

/// Each time, the port `c` is destroyed after the last look at it, as `tc` starts on a script.
pub fn a_port_that_goes_midway_holds_up_no_other(backend: NewBackend) {
    let testbed = Testbed::new();
    let c = Port {
        interface: "0c".parse().unwrap(),
        addresses: [[10, 0, 0, 9].into()].into(),
        ..B.bound()
    };
    let layout = layout_of(vec![A.bound(), c.clone()]);
    let on_c = |peer| Path { port: c.interface.clone(), ..A.path(peer) };
    let (out, later) = (Frame::between(A, Wire), SystemTime::now() + Duration::from_secs(600));
    let goes_at = |words: &str| {
        ip("link add name 0c master BRIDGE type veth peer name host");
        intercept("tc", words, "ip link del dev 0c");
    };

    for words in
        ["qdisc add dev 0c", "filter add dev 0c", "filter show dev 0c", "filter del dev 0c"]
    {
        goes_at(words);
        let (backend, installs) = Counted::wrap(backend());
        let mut filter = Filter::start(backend, layout.clone()).unwrap();
        let paths = [on_c("10.0.0.3"), A.path("10.0.0.3"), A.path("10.0.0.4"), A.path("10.0.0.9")];
        filter.replace(layout.clone(), lasting(paths, 600)).unwrap();
        assert!(testbed.arrives(&out), "{words}");
        let closings = [on_c("10.0.0.3"), A.path("10.0.0.3")].map(|path| (path, None));
        filter.update(closings.into_iter().chain([(A.path("10.0.0.9"), Some(later))])).unwrap();
        assert!(!testbed.arrives_before(&out, &out.dst("10.0.0.4")), "{words}");
        authkey_filter::remove_expired_rules().unwrap();
        filter.drops().unwrap();
        filter.update([(A.path("10.0.0.9"), None)]).unwrap();
        let last_error = filter.last_error().unwrap().to_string();
        assert!(last_error.contains("there is no interface 0c"), "{words}: {last_error}");
        assert_eq!(installs.load(Ordering::Relaxed), 1, "{words}");
    }
}

/// The port `b` is there at each look, and gone whenever `nft` is to hook it.
pub fn a_port_that_goes_at_every_try_holds_up_no_other(backend: NewBackend) {
    let testbed = Testbed::new();
    intercept(
        "nft",
        r#"device "b""#,
        "ip link del dev b
        ip link add name b master BRIDGE type veth peer name host
        echo 'Error: Could not process rule: No such file or directory' >&2
        exit 1",
    );
    let mut filter = guard(backend(), lasting([A.path("10.0.0.3")], 600));
    filter.drops().unwrap();
    let out = Frame::between(A, Wire);
    assert!(!testbed.arrives_before(&out.dst("10.0.0.4"), &out));
    assert!(filter.last_error().unwrap().to_string().contains("there is no interface b"));

    wrap("nft", r#"nft "$@""#);
    filter.drops().unwrap();
    assert!(filter.last_error().is_none());
}

pub fn the_ports_own_rules_are_put_back(backend: NewBackend) {
    let _bed = Testbed::new();
    let mut filter = Filter::start(backend(), layout()).unwrap();
    let rules = || Command::new("nft").arg("list ruleset netdev").output().unwrap().stdout;
    let whole = rules();
    for verb in ["flush", "delete"] {
        feed("nft", &["-f", "-"], &format!("{verb} table netdev authkey\n"));
        assert_ne!(rules(), whole);
        filter.drops().unwrap();
        assert_eq!(rules(), whole, "{verb}");
    }
}

pub fn only_an_old_kernel_does_without_the_egress_hook(backend: NewBackend) {
    let _bed = Testbed::new();
    ip("link set dev b nomaster");
    for (why, starts) in [("Operation not supported", true), ("No such file or directory", false)] {
        intercept("nft", "hook egress", &format!("echo 'Error: {why}' >&2; exit 1"));
        assert_eq!(Filter::start(backend(), layout_of(vec![B.bound()])).is_ok(), starts, "{why}");
    }
}

/// Two ports may have one address, as when a host has a spare.
pub fn a_missing_hosts_address_is_refused_from_the_wire(backend: NewBackend) {
    let testbed = Testbed::new();
    let missing = |name: &str, n| Port {
        interface: name.parse().unwrap(),
        addresses: [[10, 0, 0, n].into()].into(),
        ..B.bound()
    };
    let layout = layout_of(vec![A.bound(), B.bound(), missing("c", 9), missing("d", 2)]);
    let mut filter = Filter::start(backend(), layout.clone()).unwrap();
    let paths = [A.path("10.0.0.2"), A.path("10.0.0.3"), A.path("10.0.0.9"), B.path("10.0.0.1")];
    filter.replace(layout, lasting(paths, 600)).unwrap();
    let inward = Frame::between(Wire, A);
    assert!(!testbed.arrives_before(&inward.src("10.0.0.9"), &inward));
    assert!(!testbed.arrives_before(&inward.src("10.0.0.2"), &Frame::between(B, A)));
}

/// Off its bridge, a port would hand the host's packets to this machine's own stack.
pub fn a_port_off_its_bridge_is_closed(backend: NewBackend) {
    let testbed = Testbed::new();
    ip(
        "link set dev a nomaster\naddress add 10.0.1.9/24 dev a\naddress add 10.0.3.9/24 dev BRIDGE",
    );
    let own = UdpSocket::bind("0.0.0.0:4791").unwrap();
    own.set_read_timeout(Some(TIMEOUT)).unwrap();
    let sockets = [A, Wire].map(|at| {
        testbed.run(at, || {
            ip(&format!("address add 10.0.{}.1/24 dev eth0", at as u8));
            let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
            socket.set_broadcast(true).map(|()| (at as u8, socket)).unwrap()
        })
    });
    // How many datagrams came from A, before the one from the wire.
    let received = || {
        for (n, socket) in &sockets {
            socket.send_to(&[*n], (Ipv4Addr::new(10, 0, *n, 255), 4791)).unwrap();
        }
        let next = || {
            let mut sender = [0];
            own.recv(&mut sender).map(|_| sender[0]).unwrap()
        };
        std::iter::repeat_with(next).take_while(|sender| *sender != Wire as u8).count()
    };
    own.set_broadcast(true).unwrap();
    let (to_a, on_a) =
        (Ipv4Addr::new(10, 0, 1, 255), testbed.run(A, || UdpSocket::bind("0.0.0.0:9").unwrap()));
    on_a.set_read_timeout(Some(TIMEOUT / 20)).unwrap();
    let reaches_a = || own.send_to(&[0], (to_a, 9)).and_then(|_| on_a.recv(&mut [0])).is_ok();
    assert_eq!((received(), reaches_a()), (1, true));
    let filter = Filter::start(backend(), layout_of(vec![A.bound()])).unwrap();
    let error = filter.last_error().unwrap().to_string();
    assert!(error.contains("a is not a port of a Linux bridge"), "{error}");
    assert_eq!((received(), reaches_a()), (0, false));
}
