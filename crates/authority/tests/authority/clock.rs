//! A step of the authority's wall clock.

use std::fs;
use std::time::Duration;

use authkey_authority::backup;
use authkey_authority_client::ask;
use authkey_cluster::wire::{AdminRequest, Response};
use authkey_proto::DenyReason::JobEnded;

use crate::cluster::{ALICE, GRACE, LEASE, TestCluster, eventually, refusal};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

#[test]
fn a_job_lasts_a_lease_and_a_grace_of_uptime_through_a_step_and_a_restart() {
    for is_forward in [true, false] {
        let mut cluster = TestCluster::running();
        cluster.enrol("n1");
        let (start, job) = (cluster.now(), cluster.scheduler().start(7, ALICE, "n1").unwrap());
        let wall = if is_forward { start + DAY } else { start - DAY };
        cluster.step_to(wall);
        cluster.start().unwrap();
        cluster.advance(LEASE / 2);

        let grant = cluster.node("n1").grant(&job).unwrap();
        assert_eq!((grant.issued(), grant.expires()), (start + LEASE / 2, start + LEASE));
        let shown =
            ask!(cluster.admin(), AdminRequest::Jobs, Response::Jobs(jobs) => jobs).unwrap();
        assert_eq!(shown[0].until, wall + LEASE);

        cluster.advance(LEASE / 2 + GRACE);
        eventually(|| cluster.overview().jobs == 0);
        assert_eq!(refusal(cluster.node("n1").grant(&job)), JobEnded);
    }
}

#[test]
fn a_forward_step_is_taken_over_once_no_job_runs() {
    let cluster = TestCluster::running();
    let (n1, start) = (cluster.enrol("n1"), cluster.now());
    cluster.step_to(start + DAY);
    eventually(|| n1.certificate().unwrap().expires() > start + DAY);
}

#[test]
fn a_clock_that_started_before_a_running_job_did_is_corrected_at_once() {
    let mut cluster = TestCluster::running();
    cluster.enrol("n1");
    let (start, job) = (cluster.now(), cluster.scheduler().start(7, ALICE, "n1").unwrap());
    cluster.stop();
    fs::remove_file(cluster.config.authority.state.join("clock")).unwrap();
    cluster.step_to(start - DAY);
    cluster.start().unwrap();
    cluster.step_to(start);
    eventually(|| cluster.node("n1").grant(&job).is_ok_and(|grant| grant.issued() == start));
}

#[test]
fn a_backup_brings_its_clock_to_a_new_host() {
    let (cluster, mut other) = (TestCluster::running(), TestCluster::stopped());
    cluster.enrol("n1");
    cluster.scheduler().start(7, ALICE, "n1").unwrap();
    backup(&cluster.config, &cluster.path("backup"), false).unwrap();
    let wall = cluster.now() + DAY;
    other.step_to(wall);
    other.restore(&cluster.path("backup"));
    let shown = ask!(other.admin(), AdminRequest::Jobs, Response::Jobs(jobs) => jobs).unwrap();
    assert_eq!(shown[0].until, wall + LEASE);
}
