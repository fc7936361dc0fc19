//! Strangers with raw sockets, who speak the tcp core's own framing as badly as they like.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, thread};

use authkey_audit::Event;
use authkey_proto::DenyReason;
use authkey_proto::wire::Message;
use rustix::process::{Pid, Resource, Rlimit, prlimit};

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
fn with_no_descriptors_left_the_listener_rests_and_then_recovers() {
    let site = Site::new();
    each_stack(|stack| {
        let mut target = site.member("key").peer(stack);
        let limit = Rlimit { current: Some(100), maximum: Some(100) };
        prlimit(Pid::from_raw(target.pid() as i32), Resource::Nofile, limit).unwrap();
        let silent: Vec<_> = (0..120).map(|_| send(target.address, &[])).collect();
        eventually("no descriptor is left", || open_descriptors(&target) >= 100);
        eventually("the handshake thread rests", || {
            let [before, _] = handshake_thread_activity(&target);
            thread::sleep(Duration::from_millis(500));
            handshake_thread_activity(&target)[0] - before < 5
        });
        for socket in &silent {
            socket.shutdown(Shutdown::Both).unwrap();
        }
        await_sleep(&target);
        site.member("key").peer(stack).assert_reaches(&mut target);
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
