//! What passes, and what is dropped and counted.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};

use authkey_filter::{Direction, DropKind, DropReason, Filter};

use crate::cases;
use crate::frame::Frame;
use crate::namespace::{feed, ip};
use crate::network::Place::{A, B, Wire};
use crate::network::TIMEOUT;
use crate::testbed::{NewBackend, Testbed, guard, lasting, layout};

pub fn drops_and_counts_crafted_frames(backend: NewBackend) {
    let (testbed, groups) = (Testbed::new(), cases::all());
    for (name, frame, control) in groups.iter().flat_map(|(_, cases)| cases) {
        assert!(testbed.arrives_before(frame, control), "with no rules, lost: {name}");
    }

    let mut filter = guard(backend(), lasting(cases::paths(), 600));
    for ((at, direction, reason), cases) in &groups {
        for (name, frame, control) in cases {
            assert!(!testbed.arrives_before(frame, control), "{direction:?}, got through: {name}");
        }
        let counts = filter.drops().unwrap().counts;
        let kind = DropKind { port: at.bound().interface, direction: *direction, reason: *reason };
        assert_eq!(counts.get(&kind), Some(&(cases.len() as u64)), "{kind:?}: {counts:?}");
    }
    assert_eq!(filter.drops().unwrap(), Default::default());

    assert!(!testbed.arrives(&Frame::between(Wire, A).src("10.0.0.7")));
    let kind = DropKind {
        port: A.bound().interface,
        direction: Direction::ToHost,
        reason: DropReason::NoPath,
    };
    let named = [(kind, [10, 0, 0, 7].into())];
    let sampled = backend().render(filter.layout(), filter.paths()).contains("strangers");
    assert_eq!(filter.drops().unwrap().peers, named[..usize::from(sampled)]);
}

pub fn ipsec_passes_only_on_a_path_and_only_if_it_is_on(backend: NewBackend) {
    let testbed = Testbed::new();
    let paths = lasting([A.path("10.0.0.3")], 600);
    let mut filter = guard(backend(), paths.clone());
    let arrivals = |frames: [Frame; 2]| {
        let both_kinds = frames.map(|frame| [frame.carrying(50, &[1; 32]), frame.udp(7462, 7462)]);
        both_kinds.iter().flatten().filter(|frame| testbed.arrives(frame)).count()
    };
    let (out, back) = (Frame::between(A, Wire), Frame::between(Wire, A));
    assert_eq!(arrivals([out.clone(), back.clone()]), 0);

    let mut with_ipsec = layout();
    with_ipsec.carries_ipsec = true;
    filter.replace(with_ipsec, paths).unwrap();
    assert_eq!(arrivals([out.dst("10.0.0.7"), back.src("10.0.0.7")]), 0);
    assert_eq!(arrivals([out, back]), 4);
}

/// Linux's own ARP, neighbour discovery and TCP.
pub fn real_stacks_talk_but_not_to_the_bridge(backend: NewBackend) {
    let testbed = Testbed::new();
    // With a path even to the bridge's address, only the rule under test is in the way.
    let mut filter = guard(
        backend(),
        lasting(["10.0.0.3", "fd00::3", "10.0.0.9"].map(|peer| A.path(peer)), 600),
    );
    ip(
        "address add 10.0.0.9/24 dev BRIDGE\nneighbour add 10.0.0.1 lladdr 02:00:00:00:00:01 dev BRIDGE",
    );
    for at in [A, Wire] {
        let n = at as u8;
        testbed.run(at, || {
            ip(&format!(
                "address add 10.0.0.{n}/24 dev eth0\naddress add fd00::{n}/64 dev eth0 nodad\n\
                 neighbour add 10.0.0.9 lladdr 02:00:00:00:00:09 dev eth0"
            ));
        });
    }

    for (client, server, address) in [(A, Wire, "10.0.0.3:5000"), (Wire, A, "[fd00::1]:5000")] {
        let address: SocketAddr = address.parse().unwrap();
        let listener = testbed.run(server, || TcpListener::bind(address).unwrap());
        let connect = || TcpStream::connect_timeout(&address, TIMEOUT).unwrap();
        testbed.run(client, connect).write_all(&[7; 20_000]).unwrap();
        let (mut stream, mut received) = (listener.accept().unwrap().0, Vec::new());
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        stream.read_to_end(&mut received).unwrap();
        assert_eq!(received, [7; 20_000]);
    }

    let own = UdpSocket::bind("10.0.0.9:4791").unwrap();
    own.set_read_timeout(Some(TIMEOUT)).unwrap();
    let first_sender = || {
        for at in [A, Wire] {
            let socket = testbed.run(at, || UdpSocket::bind("0.0.0.0:0").unwrap());
            socket.send_to(&[at as u8], "10.0.0.9:4791").unwrap();
        }
        let mut sender = [0];
        own.recv(&mut sender).unwrap();
        sender[0]
    };
    assert_eq!(first_sender(), Wire as u8);
    // The bridge's copies of the broadcasts above are not counted.
    assert_eq!(dropped_as_local(&mut filter), 1);

    drop(filter);
    assert_eq!([(); 2].map(|()| backend().remove().unwrap()), [true, false]);
    assert_eq!(first_sender(), A as u8);
}

/// A bridge learns the source of an LLDP frame before any of its own hooks runs.
pub fn reserved_frames_teach_the_bridge_nothing(backend: NewBackend) {
    let testbed = Testbed::new();
    feed("bridge", &["-batch", "-"], "link set dev a learning on");
    let steals_from_b = |last: u8| {
        feed("bridge", &["-batch", "-"], "fdb replace 02:00:00:00:00:02 dev b master dynamic");
        let reserved = Frame::between(A, Wire).dst_mac([1, 0x80, 0xc2, 0, 0, last]);
        testbed.arrives(&reserved.src_mac(B.mac()));
        let to_b = Frame::between(Wire, B).arp();
        !testbed.arrives_before(&to_b, &to_b.dst_mac([0xff; 6]))
    };
    let kinds = [0x00, 0x03, 0x0e];
    assert_eq!(kinds.map(steals_from_b), [true; 3]);
    let mut filter = guard(backend(), [].into());
    assert_eq!(kinds.map(steals_from_b), [false; 3]);
    assert_eq!(dropped_as_local(&mut filter), 3);
}

fn dropped_as_local(filter: &mut Filter) -> u64 {
    let counts = filter.drops().unwrap().counts;
    counts
        .iter()
        .filter(|(kind, _)| kind.reason == DropReason::Local)
        .map(|(_, packets)| packets)
        .sum()
}
