//! Strangers with raw sockets, who speak the tcp core's own framing as badly as they like.

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, thread};

use authkey_audit::Event;
use authkey_proto::DenyReason;
use authkey_proto::wire::Message;

use crate::support::raw::{HEADER_LEN, header, knock, reply, send};
use crate::support::*;

/// The CPU ticks and the context switches of the handshake thread.
fn handshake_thread_activity(peer: &Peer) -> [u64; 2] {
    let find = || {
        let tasks = fs::read_dir(format!("/proc/{}/task", peer.pid())).unwrap();
        let is_handshake_thread =
            |task: &PathBuf| fs::read_to_string(task.join("comm")).unwrap() == "authkey\n";
        tasks.map(|task| task.unwrap().path()).find(is_handshake_thread)
    };
    // A thread takes its name when it first runs, which may be after the peer is ready.
    eventually("the handshake thread has its name", || find().is_some());
    let task = find().unwrap();
    let (stat, status) = (
        fs::read_to_string(task.join("stat")).unwrap(),
        fs::read_to_string(task.join("status")).unwrap(),
    );
    let number = |word: &str| word.trim().parse::<u64>().unwrap();
    let switches = status
        .lines()
        .filter_map(|line| line.split_once("ctxt_switches:"))
        .map(|(_, count)| number(count));
    [stat.split(' ').skip(13).take(2).map(number).sum(), switches.sum()]
}

fn open_descriptors(peer: &Peer) -> usize {
    fs::read_dir(format!("/proc/{}/fd", peer.pid())).unwrap().count()
}

fn await_sleep(peer: &Peer) {
    eventually("the handshake thread sleeps", || {
        let before = handshake_thread_activity(peer);
        thread::sleep(Duration::from_millis(200));
        handshake_thread_activity(peer) == before
    });
}

#[test]
fn garbage_leaves_the_listener_idle_and_working() {
    let site = Site::new();
    each_stack(|stack| {
        let member = site.member("key");
        let mut target = member.peer(stack);
        let before = open_descriptors(&target);
        for len in [0, 1, 32, 200] {
            send(target.address, &vec![0xa1; len]);
        }
        for _ in 0..300 {
            assert_eq!(reply(send(target.address, &knock(2)))[HEADER_LEN..], [0xa5, 5]);
        }
        let denied = || member.records(Event::Deny).iter().map(|record| record.count).sum::<u64>();
        eventually("every bad knock is counted", || denied() == 300);
        assert!(member.records(Event::Deny).len() < 150);
        eventually("the sockets are closed", || open_descriptors(&target) <= before);
        await_sleep(&target);
        target.assert_untouched();
        site.member("key").peer(stack).assert_reaches(&mut target);
    });
}

/// On an accepted connection this frame, an acknowledgement of nothing, crashes the core.
#[test]
fn a_stranger_never_reaches_the_cores_data_path() {
    let stray_ack = [&[3, 0, 0, 0, 2, 0, 16, 0][..], &16u64.to_ne_bytes()].concat();
    let site = Site::new();
    each_stack(|stack| {
        let mut target = site.member("tpm").peer(stack);
        for _ in 0..20 {
            let (mut socket, mut answer) = (send(target.address, &knock(4)), [0; HEADER_LEN + 1]);
            socket.read_exact(&mut answer).unwrap();
            assert_eq!(Message::decode(&answer[HEADER_LEN..]), Ok(Message::NoSession));
            let _ = socket.write_all(&stray_ack);
            send(target.address, &[knock(4), stray_ack.clone()].concat());
        }
        target.assert_untouched();
        site.member("tpm").peer(stack).assert_reaches(&mut target);
        target.finish();
    });
}

#[test]
fn half_a_request_does_not_stop_the_listener() {
    let site = Site::new();
    each_stack(|stack| {
        let mut target = site.member("key").peer(stack);
        let stalled: Vec<_> = (0..5).map(|_| send(target.address, &header(52))).collect();
        site.member("key").peer(stack).assert_reaches(&mut target);
        for socket in stalled {
            assert_eq!(reply(socket), b"");
        }
        let _at_close = send(target.address, &header(52));
        target.finish();
    });
}

#[test]
fn with_no_descriptors_left_the_listener_says_so_rests_denies_and_recovers() {
    let site = Site::new();
    at_once(Stack::all(), |stack| {
        let member = site.member("key");
        let (mut target, mut caller) = (member.peer(stack), site.member("key").peer(Stack::MSG));
        let complaints = |peer: &Peer| peer.stderr().matches("Too many open files").count();

        // A caller waits out a short shortage.
        let exhausted = target.leave_descriptors(0);
        let waiting = send(target.address, &knock(2));
        eventually("the listener says why", || complaints(&target) > 0);
        target.limit_descriptors(1024);
        let answer = reply(waiting);
        assert_eq!(
            Message::decode(&answer[HEADER_LEN..]),
            Ok(Message::Denied(DenyReason::BadProof))
        );

        // Strangers that get the reserved descriptor don't keep it.
        target.limit_descriptors(exhausted);
        let _silent = send(target.address, &[]);
        let [before, _] = handshake_thread_activity(&target);
        assert_eq!(&caller.connect(target.address, b"").is("refused")["errno"], EACCES);
        assert!(handshake_thread_activity(&target)[0] - before < 30);
        assert!(caller.stderr().contains(DenyReason::NoDescriptors.cause()));
        member.await_denial(DenyReason::NoDescriptors);
        assert_eq!(reply(send(target.address, &header(52))), b"");
        await_sleep(&target);

        target.limit_descriptors(1024);
        site.member("key").peer(stack).assert_reaches(&mut target);
        assert!(complaints(&target) == 1 && target.stderr().contains("ulimit -n"));
    });
}

#[test]
fn silent_strangers_are_bounded_in_number_and_age_but_slow_members_are_spared() {
    const LIMIT: u64 = 256;
    const MAX_SILENT: usize = LIMIT as usize / 8;
    let site = Site::new();
    at_once(Library::ALL.map(|library| Stack { library, kind: "msg" }), |stack| {
        let (impostor, member) = Impostor::new(&site, "key");
        let (mut target, mut wire) = (member.manual_peer(stack), Job::bare().peer(Stack::MSG));
        let (to, before) = (target.address, open_descriptors(&target));
        target.limit_descriptors(LIMIT);
        let slow: Vec<_> = (0..2 * MAX_SILENT)
            .map(|_| (impostor.knock(&mut wire, to, b"").connect, send(to, &[])))
            .collect();
        // The kernel tells a socket's age only to within a tick.
        thread::sleep(Duration::from_millis(50));

        let strangers: Vec<_> = (0..LIMIT).map(|_| send(to, &[])).collect();
        assert!(!reply(send(to, &knock(2))).is_empty());
        let held = || open_descriptors(&target) - before - slow.len();
        eventually("few strangers are left", || held() <= MAX_SILENT);
        assert!(held() > 0);
        for socket in strangers {
            assert_eq!(reply(socket), b"");
        }

        for (connect, mut socket) in slow {
            socket.write_all(&[header(connect.len() as u16), connect].concat()).unwrap();
            target.next_request();
        }
        await_sleep(&target);
        assert_eq!(target.finish(), "");
    });
}

#[test]
fn a_wildcard_listener_answers_for_the_address_that_was_dialled() {
    let site = Site::new();
    let member = site.member("key").option("--addr", "0.0.0.0");
    let mut target = member.peer(Stack::MSG);
    assert!(target.address.ip().is_unspecified());
    let port = target.address.port();
    for ip in ["127.0.0.1", "127.0.0.2", "0.0.0.0"] {
        member.peer(Stack::MSG).send(format!("{ip}:{port}").parse().unwrap(), ip).is("ok");
        assert_eq!(target.receive(), ip.as_bytes());
    }

    // A genuine knock for one of its addresses, played again there and at another.
    let (impostor, _) = Impostor::new(&site, "key");
    let (mut wire, at) =
        (Job::bare().manual_peer(Stack::MSG), |last| SocketAddr::from(([127, 0, 0, last], port)));
    let knock = impostor.knock(&mut wire, at(2), b"").knock;
    assert!(matches!(Message::decode(&wire.knock(at(2), &knock)), Ok(Message::Answer(..))));
    assert_eq!(
        Message::decode(&wire.knock(at(1), &knock)),
        Ok(Message::Denied(DenyReason::BadProof))
    );
}
