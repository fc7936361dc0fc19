//! Renewal, the end of a peer's job, and the epochs that announce a change.

use std::io::Read;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use authkey_agent::embedded::{EmbeddedAgent, HomePolicySource, Options};
use authkey_audit::Event;
use authkey_io::frame;
use authkey_proto::DenyReason::*;
use authkey_proto::rpc::{self, Request, Response};
use authkey_proto::shared::KeyRequest;
use authkey_proto::{Key, ProverError};

use crate::common::*;

const WATCH: Request = Request::Watch { version: rpc::VERSION };

fn open(socket: &Path, request: &Request) -> (UnixStream, Response) {
    let stream = UnixStream::connect(socket).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    frame::send(&stream, request).unwrap();
    let response = frame::receive(&stream).unwrap();
    (stream, response)
}

#[test]
fn a_running_peer_is_renewed_without_a_break_and_an_ended_one_runs_out() {
    let site = Site::new();
    let (_a, a) = site.run("a");
    let a = a.using(site.share(&["a", "b"]));
    eventually(|| a.renew(Some("b")) == Err(GrantExpired));
    let options = Options { grant_lifetime: Duration::from_secs(3), ..site.options("b") };
    let b = EmbeddedAgent::start(&site.home, options).unwrap();
    eventually(|| a.renew(Some("b")).is_ok());
    let first = a.renew(Some("b")).unwrap();
    eventually(|| a.renew(Some("b")).map(|_| SystemTime::now() > first.until).unwrap());

    drop(b);
    let last = a.renew(Some("b")).unwrap();
    assert!(last.until > first.until && last.epoch == first.epoch);
    eventually(|| a.renew(Some("b")).is_err());
    assert_eq!(a.renew(Some("b")), Err(JobEnded));
    a.renew(Some("a")).unwrap();
}

#[test]
fn a_peer_that_stops_renewing_runs_out_with_its_grant() {
    let site = Site::new();
    let parts = site.parts("a", 1);
    let (_agent, rank) = site.start(&parts);
    let key = Key::Shared(site.share(&["j", "k"]));
    let (job, uid) = (identity("k").job, identity("k").uid);
    let lifetime = GRANT_LIFETIME / 2;
    let grant =
        site.authority.sign_grant(&parts.enrolment, job, uid, SystemTime::now(), lifetime).unwrap();
    let (clock, audit) = (parts.clock.clone(), site.key_manager().audit.unwrap());
    let _stuck =
        HomePolicySource::start(&site.home, Arc::new(grant.clone()), clock, audit).unwrap();
    let renew = || rank.ask(Request::Renew(key, Some(grant.identity().clone())));
    eventually(|| matches!(renew(), Response::Lease(lease) if lease.until == grant.expires()));
    // To the agent this is a suspend, after which the peer has a few seconds to renew.
    parts.clock.advance(GRANT_LIFETIME * 3 / 4);
    assert!(matches!(renew(), Response::Lease(_)));
    parts.clock.advance(GRANT_LIFETIME / 8);
    assert_eq!(renew(), GrantExpired.into());
    assert!(matches!(rank.ask(Request::Use(key)), Response::Lease(_)));
}

#[test]
fn a_watcher_is_told_of_each_loss_and_of_nothing_else() {
    let site = Site::new();
    let (agent, rank) = site.run("a");
    let (watcher, first_response) = open(agent.socket(), &WATCH);
    let first = rank.renew(None).unwrap().epoch;
    assert_eq!(first_response, Response::Epoch(first));
    assert_eq!(rank.records(Event::Open).len(), 1);

    site.change(KeyRequest::Revoke(site.share(&["b"]), None));
    let (_other, other) = site.run("b");
    assert_ne!(other.renew(None).unwrap().epoch, first);
    let key = site.share(&["a"]);
    let used = rank.ask(Request::Use(Key::Shared(key)));
    assert!(matches!(used, Response::Lease(lease) if lease.epoch == first));

    // Nothing asks the agent meanwhile: it notices by itself.
    site.change(KeyRequest::Revoke(key, None));
    let Response::Epoch(second) = frame::receive(&watcher).unwrap() else { panic!() };
    assert!(second != first && rank.renew(None).unwrap().epoch == second);
    site.change(KeyRequest::RevokeJob(identity("a").job, HOUR));
    let third: Response = frame::receive(&watcher).unwrap();
    assert_ne!(third, Response::Epoch(second));
    assert_eq!((rank.renew(None), open(agent.socket(), &WATCH).1), (Err(JobRevoked), third));

    drop(agent);
    assert_eq!((&watcher).read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_watcher_that_does_not_read_holds_up_nobody_and_gets_the_newest_epoch() {
    let site = Site::new();
    let config = site.config(&site.parts("a", 1));
    let source = config.policy.clone();
    let agent = authkey_agent::Agent::start(config).unwrap();
    let [(stalled, _), (reading, _)] = [(); 2].map(|()| open(agent.socket(), &WATCH));
    let (policy_cache, policy) = (source.policy_cache(), source.policy_cache().read().1.unwrap());
    // Far more than a socket holds.
    for _ in 0..2000 {
        policy_cache.invalidate();
        policy_cache.update(policy.clone(), HOUR, SystemTime::now());
        frame::receive::<Response>(&reading).unwrap();
    }
    let newest = Rank::new(agent.socket(), [127, 0, 0, 1].into()).renew(None).unwrap().epoch;
    while frame::receive::<Response>(&stalled).unwrap() != Response::Epoch(newest) {}
}

#[test]
fn a_ledger_that_is_not_confirmed_in_time_is_not_relied_on() {
    let policy_cache = authkey_agent::PolicyCache::new(identity("a")).unwrap();
    for (lifetime, usable) in [(HOUR, true), (Duration::ZERO, false)] {
        policy_cache.update(Arc::default(), lifetime, SystemTime::now());
        assert_eq!(policy_cache.read().1.is_some(), usable);
    }
}

#[test]
fn watching_and_managing_are_for_the_jobs_user_and_our_version() {
    let site = Site::new();
    let mut parts = site.parts("a", 1);
    let (ours, rank) = site.start(&parts);
    parts.grant = site.grant(&parts.enrolment, identity("j").uid + 1, SystemTime::now());
    let theirs = authkey_agent::Agent::start(site.config(&parts)).unwrap();
    for opening in [|version| Request::Watch { version }, |version| Request::Manage { version }] {
        for version in [1, rpc::VERSION] {
            assert!(!matches!(open(ours.socket(), &opening(version)).1, Response::Refused(_)));
        }
        assert_eq!(open(ours.socket(), &opening(rpc::VERSION + 1)).1, Version.into());
        assert_eq!(open(theirs.socket(), &opening(rpc::VERSION)).1, WrongUser.into());
    }

    // A process that left no `open` record can't use a key.
    let (manager, _) = open(ours.socket(), &Request::Manage { version: rpc::VERSION });
    for (request, refused) in
        [(Request::Keys(KeyRequest::Next(None)), false), (Request::Use(Key::Default), true)]
    {
        frame::send(&manager, &request).unwrap();
        let response: Response = frame::receive(&manager).unwrap();
        assert_eq!(response == Response::Refused(ProverError::Denied(Malformed)), refused);
    }
    assert_eq!(rank.records(Event::Open).len(), 1);
}

#[test]
fn renewals_have_a_connection_of_their_own_that_serves_nothing_else() {
    let site = Site::new();
    let (agent, rank) = site.run("j");
    let client = authkey_io::AgentClient::connect(agent.socket()).unwrap();
    let renewals = client.renewal_client();
    let opened = rank.records(Event::Open).len();
    client.renewal_client().ensure_connected().unwrap();
    let renew = Request::Renew(Key::Default, None);
    assert!(matches!(renewals.call(&renew).unwrap(), Response::Lease(_)));
    assert_eq!(rank.records(Event::Open).len(), opened);

    let other = Request::Use(Key::Default);
    assert!(matches!(client.call(&other).unwrap(), Response::Lease(_)));
    assert_eq!(renewals.call(&other).unwrap(), authkey_proto::DenyReason::Malformed.into());
}
