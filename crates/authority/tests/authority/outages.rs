//! A job ends on evidence, and otherwise only when its grace is over.

use std::thread;
use std::time::Duration;

use authkey_cluster::wire::{JobComponent, JobState, NodeReport, NodeRequest, SchedulerRequest};
use authkey_policy::Policy;
use authkey_proto::DenyReason::{GrantExpired, JobEnded, NoGrant};
use authkey_proto::shared::{KeyRequest, Member};
use authkey_proto::{Identity, Key};
use authkey_simulator::IdentityClient;

use crate::cluster::{ALICE, BOB, GRACE, LEASE, TestCluster, eventually, refusal};
use crate::contents::manage;
use crate::enforcers::create_key;
use crate::rights::register_user_job;

fn in_state(number: u32, state: JobState) -> JobComponent {
    JobComponent { state, ..IdentityClient::running(number, ALICE, "") }
}

#[test]
fn a_job_that_is_not_renewed_runs_on_for_its_grace_and_is_reported() {
    let cluster = TestCluster::running();
    let (n1, scheduler) = (cluster.enrol("n1"), cluster.scheduler());
    let job = scheduler.start(7, ALICE, "n1").unwrap();
    let renew =
        || scheduler.reconcile(vec![IdentityClient::running(7, ALICE, "n1")], Vec::new()).unwrap();
    renew();
    let since = n1.snapshot().unwrap().jobs[0].since;
    assert_eq!(cluster.overview().scheduler_failure, None);

    cluster.advance(LEASE + GRACE / 2);
    let state = cluster.overview();
    assert_eq!((state.jobs, state.lapsed_jobs), (1, 1));
    assert!(state.scheduler_failure.unwrap().contains("overdue"));
    assert_eq!(n1.grant(&job).unwrap().check_live(cluster.now()), Err(GrantExpired));
    assert_eq!(n1.update().unwrap().grace, GRACE);

    renew();
    n1.grant(&job).unwrap().check_live(cluster.now()).unwrap();
    assert_eq!(
        (n1.snapshot().unwrap().jobs[0].since, cluster.overview().scheduler_failure),
        (since, None)
    );
    cluster.advance(LEASE + GRACE);
    eventually(|| cluster.overview().jobs == 0);
}

#[test]
fn only_evidence_ends_a_job() {
    let cluster = TestCluster::running();
    let (n1, scheduler) = (cluster.enrol("n1"), cluster.scheduler());
    let jobs = [1, 2, 3].map(|number| scheduler.start(number, ALICE, "n1").unwrap());
    scheduler.reconcile(Vec::new(), Vec::new()).unwrap();
    assert!(cluster.overview().scheduler_failure.unwrap().contains("neither lists job 1"));
    scheduler.call(SchedulerRequest::ReportFailure("squeue\nhangs".into())).unwrap();
    assert_eq!(cluster.overview().scheduler_failure.unwrap(), "squeue hangs");

    // A state that is not known, and a partition that is no longer protected, both renew a job.
    cluster.advance(LEASE / 2);
    let unprotected = |number| JobComponent {
        wants_grants: false,
        ..IdentityClient::running(number, ALICE, "n1")
    };
    scheduler
        .reconcile(
            vec![in_state(1, JobState::Unknown), unprotected(2), unprotected(3), unprotected(4)],
            Vec::new(),
        )
        .unwrap();
    for job in &jobs {
        assert_eq!(n1.grant(job).unwrap().expires(), cluster.now() + LEASE);
    }
    assert_eq!(refusal(n1.grant(&"4".parse().unwrap())), NoGrant);

    scheduler.reconcile(vec![in_state(1, JobState::NotRunning)], vec![2]).unwrap();
    let finished = [IdentityClient::running(3, ALICE, "").attempt].into();
    n1.call(NodeRequest::Report(NodeReport { finished, ..NodeReport::default() })).unwrap();
    // A listing that was already out of date brings none of them back.
    scheduler
        .reconcile(
            [1, 2, 3].map(|number| IdentityClient::running(number, ALICE, "n1")).into(),
            Vec::new(),
        )
        .unwrap();
    assert_eq!(jobs.map(|job| refusal(n1.grant(&job))), [JobEnded; 3]);
}

#[test]
fn a_listing_does_not_end_a_job_that_has_started_since_it_began() {
    let cluster = TestCluster::running();
    let (n1, scheduler) = (cluster.enrol("n1"), cluster.scheduler());
    let mut listing = scheduler.connect().unwrap();
    listing.call(SchedulerRequest::BeginReconcile).unwrap();
    let job = scheduler.start(7, ALICE, "n1").unwrap();
    let stale = || vec![in_state(7, JobState::NotRunning)];
    let late = authkey_cluster::wire::JobListing {
        components: stale(),
        forgotten: vec![7],
        problem: None,
    };
    listing.call(SchedulerRequest::Reconcile(late, LEASE)).unwrap();
    n1.grant(&job).unwrap();
    scheduler.reconcile(stale(), Vec::new()).unwrap();
    assert_eq!(refusal(n1.grant(&job)), JobEnded);
}

#[test]
fn other_jobs_lose_a_job_that_is_in_its_grace() {
    let cluster = TestCluster::running();
    let ([n1, n2], scheduler) = (["n1", "n2"].map(|name| cluster.enrol(name)), cluster.scheduler());
    let ours = Identity {
        job: scheduler.start(1, ALICE, "n1").unwrap(),
        uid: ALICE,
        node: n1.name.clone(),
    };
    let theirs = Identity { job: scheduler.start(2, BOB, "n2").unwrap(), uid: BOB, node: n2.name };
    let key = create_key(&n1);
    for uid in [ALICE, BOB] {
        manage(&n1, KeyRequest::Allow(key, Member::Uid(uid), None));
    }
    let denial = || {
        let policy = Policy::from(n1.snapshot().unwrap().jobs.remove(0).job_policy);
        policy
            .authorize(
                (&ours, cluster.now() + LEASE),
                &Key::Shared(key),
                Some(&theirs),
                cluster.now(),
            )
            .err()
    };
    cluster.advance(LEASE / 2);
    scheduler.reconcile(vec![IdentityClient::running(1, ALICE, "n1")], Vec::new()).unwrap();
    assert_eq!(denial(), None);
    cluster.advance(LEASE / 2);
    eventually(|| denial() == Some(GrantExpired));
    scheduler.reconcile(vec![IdentityClient::running(2, BOB, "n2")], Vec::new()).unwrap();
    assert_eq!(denial(), None);
}

#[test]
fn a_users_job_is_given_up_early_only_if_its_nodes_are_online() {
    let cluster = TestCluster::running();
    let [n1, n2] = ["n1", "n2"].map(|name| cluster.enrol(name));
    let [abandoned, cut_off] = [(&n1, "abandoned"), (&n2, "cut-off")]
        .map(|(node, name)| register_user_job(node, ALICE, name, "").unwrap());
    let mut online = n1.connect().unwrap();
    online.call(NodeRequest::Watch(Default::default())).unwrap();
    eventually(|| {
        cluster.advance(LEASE / 2);
        thread::sleep(Duration::from_millis(200));
        n1.grant(&abandoned).is_err()
    });
    n2.grant(&cut_off).unwrap();
}

#[test]
fn an_authority_that_was_down_for_longer_than_the_grace_waits_for_the_scheduler() {
    let mut cluster = TestCluster::running();
    cluster.enrol("n1");
    cluster.scheduler().start(7, ALICE, "n1").unwrap();
    cluster.stop();
    cluster.advance(2 * GRACE);
    cluster.start().unwrap();
    // This is time for two sweeps.
    thread::sleep(Duration::from_secs(1));
    assert_eq!(cluster.overview().jobs, 1);
    cluster.advance(LEASE / 2);
    eventually(|| cluster.overview().jobs == 0);
}
