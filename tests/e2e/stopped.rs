//! The agent cuts for a process that is stopped.

use std::thread;
use std::time::Duration;

use authkey_audit::Event;
use authkey_proto::DenyReason::{KeyExpired, KeyRevoked};

use crate::support::*;

/// The manual promises a cut within this time of the agent's learning of a revocation.
const CUT_TIMEOUT: Duration = Duration::from_secs(2);

fn write(writer: &mut Peer, target: &Peer, limit_ms: u32, text: &str) -> Answer {
    writer.ask(&format!("write {} {} {limit_ms} {text}", target.address, target.region))
}

/// The writers never learn that their rights have ended. An adapter serves them while the target is
/// stopped, and tcp would serve what they have queued as soon as it is continued.
#[test]
fn a_stopped_target_is_out_of_reach_within_2_s_of_a_revocation_or_an_expiry() {
    if core() == "verbs" {
        // An emulated machine is too slow to keep four time limits at once.
        each_stack(stopped_target_is_out_of_reach);
    } else {
        at_once(Stack::all(), stopped_target_is_out_of_reach);
    }
}

fn stopped_target_is_out_of_reach(stack: Stack) {
    let site = Site::new();
    let key = site.shared_key(&["target", "revoked", "expired", "member"]);
    let change = |verb, job, options: &[&str]| {
        run(site.authkey(&["key", verb, &key, "--job", job]).args(options)).succeeded();
    };
    let job = site.sharing("target", &key);
    let mut target = job.peer(stack);
    let [mut revoked, mut expired, mut member] =
        ["revoked", "expired", "member"].map(|job| site.sharing(job, &key).peer(stack));
    for peer in [&mut revoked, &mut expired, &mut member] {
        peer.assert_reaches(&mut target);
    }

    let _frozen = [&revoked, &expired].map(Frozen::agent_of);
    let stopped = Frozen::program_of(&target);
    let is_served = core() == "verbs";
    if is_served {
        write(&mut revoked, &target, 60_000, "allowed").is("ok");
    }
    change("allow", "expired", &["--expires", "1s"]);
    thread::sleep(Duration::from_secs(1));
    change("revoke", "revoked", &[]);
    thread::sleep(CUT_TIMEOUT);
    for writer in [&mut revoked, &mut expired] {
        assert_ne!(write(writer, &target, 500, "too late").word, "ok");
    }
    if is_served {
        let read = format!("read {} {} 8 60000", target.address, target.region);
        assert_eq!(member.ask(&read).is("ok").data(), b"allowed\0");
    }
    let records_while_stopped = job.records(Event::Cut);

    // The target must learn of a cut even if its own renewal would now succeed.
    change("allow", "expired", &[]);
    drop(stopped);
    assert_ne!(target.ask("status")["region"], hex::encode("too late"));
    eventually("both cuts", || &target.ask("cuts")["count"] == "2");
    for reason in [KeyRevoked, KeyExpired] {
        assert!(target.stderr().contains(reason.remedy()), "{}", target.stderr());
    }
    member.assert_reaches(&mut target);
    member.assert_uncut();

    target.finish();
    let cuts = job.records(Event::Cut);
    assert_eq!(cuts, records_while_stopped);
    assert_eq!(cuts.len(), 2, "{cuts:?}");
    for (reason, peer) in [(KeyRevoked, "revoked"), (KeyExpired, "expired")] {
        let cut = cuts.iter().find(|cut| cut.reason == Some(reason)).unwrap();
        assert_eq!(cut.peer_job, peer.parse().ok());
    }
    assert_eq!(job.records(Event::Close).len(), 1);
    assert_eq!(job.records(Event::Unprotected), []);
}
