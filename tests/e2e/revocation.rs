//! Established connections last as long as their right to their key, and no longer.

use std::time::{Duration, Instant};
use std::{fmt, fs, thread};

use authkey_audit::Event;
use authkey_proto::{DenyReason, Method};

use crate::support::*;

/// The manual promises a cut within this time of the agent's learning of a revocation.
const CUT_TIMEOUT: Duration = Duration::from_secs(2);

/// Waits until the RDM endpoint of `peer` has connected to `restarted`, which has taken the address
/// of an earlier peer.
#[track_caller]
fn await_reconnection(peer: &mut Peer, restarted: &Peer) {
    // Unlike a send, a read can't complete on a dead connection.
    let read = format!("read {} {} 1 1000", restarted.address, restarted.region);
    eventually("the address is reached again", || peer.ask(&read).word == "ok");
}

/// One way to take the right to the key `KEY` from the job `writer`.
#[derive(Clone, Copy)]
struct Revocation {
    command: &'static str,
    reason: DenyReason,
    /// How long after the command the right ends.
    delay: Duration,
    stack: Stack,
}

impl fmt::Display for Revocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}`, {}", self.command, self.stack)
    }
}

/// The writer never learns of the revocation, and the target makes no libfabric call.
#[test]
fn a_sleeping_target_is_out_of_reach_within_2_s_of_any_revocation() {
    // Every command is tried, however few stacks were chosen.
    let mut stacks = Stack::all().cycle();
    let revocations = [
        ("key revoke KEY --job writer", DenyReason::KeyRevoked, 0),
        ("revoke --job writer", DenyReason::JobRevoked, 0),
        ("key allow KEY --job writer --expires 1s", DenyReason::KeyExpired, 1),
        ("key revoke KEY", DenyReason::KeyRevoked, 0),
    ]
    .map(|(command, reason, seconds)| Revocation {
        command,
        reason,
        delay: Duration::from_secs(seconds),
        stack: stacks.next().unwrap(),
    });
    if core() == "verbs" {
        // An emulated machine is too slow to keep four time limits at once.
        for revocation in revocations {
            at_once([revocation], sleeping_target_is_out_of_reach);
        }
    } else {
        at_once(revocations, sleeping_target_is_out_of_reach);
    }
}

fn sleeping_target_is_out_of_reach(Revocation { command, reason, delay, stack }: Revocation) {
    let site = Site::new();
    let key = site.shared_key(&["target", "writer"]);
    let job = site.sharing("target", &key);
    let mut target = job.peer(stack);
    let mut writer = site.sharing("writer", &key).peer(stack);
    writer.assert_reaches(&mut target);

    let _frozen = Frozen::agent_of(&writer);
    let asleep = delay + CUT_TIMEOUT + Duration::from_secs(1);
    target.ask(&format!("sleep {}", asleep.as_millis())).is("sleeping");
    let command = command.replace("KEY", &key);
    run(&mut site.authkey(&command.split(' ').collect::<Vec<_>>())).succeeded();
    thread::sleep(delay + CUT_TIMEOUT);
    let late = writer.ask(&format!("write {} {} 1500 too late", target.address, target.region));
    assert_ne!(late.word, "ok");

    assert_eq!(&target.await_cut(reason)["job"], "writer");
    assert_eq!(target.ask("status")["region"], hex::encode("written"));
    eventually("a record", || !job.records(Event::Cut).is_empty());
    let cut = &job.records(Event::Cut)[0];
    assert_eq!((cut.reason, &cut.peer_job), (Some(reason), &"writer".parse().ok()));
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

        viewer.await_cut(DenyReason::KeyRevoked);
        sim.await_cut(DenyReason::KeyRevoked);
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
        other.assert_uncut();
        for peer in [sim, viewer, other] {
            peer.finish();
        }
    });
}

/// rxm keeps an unclaimed large message with a pointer to its connection, and follows that later.
#[test]
fn a_cut_under_traffic_between_jobs_leaves_the_survivor_whole() {
    let site = Site::new();
    at_once(Stack::all_rdm(), |stack| {
        let key = site.shared_key(&["sim", "viewer", "other"]);
        let start = |job: Job| {
            Peer::try_start(&mut job.test_program("peer", &["--tagged"], stack)).unwrap()
        };
        let [mut sim, mut viewer, mut other] =
            ["sim", "viewer", "other"].map(|job| start(site.sharing(job, &key)));
        sim.ask(&format!("stream {} {}", viewer.address, viewer.region)).is("ok");
        viewer.ask(&format!("stream {} {}", sim.address, sim.region)).is("ok");
        for _ in 0..3 {
            sim.ask("claim 60000").is("ok");
            viewer.ask("claim 60000").is("ok");
        }

        // The viewer's end goes first, and the simulation learns why only afterwards.
        let frozen = Frozen::agent_of(&sim);
        run(&mut site.authkey(&["key", "revoke", &key, "--job", "viewer"])).succeeded();
        viewer.await_cut(DenyReason::KeyRevoked);
        thread::sleep(Duration::from_millis(200));
        drop(frozen);
        sim.await_cut(DenyReason::KeyRevoked);
        assert_eq!(&viewer.ask("claim 1000").is("failed")["errno"], EACCES);

        // If rxm had freed the viewer's connection, it would use that again for these.
        other.assert_reaches(&mut sim);
        let port = other.address.port();
        other.finish();
        let mut other = start(site.sharing("other", &key).option("--port", port));
        await_reconnection(&mut sim, &other);

        assert_ne!(sim.ask("claim 1000").word, "ok");
        other.assert_reaches(&mut sim);
        assert_eq!(&sim.send(viewer.address, "x").is("failed")["errno"], EACCES);
    });
}

#[test]
fn an_address_can_be_used_again_after_a_cut_or_a_departure() {
    let site = Site::new();
    at_once(Stack::all_rdm(), |stack| {
        let key = site.shared_key(&["sim", "viewer"]);
        let [mut sim, mut first] = ["sim", "viewer"].map(|job| site.sharing(job, &key).peer(stack));
        let address = first.address;
        let restart = || site.sharing("viewer", &key).option("--port", address.port()).peer(stack);
        sim.assert_reaches(&mut first);
        first.finish();
        let mut second = restart();
        await_reconnection(&mut sim, &second);
        sim.assert_reaches(&mut second);
        sim.assert_uncut();

        run(&mut site.authkey(&["key", "revoke", &key, "--job", "viewer"])).succeeded();
        sim.await_cut(DenyReason::KeyRevoked);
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
    // A grant must outlast a handshake, which takes up to 7 s in the emulated machines.
    let lifetime = Duration::from_secs(if core() == "verbs" { 16 } else { 4 });
    let stacks = [Stack::RDM, Stack { library: Library::V2_6, kind: "msg" }];
    at_once(stacks, |stack| {
        let site = Site::new();
        let key = site.shared_key(&["a", "b"]);
        let seconds = format!("{}s", lifetime.as_secs());
        let start = |job| site.run(&["--job", job, "--key", &key, "--grant-lifetime", &seconds]);
        let [mut first, mut same_job, mut other_job] =
            ["a", "a", "b"].map(|job| start(job).peer(stack));

        let began = Instant::now();
        while began.elapsed() < 2 * lifetime {
            same_job.assert_reaches(&mut first);
            other_job.assert_reaches(&mut first);
            thread::sleep(Duration::from_millis(200));
        }
        for peer in [&mut first, &mut same_job, &mut other_job] {
            peer.assert_uncut();
        }

        let _frozen = Frozen::agent_of(&other_job);
        // The two ends may know different grants, and one that is cut off well before its own lease
        // ends reports no cause. So this one is stopped until both leases are over.
        let stopped = Frozen::program_of(&other_job);
        let grants_end = Instant::now() + lifetime;
        assert_eq!(&first.await_cut(DenyReason::GrantExpired)["job"], "b");
        thread::sleep(grants_end.saturating_duration_since(Instant::now()));
        drop(stopped);
        other_job.await_cut(DenyReason::NoAgent);
        same_job.assert_reaches(&mut first);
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

    target.await_cut(DenyReason::JobRevoked);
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
    thread::sleep(CUT_TIMEOUT);

    sender.assert_reaches(&mut known);
    sender.assert_uncut();
    assert_eq!(&sender.send(unknown.address, "x").is("failed")["errno"], EACCES);
    unknown.assert_untouched();
}
