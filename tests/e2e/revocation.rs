//! Established connections last as long as their right to their key, and no longer.

use std::time::{Duration, Instant};
use std::{fs, thread};

use authkey_audit::Event;
use authkey_proto::{DenyReason, Method};

use crate::support::*;

/// From the agent's knowing to the cut.
const PROMISED: Duration = Duration::from_secs(2);

/// A little more than a connection is watched after it ends.
const LINGER: Duration = Duration::from_millis(5500);

/// Waits for the event, and checks that the completion queue has reported it too.
#[track_caller]
fn await_cut(peer: &mut Peer, reason: DenyReason) -> Answer {
    eventually("a cut", || &peer.ask("cuts")["count"] != "0");
    eventually("a failed read", || &peer.ask("status")["cq_errors"] != "0");
    let cuts = peer.ask("cuts");
    assert_eq!(cuts["reason"], reason.name());
    assert!(peer.stderr().contains(reason.remedy()), "{}", peer.stderr());
    cuts
}

#[track_caller]
fn assert_uncut(peer: &mut Peer) {
    assert_eq!([&peer.ask("cuts")["count"], &peer.ask("status")["cq_errors"]], ["0", "0"]);
}

/// The writer never learns of it, and the target makes no libfabric call.
#[test]
fn a_sleeping_target_is_out_of_reach_within_2_s_of_any_revocation() {
    let causes: [(&str, DenyReason, u64); 4] = [
        ("key revoke KEY --job writer", DenyReason::KeyRevoked, 0),
        ("revoke --job writer", DenyReason::JobRevoked, 0),
        ("key allow KEY --job writer --expires 1s", DenyReason::KeyExpired, 1),
        ("key revoke KEY", DenyReason::KeyRevoked, 0),
    ];
    for (stack, (command, reason, delay)) in Stack::all().zip(causes) {
        let site = Site::new();
        let key = site.shared_key(&["target", "writer"]);
        let job = site.sharing("target", &key);
        let (mut target, mut writer) = (job.peer(stack), site.sharing("writer", &key).peer(stack));
        writer.assert_reaches(&mut target);

        let _frozen = Frozen::agent_of(&writer);
        target.ask(&format!("sleep {}", 3000 + 1000 * delay)).is("sleeping");
        let command = command.replace("KEY", &key);
        run(&mut site.authkey(&command.split(' ').collect::<Vec<_>>())).succeeded();
        thread::sleep(PROMISED + Duration::from_secs(delay));
        let late = writer.ask(&format!("write {} {} 1500 too late", target.address, target.region));
        assert_ne!(late.word, "ok", "{stack}");

        assert_eq!(&await_cut(&mut target, reason)["job"], "writer", "{stack}");
        assert_eq!(target.ask("status")["region"], hex::encode("written"), "{stack}");
        eventually("a record", || !job.records(Event::Cut).is_empty());
        let cut = &job.records(Event::Cut)[0];
        assert_eq!((cut.reason, &cut.peer_job), (Some(reason), &"writer".parse().ok()));
    }
}

#[test]
fn a_member_that_is_shut_out_loses_everything_and_the_others_nothing() {
    let site = Site::new();
    each_stack(|stack| {
        let key = site.shared_key(&["sim", "viewer", "other"]);
        let [mut sim, mut viewer, mut other] =
            ["sim", "viewer", "other"].map(|job| site.sharing(job, &key).peer(stack));
        viewer.assert_reaches(&mut sim);
        other.assert_reaches(&mut sim);
        run(&mut site.authkey(&["key", "revoke", &key, "--job", "viewer"])).succeeded();

        await_cut(&mut viewer, DenyReason::KeyRevoked);
        await_cut(&mut sim, DenyReason::KeyRevoked);
        if stack.is_rdm() {
            for answer in viewer.try_everything(&other, 60_000) {
                assert_eq!(&answer.is("failed")["errno"], EACCES);
            }
            assert_eq!(&sim.send(viewer.address, "x").is("failed")["errno"], EACCES);
        } else {
            eventually("a shutdown", || &viewer.ask("cuts")["shutdowns"] != "0");
            assert_eq!(&sim.connect(viewer.address, &[]).is("refused")["errno"], EACCES);
            assert_eq!([&sim.ask("cuts")["shutdowns"], &viewer.ask("cuts")["shutdowns"]], ["1"; 2]);
        }
        viewer.assert_no_data();

        other.assert_reaches(&mut sim);
        assert_uncut(&mut other);
        drop([sim, viewer, other].map(Peer::finish));
    });
}

/// rxm keeps an unclaimed large message with a pointer to its connection, and follows that later.
#[test]
fn a_cut_under_traffic_between_jobs_leaves_the_survivor_whole() {
    let site = Site::new();
    at_once(Stack::all().filter(|stack| stack.is_rdm()), |stack| {
        let key = site.shared_key(&["sim", "viewer", "other"]);
        let start = |job| {
            let mut command = site.sharing(job, &key).test_program("peer", &["--tagged"], stack);
            Peer::try_start(&mut command).unwrap()
        };
        let [mut sim, mut viewer, mut other] = ["sim", "viewer", "other"].map(start);
        sim.ask(&format!("stream {} {}", viewer.address, viewer.region)).is("ok");
        viewer.ask(&format!("stream {} {}", sim.address, sim.region)).is("ok");
        for _ in 0..3 {
            sim.ask("claim 60000").is("ok");
            viewer.ask("claim 60000").is("ok");
        }

        // The viewer's end goes first, and the other learns why only afterwards.
        let frozen = Frozen::agent_of(&sim);
        run(&mut site.authkey(&["key", "revoke", &key, "--job", "viewer"])).succeeded();
        await_cut(&mut viewer, DenyReason::KeyRevoked);
        thread::sleep(Duration::from_millis(200));
        drop(frozen);
        await_cut(&mut sim, DenyReason::KeyRevoked);
        assert_eq!(&viewer.ask("claim 1000").is("failed")["errno"], EACCES);

        thread::sleep(LINGER);
        assert_ne!(sim.ask("claim 1000").word, "ok");
        other.assert_reaches(&mut sim);
        assert_eq!(&sim.send(viewer.address, "x").is("failed")["errno"], EACCES);
    });
}

#[test]
fn an_address_can_be_used_again_after_a_cut_or_a_departure() {
    let site = Site::new();
    at_once(Stack::all().filter(|stack| stack.is_rdm()), |stack| {
        let key = site.shared_key(&["sim", "viewer"]);
        let [mut sim, mut first] = ["sim", "viewer"].map(|job| site.sharing(job, &key).peer(stack));
        let address = first.address;
        let restart = || site.sharing("viewer", &key).option("--port", address.port()).peer(stack);
        sim.assert_reaches(&mut first);
        first.finish();
        let mut second = restart();
        thread::sleep(LINGER);
        sim.assert_reaches(&mut second);
        assert_uncut(&mut sim);

        run(&mut site.authkey(&["key", "revoke", &key, "--job", "viewer"])).succeeded();
        await_cut(&mut sim, DenyReason::KeyRevoked);
        second.finish();
        run(&mut site.authkey(&["key", "allow", &key, "--job", "viewer"])).succeeded();
        let mut third = restart();
        assert_eq!(&sim.send(address, "x").is("failed")["errno"], EACCES);
        third.assert_reaches(&mut sim);
        sim.assert_reaches(&mut third);
    });
}

#[test]
fn grants_renew_without_a_break_until_an_agent_stops() {
    // A grant must outlast a handshake, which takes up to 7 s in the emulated guests.
    let lifetime = Duration::from_secs(if core() == "verbs" { 16 } else { 4 });
    let stacks = [Stack::RDM, Stack { library: Library::V2_6, kind: "msg" }];
    at_once(stacks, |stack| {
        let site = Site::new();
        let key = site.shared_key(&["a", "b"]);
        let seconds = format!("{}s", lifetime.as_secs());
        let start = |job| site.run(&["--job", job, "--key", &key, "--grant-lifetime", &seconds]);
        let [mut first, mut colleague, mut guest] =
            ["a", "a", "b"].map(|job| start(job).peer(stack));

        let began = Instant::now();
        while began.elapsed() < 2 * lifetime {
            colleague.assert_reaches(&mut first);
            guest.assert_reaches(&mut first);
            thread::sleep(Duration::from_millis(200));
        }
        [&mut first, &mut colleague, &mut guest].into_iter().for_each(assert_uncut);

        let _frozen = Frozen::agent_of(&guest);
        assert_eq!(&await_cut(&mut first, DenyReason::GrantExpired)["job"], "b");
        await_cut(&mut guest, DenyReason::NoAgent);
        colleague.assert_reaches(&mut first);
    });
}

#[test]
fn a_revoked_job_loses_the_connections_that_a_weaker_method_proved() {
    let site = Site::new();
    let key_file = format!("FI_AUTHKEY_KEY_FILE={}", site.key_file("k").display());
    let job = site.job("job").through(["env", "FI_AUTHKEY_METHODS=tpm,key", &key_file]);
    let (mut target, mut writer) = (job.peer(Stack::MSG), site.key("k").peer(Stack::MSG));
    writer.assert_reaches(&mut target);
    run(&mut site.authkey(&["revoke", "--job", "job"])).succeeded();

    await_cut(&mut target, DenyReason::JobRevoked);
    eventually("a shutdown", || &writer.ask("cuts")["shutdowns"] != "0");
    eventually("a record", || !job.records(Event::Cut).is_empty());
    assert_eq!(job.records(Event::Cut)[0].method, Some(Method::Key));
}

#[test]
fn a_damaged_ledger_denies_new_connections_and_cuts_none() {
    let site = Site::new();
    let [mut sender, mut known, mut unknown] = [(); 3].map(|()| site.job("job").peer(Stack::RDM));
    sender.assert_reaches(&mut known);
    fs::write(site.home().join("ledger"), "damaged").unwrap();
    thread::sleep(PROMISED);

    sender.assert_reaches(&mut known);
    assert_uncut(&mut sender);
    assert_eq!(&sender.send(unknown.address, "x").is("failed")["errno"], EACCES);
    unknown.assert_untouched();
}
