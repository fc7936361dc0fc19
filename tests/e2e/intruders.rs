//! Peers with no right to a key get nothing, as callers and as listeners. Each has a control.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use authkey_agent::embedded::{Home, HomePolicySource, LocalTpm, host_addresses};
use authkey_agent::{Agent, Config};
use authkey_audit::{AuditFile, Event};
use authkey_io::host;
use authkey_proto::{Clock, DenyReason, Identity};

use crate::support::*;

/// Neither of `victim` and `intruder` gives the other anything, and `victim` audits `reason`.
/// `control` then does all that the intruder tried.
fn assert_refuses(stack: Stack, victim: &Job, intruder: &Job, reason: DenyReason, control: &Job) {
    let (mut target, mut attacker) = (victim.peer(stack), intruder.peer(stack));
    for answer in attacker.try_everything(&target, 60_000) {
        assert_eq!(&answer.is("failed")["errno"], EACCES);
    }
    victim.await_denial(reason);
    for answer in target.try_everything(&attacker, 60_000) {
        assert_eq!(&answer.is("failed")["errno"], EACCES);
    }
    target.assert_untouched();
    attacker.assert_untouched();
    assert_eq!(victim.records(Event::Allow), []);

    control.peer(stack).assert_reaches(&mut target);
    assert_ne!(victim.records(Event::Allow), []);
    target.finish();
    attacker.finish();
}

#[test]
fn the_bare_stack_lets_anyone_in() {
    each_stack(|stack| Job::bare().peer(stack).assert_reaches(&mut Job::bare().peer(stack)));
}

#[test]
fn plain_libfabric_gets_nothing() {
    let site = Site::new();
    each_stack(|stack| {
        for method in ["tpm", "key"] {
            let victim = site.member(method);
            let (mut target, mut plain) = (victim.peer(stack), Job::bare().peer(stack));
            for answer in plain.try_everything(&target, 300) {
                assert_ne!(answer.word, "ok");
            }
            victim.await_denial(DenyReason::NotAuthkey);
            target.assert_untouched();
            site.member(method).peer(stack).assert_reaches(&mut target);
        }
    });
}

#[test]
fn a_sender_gives_nothing_to_plain_libfabric() {
    let site = Site::new();
    each_stack(|stack| {
        let member = site.member("tpm");
        let (mut sender, mut plain) = (member.peer(stack), Job::bare().peer(stack));
        for answer in sender.try_everything(&plain, 60_000) {
            assert_eq!(&answer.is("failed")["errno"], EACCES);
        }
        member.await_denial(DenyReason::NotAuthkey);
        plain.assert_no_data();
        Job::bare().peer(stack).assert_reaches(&mut plain);
    });
}

#[test]
fn another_job_of_the_same_user_gets_nothing() {
    let site = Site::new();
    each_stack(|stack| {
        assert_refuses(stack, &site.job("a"), &site.run(&[]), DenyReason::OtherJob, &site.job("a"))
    });
}

#[test]
fn another_key_file_gets_nothing() {
    let site = Site::new();
    each_stack(|stack| {
        assert_refuses(stack, &site.key("a"), &site.key("b"), DenyReason::BadProof, &site.key("a"))
    });
}

#[test]
fn another_auth_key_in_the_same_job_gets_nothing() {
    let site = Site::new();
    each_stack(|stack| {
        // A key is the same key whether the domain or the endpoint names it.
        let (method, ours, other) = match stack.library {
            Library::V1_17 => ("tpm", "--domain-key", "--ep-key"),
            Library::V2_6 => ("key", "--ep-key", "--domain-key"),
        };
        let with = |option, key| site.member(method).option(option, key);
        assert_refuses(
            stack,
            &with(ours, "red"),
            &with(ours, "blue"),
            DenyReason::BadProof,
            &with(other, "red"),
        );
        assert_refuses(
            stack,
            &with(other, "red"),
            &site.member(method),
            DenyReason::BadProof,
            &with(ours, "red"),
        );
    });
}

#[test]
fn a_fresh_key_separates_two_runs() {
    let site = Site::new();
    let (first, second) = (site.run(&["--method", "key"]), site.run(&["--method", "key"]));
    let (mut target, mut other) = (first.peer(Stack::RDM), second.peer(Stack::RDM));
    assert_eq!(&other.send(target.address, "hello").is("failed")["errno"], EACCES);
    first.await_denial(DenyReason::BadProof);
    target.assert_untouched();
    target.send(target.address, "within the job").is("ok");
    assert_eq!(target.receive(), b"within the job");
}

#[derive(Debug)]
struct Behind(Duration);

impl Clock for Behind {
    fn now(&self) -> SystemTime {
        SystemTime::now() - self.0
    }
}

/// An agent that claims to be in `site`'s job. Its TPM is `tpm_site`'s, certified by that site's
/// authority. Its 200 s grant is from `site`, and is `age` old, which its own clock denies.
fn agent(site: &Site, tpm_site: &Site, age: Duration) -> (Agent, Job) {
    let (home, now) = (Home::open(&tpm_site.home()).unwrap(), SystemTime::now());
    let identity = Identity {
        job: "job".parse().unwrap(),
        uid: host::uid(),
        node: host::node_name().parse().unwrap(),
    };
    let mut node = LocalTpm::open(&home, identity.node.clone(), &tpm_site.tpm).unwrap();
    let enrolled = node.enrol().unwrap();
    let certificate = home
        .authority()
        .unwrap()
        .certify(&enrolled.record, &host_addresses().unwrap(), now, Duration::MAX)
        .unwrap();
    let credential =
        node.credential(&enrolled, certificate, identity.job.clone(), identity.uid, now).unwrap();

    let authority = Home::open(&site.home()).unwrap().authority().unwrap();
    let grant = authority
        .sign_grant(
            &enrolled.record,
            identity.job,
            identity.uid,
            now - age,
            Duration::from_secs(200),
        )
        .unwrap();
    let socket = site.fresh("socket");
    let job = site.provider().env("FI_AUTHKEY_AGENT", &socket);
    let (root, audit) = (authority.root().clone(), Arc::new(AuditFile::open(&job.audit).unwrap()));
    let (grants, clock) = (Arc::new(grant), Arc::new(Behind(age)));
    let home = Home::open(&site.home()).unwrap();
    let policy =
        HomePolicySource::start(&home, grants.clone(), clock.clone(), audit.clone()).unwrap();
    let config =
        Config { socket, credential, grants, policy: Arc::new(policy), root, clock, audit };
    (Agent::start(config).unwrap(), job)
}

#[test]
fn an_expired_grant_gets_nothing() {
    let site = Site::new();
    each_stack(|stack| {
        let (_agent, expired) = agent(&site, &site, Duration::from_secs(201));
        let (_agent, live) = agent(&site, &site, Duration::ZERO);
        assert_refuses(stack, &site.job("job"), &expired, DenyReason::GrantExpired, &live);
    });
}

#[test]
fn an_unenrolled_tpm_gets_nothing_even_with_a_grant() {
    let (site, elsewhere) = (Site::new(), Site::elsewhere());
    each_stack(|stack| {
        let (_agent, unenrolled) = agent(&site, &elsewhere, Duration::ZERO);
        let (_agent, enrolled) = agent(&site, &site, Duration::ZERO);
        assert_refuses(stack, &site.job("job"), &unenrolled, DenyReason::Unenrolled, &enrolled);
    });
}
