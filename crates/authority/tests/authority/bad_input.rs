//! Clients that send nonsense, too much or nothing lose their own connections, and nobody else's.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use authkey_cluster::wire::{NodeRequest, Request, Response};
use authkey_io::frame;
use authkey_simulator::TlsStream;

use crate::cluster::{TestCluster, eventually};

/// Shorter than any of the authority's own time limits, which would also end a connection.
const READ_TIMEOUT: Duration = Duration::from_secs(8);
/// The longest request of a node, and the most connections of one principal.
const MAX_NODE_REQUEST_LEN: u32 = 1 << 20;
const MAX_PER_PRINCIPAL: usize = 64;

fn certify() -> Vec<u8> {
    frame::encode(&Request::from(NodeRequest::Certify)).unwrap()
}

#[track_caller]
fn assert_answered(connection: &mut TlsStream, bytes: &[u8]) {
    connection.write_all(bytes).unwrap();
    assert!(matches!(frame::read(connection, frame::MAX_LEN).unwrap(), Response::Certificate(..)));
}

/// What the authority sent before it hung up.
#[track_caller]
fn read_until_closed(mut connection: impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    let end = connection.read_to_end(&mut bytes).map_err(|error| error.kind());
    assert!(
        matches!(end, Ok(_) | Err(ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset)),
        "{end:?}"
    );
    bytes
}

fn framed(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_be_bytes(), body].concat()
}

#[test]
fn a_bad_frame_ends_only_its_own_connection() {
    let cluster = TestCluster::running();
    let (n1, good) = (cluster.enrol("n1"), certify());
    let mut bystander = n1.stream().unwrap();
    for bad in [
        u32::MAX.to_be_bytes().into(),
        (MAX_NODE_REQUEST_LEN + 1).to_be_bytes().into(),
        framed(&[]),
        framed(&[0xff; 64]),
        framed(&good[4..good.len() - 1]),
        framed(&[&good[4..], &[0]].concat()),
        // An application whose name claims to be of 4 GiB.
        framed(&[0, 0xff, 0xff, 0xff, 0xff, 0x0f]),
    ] {
        let mut connection = n1.stream().unwrap();
        connection.sock.set_read_timeout(Some(READ_TIMEOUT)).unwrap();
        assert_answered(&mut connection, &good);
        connection.write_all(&bad).unwrap();
        assert_eq!(read_until_closed(connection), b"", "{bad:x?}");
        assert_answered(&mut bystander, &good);
    }
}

#[test]
fn what_is_not_tls_is_hung_up_on() {
    let cluster = TestCluster::running();
    let n1 = cluster.enrol("n1");
    for bad in [&b"GET / HTTP/1.1\r\n\r\n"[..], &[0; 64], &[0x16, 3, 1, 0xff, 0xff, 1], &certify()]
    {
        let mut socket = TcpStream::connect(n1.authority).unwrap();
        socket.set_read_timeout(Some(READ_TIMEOUT)).unwrap();
        socket.write_all(bad).unwrap();
        const ALERT: u8 = 21;
        assert!(matches!(read_until_closed(socket)[..], [] | [ALERT, ..]), "{bad:x?}");
        n1.certificate().unwrap();
    }
}

#[test]
fn silent_connections_displace_each_other_and_keep_no_node_out() {
    let cluster = TestCluster::running();
    let n1 = cluster.enrol("n1");
    let mut open = n1.stream().unwrap();
    assert_answered(&mut open, &certify());
    let silent: Vec<_> =
        (0..2 * MAX_PER_PRINCIPAL).map(|_| TcpStream::connect(n1.authority).unwrap()).collect();
    let is_open = |socket: &&TcpStream| {
        socket.set_nonblocking(true).unwrap();
        socket.peek(&mut [0]).as_ref().map_err(io::Error::kind) == Err(ErrorKind::WouldBlock)
    };
    // Each has a moment's grace, after which a newcomer displaces the oldest.
    let mut left = 0;
    eventually(|| {
        n1.certificate().unwrap();
        left = silent.iter().filter(is_open).count();
        left < MAX_PER_PRINCIPAL
    });
    assert_eq!(left, MAX_PER_PRINCIPAL - 1, "they were displaced, and did not time out");
    assert_answered(&mut open, &certify());
}

#[test]
fn connections_that_stall_in_a_frame_hold_up_nobody() {
    let cluster = TestCluster::running();
    let ([n1, n2], good) = (["n1", "n2"].map(|name| cluster.enrol(name)), certify());
    let (start, rest) = good.split_at(good.len() - 1);
    let stall = |_| {
        let mut connection = n1.stream().unwrap();
        connection.sock.set_read_timeout(Some(READ_TIMEOUT)).unwrap();
        assert_answered(&mut connection, &good);
        connection.write_all(start).unwrap();
        connection
    };
    let mut stalled: Vec<_> = (0..=MAX_PER_PRINCIPAL).map(stall).collect();
    assert_eq!(read_until_closed(stalled.remove(0)), b"");
    n2.certificate().unwrap();
    n1.certificate().unwrap();
    assert_answered(stalled.last_mut().unwrap(), rest);
}
