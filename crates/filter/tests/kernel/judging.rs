//! What passes, and what is dropped and counted.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};

use authkey_filter::{Direction, DropReason, DroppedPeer, Filter};

use crate::bed::{Bed, NewBackend, guard, lasting};
use crate::cases;
use crate::frame::Frame;
use crate::namespace::{feed, ip};
use crate::network::At::{A, B, Wire};
use crate::network::PATIENCE;

pub fn judges_crafted_frames(backend: NewBackend) {
    let (bed, groups) = (Bed::new(), cases::all());
    for (name, frame, control) in groups.iter().flat_map(|(_, cases)| cases) {
        assert!(bed.arrives_before(frame, control), "with no rules, lost: {name}");
    }

    let mut filter = guard(backend(), lasting(cases::paths(), 600));
    for ((at, direction, reason), cases) in &groups {
        for (name, frame, control) in cases {
            assert!(!bed.arrives_before(frame, control), "{direction:?}, got through: {name}");
        }
        let counts = filter.drops().unwrap().counts;
        let count = counts.iter().find(|count| {
            (count.port.as_str(), count.direction, count.reason) == (at.port(), *direction, *reason)
        });
        let expected = Some(cases.len() as u64);
        assert_eq!(
            count.map(|count| count.packets),
            expected,
            "{direction:?} {reason:?}: {counts:?}"
        );
    }
    assert_eq!(filter.drops().unwrap(), Default::default());

    assert!(!bed.arrives(&Frame::between(Wire, A).src("10.0.0.7")));
    let (port, peer) = (A.bound().interface, [10, 0, 0, 7].into());
    let named = [DroppedPeer { port, direction: Direction::ToHost, peer }];
    let sampled = backend().render(filter.layout(), filter.paths()).contains("strangers");
    assert_eq!(filter.drops().unwrap().dropped_peers, named[..usize::from(sampled)]);
}

/// Linux's own ARP, neighbour discovery and TCP.
pub fn real_stacks_talk_but_not_to_the_bridge(backend: NewBackend) {
    let bed = Bed::new();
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
        bed.run(at, || {
            ip(&format!(
                "address add 10.0.0.{n}/24 dev eth0\naddress add fd00::{n}/64 dev eth0 nodad\n\
                 neighbour add 10.0.0.9 lladdr 02:00:00:00:00:09 dev eth0"
            ));
        });
    }

    for (client, server, address) in [(A, Wire, "10.0.0.3:5000"), (Wire, A, "[fd00::1]:5000")] {
        let address: SocketAddr = address.parse().unwrap();
        let listener = bed.run(server, || TcpListener::bind(address).unwrap());
        let connect = || TcpStream::connect_timeout(&address, PATIENCE).unwrap();
        bed.run(client, connect).write_all(&[7; 20_000]).unwrap();
        let (mut stream, mut received) = (listener.accept().unwrap().0, Vec::new());
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.read_to_end(&mut received).unwrap();
        assert_eq!(received, [7; 20_000]);
    }

    let own = UdpSocket::bind("10.0.0.9:4791").unwrap();
    own.set_read_timeout(Some(PATIENCE)).unwrap();
    let first_heard = || {
        for at in [A, Wire] {
            let socket = bed.run(at, || UdpSocket::bind("0.0.0.0:0").unwrap());
            socket.send_to(&[at as u8], "10.0.0.9:4791").unwrap();
        }
        let mut sender = [0];
        own.recv(&mut sender).unwrap();
        sender[0]
    };
    assert_eq!(first_heard(), Wire as u8);
    // The bridge's copies of the broadcasts above are not counted.
    assert_eq!(dropped_as_local(&mut filter), 1);

    backend().remove().unwrap();
    assert_eq!(first_heard(), A as u8);
}

/// A bridge learns the source of an LLDP frame before any of its own hooks runs.
pub fn reserved_frames_teach_the_bridge_nothing(backend: NewBackend) {
    let bed = Bed::new();
    feed("bridge", &["-batch", "-"], "link set dev a learning on");
    let steals_from_b = |last: u8| {
        feed("bridge", &["-batch", "-"], "fdb replace 02:00:00:00:00:02 dev b master dynamic");
        let reserved = Frame::between(A, Wire).dst_mac([1, 0x80, 0xc2, 0, 0, last]);
        bed.arrives(&reserved.src_mac(B.mac()));
        let to_b = Frame::between(Wire, B).arp();
        !bed.arrives_before(&to_b, &to_b.dst_mac([0xff; 6]))
    };
    let kinds = [0x00, 0x03, 0x0e];
    assert_eq!(kinds.map(steals_from_b), [true; 3]);
    let mut filter = guard(backend(), [].into());
    assert_eq!(kinds.map(steals_from_b), [false; 3]);
    assert_eq!(dropped_as_local(&mut filter), 3);
}

fn dropped_as_local(filter: &mut Filter) -> u64 {
    let counts = filter.drops().unwrap().counts;
    counts.iter().filter(|count| count.reason == DropReason::Local).map(|count| count.packets).sum()
}
