//! Sessions, bounds and the audit trail.

use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use authkey_agent::{Agent, Config};
use authkey_audit::{AuditFile, Event};
use authkey_io::frame;
use authkey_proto::DenyReason::*;
use authkey_proto::Role::{Caller, Listener};
use authkey_proto::rpc::{self, Request, Response};
use authkey_proto::{Attempt, Denial, ProverError};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

use crate::common::*;

#[test]
fn two_hosts_share_one_session_in_both_directions() {
    let site = Site::new();
    let ((_a, a), (_b, b)) = (site.start(&site.parts("a", 1)), site.start(&site.parts("b", 2)));
    assert_eq!(a.find(&b), NO_SESSION);
    let session = a.call(&b).unwrap();
    assert_eq!(a.find(&b), Response::Session(session));
    assert_eq!(b.find(&a), Response::Session(session));
    b.connect(&a, session).unwrap();
    for (rank, peer) in [(&a, "b"), (&b, "a")] {
        let peers = |event| -> Vec<_> {
            rank.records(event).into_iter().map(|record| record.peer_node.unwrap()).collect()
        };
        assert_eq!(peers(Event::Session), [peer]);
        assert_eq!(peers(Event::Allow), [peer; 2]);
    }
}

#[test]
fn loopback_finds_only_a_session_with_our_own_node() {
    let site = Site::new();
    let ((agent, a), (_b, b)) = (site.start(&site.parts("a", 1)), site.start(&site.parts("b", 2)));
    let neighbour = Rank::new(agent.socket(), [127, 0, 1, 1].into());
    a.call(&b).unwrap();
    assert_eq!(a.find(&neighbour), NO_SESSION);
    let own = a.call(&neighbour).unwrap();
    a.call(&b).unwrap();
    assert_eq!(a.find(&neighbour), Response::Session(own));
}

#[test]
fn a_session_ends_with_the_peers_grant_and_everything_with_our_own() {
    let site = Site::new();
    let (mut ours, theirs) = (site.parts("a", 1), site.parts("b", 2));
    let later = std::time::SystemTime::now() + GRANT_LIFETIME;
    ours.grant = site.grant(&ours.enrolment, authkey_io::host::uid(), later);
    let ((_a, a), (_b, b)) = (site.start(&ours), site.start(&theirs));
    let session = a.call(&b).unwrap();

    ours.clock.advance(GRANT_LIFETIME - Duration::from_secs(20));
    assert_eq!(a.find(&b), NO_SESSION);
    a.connect(&b, session).unwrap();

    ours.clock.advance(Duration::from_secs(30));
    assert_eq!(a.connect(&b, session), Err((Caller, ProverError::NoSession)));
    assert_eq!(b.connect(&a, session), Err((Listener, ProverError::NoSession)));
    assert_eq!(a.records(Event::Deny), []);

    theirs.clock.advance(GRANT_LIFETIME);
    assert_eq!(b.find(&a), GrantExpired.into());
    assert_eq!(b.connect(&a, session), denied(Caller, GrantExpired));
    assert_eq!(a.call(&b), denied(Listener, GrantExpired));
}

#[test]
fn stalled_peers_are_bounded_and_keep_no_member_out() {
    let site = Site::new();
    let (_agent, rank) = site.run("j");
    let start =
        |id, role, flight| rank.ask(Request::StartHandshake(id, rank.attempt(&rank, role), flight));
    let Response::Flight(hello) = start(1000, Caller, vec![]) else { panic!() };
    for id in 2000..2200 {
        assert!(matches!(start(id, Listener, hello.clone()), Response::Flight(_)));
    }
    rank.call(&rank).unwrap();

    // The member's handshake pushed out one more.
    let is_held = |id: &u64| rank.ask(Request::ContinueHandshake(*id, vec![0])) != NO_SESSION;
    assert!((2000..2200).filter(is_held).eq(2073..2200));
}

#[test]
fn stalled_peers_push_out_no_handshake_from_another_address() {
    let site = Site::new();
    let (agent, rank) = site.run("j");
    let start = Request::StartHandshake(0, rank.attempt(&rank, Caller), vec![]);
    let Response::Flight(hello) = rank.ask(start) else { panic!() };
    let stall = |listener: &Rank, id, from: [u8; 4]| {
        let attempt =
            Attempt { caller: (from, 1000).into(), ..listener.attempt(listener, Listener) };
        let answer = listener.ask(Request::StartHandshake(id, attempt, hello.clone()));
        assert!(matches!(answer, Response::Flight(_)));
    };
    let is_held =
        |listener: &Rank, id| listener.ask(Request::ContinueHandshake(id, vec![0])) != NO_SESSION;

    // Beyond one client's share, and then beyond the total.
    for (clients, each) in [(1, 200), (17, 127)] {
        let listeners: Vec<_> = (0..clients).map(|_| Rank::new(agent.socket(), rank.ip)).collect();
        stall(&listeners[0], 0, [192, 0, 2, 1]);
        for listener in &listeners {
            for id in 1..=each {
                stall(listener, id, [192, 0, 2, 77]);
            }
        }
        assert_eq!([0, 1, each].map(|id| is_held(&listeners[0], id)), [true, false, true]);
    }
}

#[test]
fn a_connection_must_open_with_our_version_and_stay_well_formed() {
    let site = Site::new();
    let (agent, rank) = site.run("j");
    let assert_closed = |mut stream: UnixStream| assert!(!matches!(stream.read(&mut [0]), Ok(1)));
    for (request, reason) in [
        (Request::Hello { version: rpc::VERSION + 1 }, Version),
        (Request::AbandonHandshake(0), Malformed),
    ] {
        let stream = UnixStream::connect(agent.socket()).unwrap();
        frame::send(&stream, &request).unwrap();
        assert_eq!(frame::receive::<Response>(&stream).unwrap(), reason.into());
        assert_closed(stream);
    }
    let mut stream = UnixStream::connect(agent.socket()).unwrap();
    stream.write_all(&[0xff; 4]).unwrap();
    assert_closed(stream);
    rank.call(&rank).unwrap();
}

#[test]
fn coalesced_denials_are_written_unprompted_and_at_stop() {
    let site = Site::new();
    let (agent, rank) = site.run("j");
    let flood = || {
        for _ in 0..100 {
            rank.ask(Request::Denied(rank.attempt(&rank, Listener), Denial::ours(NotAuthkey)));
        }
    };
    let written = || rank.records(Event::Deny).iter().map(|record| record.count).sum::<u64>();
    flood();
    let started = Instant::now();
    eventually(|| written() == 100);
    assert!(started.elapsed() < Duration::from_secs(5));
    flood();
    drop(agent);
    assert_eq!(written(), 200);
}

#[test]
fn a_slow_handshake_lapses() {
    let site = Site::new();
    let parts = site.parts("a", 1);
    let (_agent, rank) = site.start(&parts);
    for (delay, lapsed) in [(29, false), (30, true)] {
        let start = |id, role, flight| match rank.ask(Request::StartHandshake(
            id,
            rank.attempt(&rank, role),
            flight,
        )) {
            Response::Flight(flight) => flight,
            other => panic!("unexpected {other:?}"),
        };
        let second = start(1, Listener, start(0, Caller, vec![]));
        parts.clock.advance(Duration::from_secs(delay));
        assert_eq!(rank.ask(Request::ContinueHandshake(0, second)) == NO_SESSION, lapsed);
    }
}

#[test]
fn an_allow_that_cannot_be_written_is_a_denial() {
    let site = Site::new();
    let parts = site.parts("a", 1);
    let file = memfd_create("audit", MemfdFlags::ALLOW_SEALING | MemfdFlags::CLOEXEC).unwrap();
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    let audit = Arc::new(AuditFile::open(path.as_ref()).unwrap());
    let agent = Agent::start(Config { audit, ..site.config(&parts) }).unwrap();
    let rank = Rank::new(agent.socket(), parts.ip);
    let session = rank.call(&rank).unwrap();
    fcntl_add_seals(&file, SealFlags::GROW).unwrap();
    assert_eq!(rank.connect(&rank, session), denied(Listener, AuditFailed));
    assert_eq!(rank.call(&rank), denied(Listener, AuditFailed));
}
