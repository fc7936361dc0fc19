//! A revocation lasts until it is lifted, and no right passes to whoever comes later.

use std::time::Duration;

use authkey_audit::Event;
use authkey_authority_client::ask;
use authkey_cluster::wire::{
    AdminRequest, Admission, JobAttempt, JobComponent, JobState, NodeRequest, NodeState, Response,
    SchedulerRequest,
};
use authkey_policy::Requester;
use authkey_proto::DenyReason::{JobRevoked, NodeRevoked, NotListed};
use authkey_proto::Key;
use authkey_proto::shared::{KeyError, KeyRequest, KeyResponse, Member};
use authkey_simulator::{IdentityClient, SimulatedNode, SimulatedTpm};

use crate::cluster::{ALICE, BOB, LEASE, TestCluster, eventually, refusal};
use crate::contents::manage;
use crate::enforcers::create_key;
use crate::restore::denial;
use crate::rights::{records, register_user_job};

const SECOND: Duration = Duration::from_secs(1);

fn admission(name: &str, tpm: &str) -> Admission {
    Admission {
        name: name.parse().unwrap(),
        ek: Some(SimulatedTpm::new(tpm).ek()),
        addresses: Vec::new(),
    }
}

fn reinstatements(cluster: &TestCluster) -> usize {
    records(cluster).iter().filter(|record| record.event == Event::Reinstate).count()
}

fn ask_as(node: &SimulatedNode, uid: u32, request: KeyRequest) -> Result<KeyResponse, KeyError> {
    ask!(node, NodeRequest::Keys(Requester { uid, job: None }, request), Response::Keys(outcome) => outcome).unwrap()
}

fn requeued(run: u32) -> JobComponent {
    JobComponent { attempt: JobAttempt { id: 7, run }, ..IdentityClient::running(7, ALICE, "n1") }
}

#[test]
fn only_reinstating_a_node_lifts_its_revocation() {
    let cluster = TestCluster::running();
    let admin = cluster.admin();
    let apply_list = || {
        let list = AdminRequest::Admit(vec![admission("n1", "n1"), admission("n2", "n2")]);
        ask!(admin, list, Response::Admitted { left_revoked, .. } => left_revoked.len()).unwrap()
    };
    let enrol = |tpm| cluster.apply("n1", SimulatedTpm::new(tpm), None);
    assert_eq!(apply_list(), 0);
    enrol("n1").unwrap();
    admin.call(AdminRequest::Revoke("n1".into())).unwrap();

    assert_eq!(apply_list(), 1);
    enrol("spare").unwrap_err();
    for request in [
        AdminRequest::Approve { nodes: "n1".into(), pin: true },
        AdminRequest::Tokens { nodes: "n[1-2]".into(), pin: true, replace: true, lifetime: LEASE },
    ] {
        assert!(admin.call(request).unwrap_err().to_string().contains("--reinstate"));
    }
    assert_eq!((refusal(enrol("n1")), reinstatements(&cluster)), (NodeRevoked, 0));

    // With a new TPM the node is back, and the old list does not bring back the old one.
    admin.call(AdminRequest::Reinstate(admission("n1", "spare"))).unwrap();
    assert_eq!((apply_list(), reinstatements(&cluster)), (1, 1));
    assert_eq!(refusal(enrol("n1")), NodeRevoked);
    enrol("spare").unwrap();
    admin.call(AdminRequest::Reinstate(admission("n1", "n1"))).unwrap();
    enrol("n1").unwrap();
    assert_eq!(cluster.state_of("n1"), Some(NodeState::Offline));
}

#[test]
fn a_jobs_revocation_lasts_through_requeues_and_ends_with_the_job() {
    let cluster = TestCluster::running();
    let (n1, scheduler) = (cluster.enrol("n1"), cluster.scheduler());
    let job = scheduler.start(7, ALICE, "n1").unwrap();
    let denial = || denial(&cluster, &n1.update().unwrap(), "7", Key::Default);
    assert_eq!(denial(), None);
    manage(&n1, KeyRequest::RevokeJob(job, SECOND));
    cluster.advance(LEASE / 2);
    assert_eq!(denial(), Some(JobRevoked));

    scheduler
        .reconcile(vec![JobComponent { state: JobState::NotRunning, ..requeued(1) }], Vec::new())
        .unwrap();
    cluster.advance(4 * LEASE);
    eventually(|| records(&cluster).iter().any(|record| record.event == Event::JobEnd));
    scheduler.call(SchedulerRequest::Start(requeued(1))).unwrap();
    assert_eq!(denial(), Some(JobRevoked));

    scheduler.reconcile(Vec::new(), vec![7]).unwrap();
    scheduler.start(7, ALICE, "n1").unwrap();
    assert_eq!(denial(), None);
}

#[test]
fn a_users_own_job_stays_revoked_for_as_long_as_it_is_renewed() {
    let cluster = TestCluster::running();
    let n1 = cluster.enrol("n1");
    let job = register_user_job(&n1, ALICE, "own", "").unwrap();
    manage(&n1, KeyRequest::RevokeJob(job.clone(), SECOND));
    for _ in 0..4 {
        cluster.advance(LEASE / 2);
        register_user_job(&n1, ALICE, "own", "").unwrap();
        assert_eq!(
            denial(&cluster, &n1.update().unwrap(), job.as_str(), Key::Default),
            Some(JobRevoked)
        );
    }
    n1.call(NodeRequest::ReleaseUserJob { uid: ALICE, job: job.clone(), run_id: 1 }).unwrap();
    eventually(|| register_user_job(&n1, ALICE, "own", "").is_ok());
    assert_eq!(denial(&cluster, &n1.update().unwrap(), job.as_str(), Key::Default), None);
}

#[test]
fn an_administrator_revokes_any_job_and_alone_lifts_that() {
    let cluster = TestCluster::running();
    let (n1, admin) = (cluster.enrol("n1"), cluster.admin());
    let [ours, theirs] = [(7, ALICE), (8, BOB)]
        .map(|(number, uid)| cluster.scheduler().start(number, uid, "n1").unwrap());
    let denials =
        || ["7", "8"].map(|job| denial(&cluster, &n1.update().unwrap(), job, Key::Default));
    let refused = |request| ask_as(&n1, ALICE, request).unwrap_err().to_string();
    assert!(refused(KeyRequest::RevokeJob(theirs.clone(), LEASE)).contains("another user's"));
    assert_eq!(denials(), [None, None]);

    for job in [&ours, &theirs] {
        admin.call(AdminRequest::RevokeJob(job.clone(), LEASE)).unwrap();
    }
    manage(&n1, KeyRequest::RevokeJob(ours.clone(), LEASE));
    assert!(refused(KeyRequest::ReinstateJob(ours.clone())).contains("an administrator"));
    assert_eq!((denials(), reinstatements(&cluster)), ([Some(JobRevoked); 2], 0));
    admin.call(AdminRequest::ReinstateJob(ours.clone())).unwrap();
    assert_eq!((denials(), reinstatements(&cluster)), ([None, Some(JobRevoked)], 1));

    manage(&n1, KeyRequest::RevokeJob(ours.clone(), LEASE));
    manage(&n1, KeyRequest::ReinstateJob(ours));
    assert_eq!((denials()[0], reinstatements(&cluster)), (None, 2));
}

#[test]
fn a_place_on_a_list_lasts_through_a_requeue_and_passes_to_no_later_job() {
    type LaterJob = fn(&IdentityClient);
    let ways: [LaterJob; 4] = [
        |scheduler| {
            scheduler.reconcile(Vec::new(), vec![7]).unwrap();
            scheduler.call(SchedulerRequest::Start(requeued(2))).unwrap();
        },
        // In these, no listing has come between the two jobs.
        |scheduler| drop(scheduler.start(7, ALICE, "n1").unwrap()),
        |scheduler| {
            drop(
                scheduler
                    .call(SchedulerRequest::Start(JobComponent { uid: BOB, ..requeued(1) }))
                    .unwrap(),
            )
        },
        |scheduler| {
            scheduler.reconcile(vec![IdentityClient::running(7, BOB, "n1")], Vec::new()).unwrap()
        },
    ];
    let cluster = TestCluster::running();
    let (n1, scheduler) = (cluster.enrol("n1"), cluster.scheduler());
    for start_later_job in ways {
        scheduler.reconcile(Vec::new(), vec![7]).unwrap();
        let (job, key) = (scheduler.start(7, ALICE, "n1").unwrap(), create_key(&n1));
        manage(&n1, KeyRequest::Allow(key, Member::Job(job), None));
        scheduler.call(SchedulerRequest::Start(requeued(1))).unwrap();
        let denial = || denial(&cluster, &n1.update().unwrap(), "7", Key::Shared(key));
        assert_eq!(denial(), None);
        start_later_job(&scheduler);
        assert_eq!(denial(), Some(NotListed));
    }
}

#[test]
fn users_who_have_all_that_they_may_leave_room_for_the_next() {
    let mut cluster = TestCluster::stopped();
    cluster.config.users.insert("*".into(), "n1".to_owned().try_into().unwrap());
    cluster.start().unwrap();
    let mut connection = cluster.enrol("n1").connect().unwrap();
    let mut count = |uid, request: &dyn Fn(usize) -> KeyRequest| {
        let mut ask = |number| {
            let request = NodeRequest::Keys(Requester { uid, job: None }, request(number));
            ask!(connection, request, Response::Keys(outcome) => outcome).unwrap()
        };
        (0..200).position(|number| ask(number) == Err(KeyError::Full))
    };
    // Together these are more than one ledger has room for.
    for uid in 0..34 {
        assert_eq!(count(uid, &|_| KeyRequest::Create(LEASE)), Some(32));
        let revoke =
            |number| KeyRequest::RevokeJob(format!("u{uid}.{number}").parse().unwrap(), LEASE);
        assert_eq!(count(uid, &revoke), Some(128));
    }
}
