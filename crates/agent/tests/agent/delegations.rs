//! What the agent cuts for a process that doesn't cut for itself.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::time::SystemTime;

use authkey_audit::Event;
use authkey_io::DelegationStream;
use authkey_proto::DenyReason::KeyRevoked;
use authkey_proto::Role;
use authkey_proto::rpc::{Delegation, Request, Transport};
use authkey_proto::shared::KeyRequest;

use crate::common::*;

/// Our end of a connection with a byte waiting in it, and the peer's end.
fn connection() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut theirs = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    theirs.write_all(b"x").unwrap();
    (listener.accept().unwrap().0, theirs)
}

#[test]
fn only_what_is_still_delegated_is_cut_and_each_cut_is_audited_once() {
    let site = Site::new();
    let (agent, rank) = site.run("a");
    let (ended, live) = (site.share(&["a"]), site.share(&["a"]));
    let mut stream = DelegationStream::open(agent.socket()).unwrap();
    let [(mut cut, _a), (mut withdrawn, _b), (mut other_key, _c)] = [(); 3].map(|()| connection());
    let attempts = [ended, ended, live].map(|key| rank.using(key).attempt(&rank, Role::Caller));
    for (id, (socket, attempt)) in (0..).zip([&cut, &withdrawn, &other_key].iter().zip(attempts)) {
        let transport = Transport::Socket(socket.as_raw_fd());
        let until = SystemTime::now() + HOUR;
        stream.delegate(id, &Delegation { attempt, peer: None, until, transport });
    }
    stream.withdraw(1);

    site.change(KeyRequest::Revoke(ended, None));
    eventually(|| stream.next_cut().unwrap() == Some((attempts[0].key, None, KeyRevoked)));
    assert_eq!(cut.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
    assert_eq!([&mut withdrawn, &mut other_key].map(|ours| ours.read(&mut [0]).unwrap()), [1, 1]);

    eventually(|| !rank.records(Event::Cut).is_empty());
    rank.ask(Request::Cut(attempts[0], None, KeyRevoked));
    assert_eq!(rank.records(Event::Cut).len(), 1);
}

#[test]
fn a_descriptor_of_the_wrong_kind_is_closed_and_its_connection_is_reported_as_unprotected() {
    let site = Site::new();
    let (agent, rank) = site.run("a");
    let key = site.share(&["a"]);
    let mut stream = DelegationStream::open(agent.socket()).unwrap();
    let (sent, mut other_end) = UnixStream::pair().unwrap();
    let fd = sent.as_raw_fd();
    let queue_pair = Transport::QueuePair { context: fd, handle: 0 };
    for (id, transport) in (0..).zip([Transport::Socket(fd), queue_pair, Transport::Unknown]) {
        let attempt = rank.using(key).attempt(&rank, Role::Caller);
        let until = SystemTime::now() + HOUR;
        stream.delegate(id, &Delegation { attempt, peer: None, until, transport });
    }
    drop(sent);
    other_end.set_nonblocking(true).unwrap();
    eventually(|| other_end.read(&mut [0]).is_ok());
    assert_eq!(rank.records(Event::Unprotected), []);

    site.change(KeyRequest::Revoke(key, None));
    eventually(|| rank.records(Event::Unprotected).len() == 3);
    assert_eq!(rank.records(Event::Cut), []);
}
