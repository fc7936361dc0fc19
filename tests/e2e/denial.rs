//! How a denial shows, and what must not be taken for one.

use std::thread;
use std::time::{Duration, Instant};

use authkey_audit::Event;
use authkey_proto::DenyReason;
use authkey_proto::caller::ANSWER_LIFETIME;

use crate::support::*;

/// The manual promises a denial within this time.
const DENIAL_TIMEOUT: Duration = Duration::from_secs(5);
/// The manual says that an RDM endpoint tries a denied peer again after this time.
const REDIAL_INTERVAL: Duration = Duration::from_secs(3);

#[test]
fn a_denied_sender_is_told_soon_and_once_and_does_not_redial() {
    let site = Site::new();
    each_stack(|stack| {
        let victim = site.job("theirs");
        let (mut target, mut sender) = (victim.peer(stack), site.job("ours").peer(stack));
        let first = sender.send(target.address, "x").is("failed");
        assert_eq!(
            [&first["call"], &first["errno"]],
            [if stack.is_rdm() { "transmit" } else { "connect" }, EACCES]
        );
        assert!(first["ms"].parse::<u128>().unwrap() < DENIAL_TIMEOUT.as_millis(), "{first:?}");

        // Each MSG send here is a new `fi_connect`, which is the application's own choice.
        let retries = if stack.is_rdm() { 200 } else { 2 };
        let start = Instant::now();
        for _ in 0..retries {
            assert_eq!(&sender.send(target.address, "x").is("failed")["errno"], EACCES);
        }
        if stack.is_rdm() {
            let dials: u64 = victim.records(Event::Deny).iter().map(|record| record.count).sum();
            let redials = start.elapsed().as_secs() / REDIAL_INTERVAL.as_secs();
            assert!((1..=2 + redials).contains(&dials), "{dials} dials");
            assert_eq!(sender.ask("status")["cq_errors"], dials.to_string());
        }

        let stderr = sender.finish();
        assert_eq!(stderr.matches(DenyReason::OtherJob.cause()).count(), 1, "{stderr}");
        assert!(stderr.contains(DenyReason::OtherJob.remedy()), "{stderr}");
        assert!(stderr.contains(&target.address.to_string()), "{stderr}");
        // A stranger can't make the listener's own application fail, or write on its stderr.
        assert_eq!(&target.ask("status")["cq_errors"], "0");
        site.job("theirs").peer(stack).assert_reaches(&mut target);
        assert!(!target.finish().contains(DenyReason::OtherJob.cause()));
    });
}

#[test]
fn other_peers_carry_on_and_a_denial_lapses() {
    let site = Site::new();
    at_once(Stack::all_rdm(), |stack| {
        let (mut sender, stranger) = (site.key("a").peer(stack), site.key("b").peer(stack));
        let mut friend = site.key("a").peer(stack);
        let address = stranger.address;
        assert_eq!(&sender.send(address, "x").is("failed")["errno"], EACCES);
        sender.assert_reaches(&mut friend);

        stranger.finish();
        let mut restarted = site.key("a").option("--port", address.port()).peer(stack);
        eventually("the denial lapses", || sender.send(address, "again").word == "ok");
        assert_eq!(restarted.receive(), b"again");
    });
}

/// The sleep outlasts a handshake's time limit, which is on a clock that no test can shift.
#[test]
fn a_receiver_that_sleeps_for_30_s_gets_its_message() {
    let site = Site::new();
    at_once(Stack::all(), |stack| {
        let (member, sleeper) = (site.member("tpm"), site.member("tpm"));
        let (mut receiver, mut sender) = (sleeper.peer(stack), member.peer(stack));
        receiver.ask("sleep 30000").is("sleeping");
        sender.ask(&format!("send {} 120000 late", receiver.address)).is("ok");
        assert_eq!(receiver.receive(), b"late");
        assert_eq!([member.records(Event::Deny), sleeper.records(Event::Deny)], [[], []]);
    });
}

#[test]
fn a_sender_that_polls_less_often_than_an_answer_lasts_gets_through() {
    let site = Site::new();
    at_once(Stack::all(), |stack| {
        let (mut receiver, mut sender) =
            (site.member("key").peer(stack), site.member("key").peer(stack));
        let interval = ANSWER_LIFETIME + Duration::from_millis(300);
        sender.ask(&format!("pace {}", interval.as_millis())).is("ok");
        sender.send(receiver.address, "slow").is("ok");
        assert_eq!(receiver.receive(), b"slow");
    });
}

#[test]
fn a_silent_or_absent_listener_is_not_denied() {
    let site = Site::new();
    at_once(Stack::all(), |stack| {
        let member = site.member("key");
        let (mut sender, silent) = (member.peer(stack), Job::bare().manual_peer(stack));
        let address = silent.address;
        let limit = DENIAL_TIMEOUT + Duration::from_secs(1);
        sender.ask(&format!("send {address} {} x", limit.as_millis())).is("timeout");
        silent.finish();

        if stack.is_rdm() {
            sender.tell(&format!("send {address} 60000 early"));
            // The first attempts must find nobody on the port.
            thread::sleep(Duration::from_millis(300));
            let mut late = site.member("key").option("--port", address.port()).peer(stack);
            sender.read_answer().is("ok");
            assert_eq!(late.receive(), b"early");
        } else {
            assert_eq!(
                sender.connect(address, b"").is("refused")["errno"],
                libc::ECONNREFUSED.to_string()
            );
        }
        assert_eq!(member.records(Event::Deny), []);
        assert_eq!(sender.finish(), "");
    });
}

/// An `allow` that can't be recorded is a denial, which must reach the caller like any other.
#[test]
fn a_listener_whose_audit_file_is_full_denies() {
    let site = Site::new();
    each_stack(|stack| {
        let (mut sender, victim) = (site.key("k").peer(stack), site.key("k"));
        // Room for the `open` record alone. The ignored signal turns the limit into an error.
        let mut limited = victim.command("env");
        let peer = victim.test_program("peer", &[], stack);
        limited
            .args(["--ignore-signal=XFSZ", "prlimit", "--fsize=400"])
            .arg(peer.get_program())
            .args(peer.get_args());
        let mut target = Peer::try_start(stack.library.select(&mut limited)).unwrap();

        assert_eq!(&sender.send(target.address, "x").is("failed")["errno"], EACCES);
        target.assert_untouched();
        assert!(sender.stderr().contains(DenyReason::AuditFailed.cause()));
        sender.assert_reaches(&mut site.key("k").peer(stack));
    });
}

#[test]
fn without_its_agent_a_process_keeps_its_connections_but_makes_no_more() {
    let site = Site::new();
    let (agent, members) = Impostor::new(&site, "tpm");
    let [mut sender, mut known, mut unknown] = [(); 3].map(|()| members.peer(Stack::RDM));
    sender.assert_reaches(&mut known);
    drop(agent);

    assert_eq!(&sender.send(unknown.address, "x").is("failed")["errno"], EACCES);
    unknown.assert_untouched();
    assert!(sender.stderr().contains(DenyReason::NoAgent.remedy()));
    sender.send(known.address, "still").is("ok");
    assert_eq!(known.receive(), b"still");
}
