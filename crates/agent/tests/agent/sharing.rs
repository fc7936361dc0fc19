//! Connections under shared keys, and what ends them.

use std::fs;
use std::time::{Duration, SystemTime};

use authkey_agent::embedded::KeyManager;
use authkey_audit::{Event, Origin};
use authkey_io::host;
use authkey_proto::DenyReason::*;
use authkey_proto::Role::{Caller, Listener};
use authkey_proto::rpc::{Request, Response};
use authkey_proto::shared::{KeyError, KeyRequest, KeyResponse, Member};
use authkey_proto::{Key, Method, ProverError, Step};

use crate::common::*;

#[test]
fn a_shared_key_joins_the_jobs_on_its_list_and_no_other() {
    let site = Site::new();
    let [(agent, a), (_b, b), (_c, c)] = ["a", "b", "c"].map(|job| site.run(job));
    let key = site.share(&["a", "b"]);
    let [a, b, c] = [a, b, c].map(|rank| rank.using(key));
    let session = a.call(&b).unwrap();
    b.connect(&a, session).unwrap();
    let allow = &a.records(Event::Allow)[0];
    assert_eq!(allow.peer_job, Some(identity("b").job));
    assert_eq!((allow.peer_uid, &allow.key_id), (Some(host::uid()), &Some(key.id())));

    assert_eq!(c.ask(Request::Use(c.key)), NotListed.into());
    assert_eq!(c.records(Event::Deny)[0].key_id, Some(key.id()));
    assert_eq!(c.call(&a), denied(Caller, NotListed));
    assert_eq!(a.call(&c), denied(Listener, NotListed));
    // Nor does it help to call under a key that c's own agent has no objection to.
    let own = c.using(site.share(&["c"]));
    assert_eq!(own.call(&a), denied(Listener, NotListed));
    assert_eq!(a.records(Event::Deny)[0].peer_job, Some(identity("c").job));

    site.change(KeyRequest::Allow(key, Member::Uid(host::uid()), None));
    c.call(&a).unwrap();
    let trail = fs::read_to_string(agent.socket().with_file_name("audit")).unwrap();
    assert!(trail.contains(&key.id()) && !trail.contains(&key.to_string()[29..]));
}

#[test]
fn a_session_between_jobs_proves_only_keys_that_they_share() {
    let site = Site::new();
    let [(_a, mut a), (_b, mut b)] = ["a", "b"].map(|job| site.run(job));
    let key = site.share(&["a", "b"]);
    let session = a.using(key).call(&b.using(key)).unwrap();
    let ours_alone = Key::Shared(site.share(&["a"]));
    for (key, reason) in [
        (Key::Default, OtherJob),
        (Key::new(b"chosen").unwrap(), OtherJob),
        (ours_alone, NotListed),
    ] {
        (a.key, b.key) = (key, key);
        assert_eq!(a.find(&b), NO_SESSION);
        assert_eq!(a.connect(&b, session), Err((Caller, ProverError::NoSession)));
        let connect = a.statement(&b, session, Step::Connect, Caller);
        assert_eq!(a.ask(Request::Prove(connect)), reason.into());
        assert_eq!(a.call(&b), denied(Listener, reason));
    }
    let second = site.share(&["a", "b"]);
    a.using(second).connect(&b.using(second), session).unwrap();
    assert_eq!(a.using(key).connect(&b.using(second), session), denied(Listener, BadProof));
}

#[test]
fn revoking_a_member_or_a_key_leaves_the_rest_alone() {
    let site = Site::new();
    let [(_a, own), (_b, b), (_c, c)] = ["a", "b", "c"].map(|job| site.run(job));
    let (key, spare) = (own.share(&["b", "c"]), site.share(&["a", "b"]));
    let [a, b, c] = [&own, &b, &c].map(|rank| rank.using(key));
    let session = b.call(&a).unwrap();
    let connect = |role| b.statement(&a, session, Step::Connect, role);
    let Response::Proof(early) = b.ask(Request::Prove(connect(Caller))) else { panic!() };
    let revoke = |member| a.ask(Request::Keys(KeyRequest::Revoke(key, member)));

    assert_eq!(revoke(Some(job("b"))), Response::Keys(Ok(KeyResponse::Done)));
    assert_eq!(a.renew(Some("b")), Err(KeyRevoked));
    assert_eq!(a.records(Event::Deny), []);
    assert_eq!(a.ask(Request::Verify(connect(Listener), early)), KeyRevoked.into());
    c.call(&a).unwrap();

    revoke(None);
    assert_eq!(a.renew(None), Err(KeyRevoked));
    assert_eq!(a.call(&a), denied(Caller, KeyRevoked));
    own.call(&own).unwrap();
    b.using(spare).connect(&a.using(spare), session).unwrap();
    let whom: Vec<_> =
        a.records(Event::KeyRevoke).into_iter().map(|record| record.peer_job).collect();
    assert_eq!(whom, [Some(identity("b").job), None]);
}

#[test]
fn a_revoked_job_can_do_nothing_but_report_its_cuts() {
    let site = Site::new();
    let [(_a, a), (_b, own)] = ["a", "b"].map(|job| site.run(job));
    let key = site.share(&["a", "b"]);
    let (a, b) = (a.using(key), own.using(key));
    let (across, within) = (a.call(&b).unwrap(), own.call(&own).unwrap());
    let revoke = |lifetime| Request::Keys(KeyRequest::RevokeJob(identity("b").job, lifetime));
    assert_eq!(b.ask(revoke(HOUR)), Response::Keys(Ok(KeyResponse::Done)));

    assert_eq!(b.ask(revoke(Duration::from_secs(1))), JobRevoked.into());
    assert_eq!(own.ask(Request::Use(Key::Default)), JobRevoked.into());
    assert_eq!(own.connect(&own, within), denied(Caller, JobRevoked));
    assert_eq!(b.connect(&a, across), denied(Caller, JobRevoked));
    assert_eq!(a.call(&b), denied(Listener, JobRevoked));
    eventually(|| a.renew(Some("b")) == Err(JobRevoked));
    let mut weaker = own.attempt(&own, Caller);
    weaker.method = Some(Method::Key);
    assert_eq!(own.ask(Request::Allowed(weaker)), JobRevoked.into());
    assert_eq!(a.ask(Request::Allowed(weaker)), Response::Done);
    a.call(&a).unwrap();

    let cut = Request::Cut(a.attempt(&b, Listener), Some(identity("a")), JobRevoked);
    assert_eq!(own.using(key).ask(cut), Response::Done);
    let [cut] = &b.records(Event::Cut)[..] else { panic!() };
    assert_eq!((cut.reason, &cut.peer_job), (Some(JobRevoked), &Some(identity("a").job)));
    assert_eq!(cut.key_id, Some(key.id()));
}

#[test]
fn a_key_made_in_a_job_lists_that_job_until_it_expires() {
    let site = Site::new();
    let parts = site.parts("a", 1);
    let (_agent, own) = site.start(&parts);
    let lifetime = Duration::from_secs(30);
    let Response::Keys(Ok(KeyResponse::Created(key))) =
        own.ask(Request::Keys(KeyRequest::Create(lifetime)))
    else {
        panic!()
    };
    assert_eq!(own.records(Event::KeyCreate)[0].key_id, Some(key.id()));
    assert_eq!(own.records(Event::KeyAllow)[0].peer_job, Some(identity("j").job));
    let rank = own.using(key);
    let session = rank.call(&rank).unwrap();
    assert!(rank.renew(None).unwrap().until <= SystemTime::now() + lifetime);

    parts.clock.advance(lifetime);
    assert_eq!(rank.renew(None), Err(KeyExpired));
    assert_eq!(rank.connect(&rank, session), denied(Caller, KeyExpired));
    own.connect(&own, session).unwrap();
}

#[test]
fn a_job_cannot_let_itself_in_or_put_others_out() {
    let site = Site::new();
    let [(_a, a), (_b, b)] = ["a", "b"].map(|job| site.run(job));
    let key = a.share(&["b"]);
    a.manage(KeyRequest::Revoke(key, Some(job("b")))).unwrap();
    for key in [key, site.share(&["a"])] {
        for request in [
            KeyRequest::Allow(key, job("b"), None),
            KeyRequest::Revoke(key, Some(job("a"))),
            KeyRequest::Revoke(key, None),
        ] {
            assert_eq!(b.manage(request), Err(KeyError::NoSuchKey));
        }
        assert!(matches!(b.ask(Request::Use(Key::Shared(key))), Response::Refused(_)));
    }
    let said = b.manage(KeyRequest::RevokeJob(identity("a").job, HOUR)).unwrap_err().to_string();
    assert!(said.contains("outside any job"), "{said}");
    site.change(KeyRequest::Allow(key, job("b"), None));
    b.using(key).call(&a.using(key)).unwrap();
}

#[test]
fn a_job_cannot_shorten_its_revocation_before_its_agent_learns_of_it() {
    let site = Site::new();
    let origin = Origin { job: Some(identity("a").job), ..site.key_manager().origin };
    let key_manager = KeyManager { origin, ..site.key_manager() };
    let revoke = || KeyRequest::RevokeJob(identity("a").job, HOUR);
    key_manager.ask(revoke(), SystemTime::now()).unwrap();
    assert!(
        key_manager.ask(revoke(), SystemTime::now()).unwrap_err().to_string().contains("only once")
    );
    site.change(revoke());
}

#[test]
fn a_peer_that_keeps_making_sessions_evicts_only_its_own_oldest_session() {
    let site = Site::new();
    let [(_a, own), (_b, b)] = ["a", "b"].map(|job| site.run(job));
    let key = site.share(&["a", "b"]);
    let (a, b) = (own.using(key), b.using(key));
    let within = own.call(&own).unwrap();
    let across: Vec<_> = (0..1024).map(|_| b.handshake(&a).unwrap()).collect();
    a.connect(&b, across[0]).unwrap();
    b.handshake(&a).unwrap();
    assert_eq!(a.connect(&b, across[0]), Err((Caller, ProverError::NoSession)));
    a.connect(&b, across[1]).unwrap();
    own.connect(&own, within).unwrap();
}
