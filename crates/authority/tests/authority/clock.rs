//! A step of the authority's wall clock.

use std::fs;
use std::time::Duration;

use authkey_authority::{backup, restore};
use authkey_authority_client::ask;
use authkey_cluster::wire::{AdminRequest, Response};

use crate::site::{ALICE, LEASE, Site, eventually};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

#[test]
fn a_job_lasts_one_lease_of_uptime_through_a_step_and_a_restart() {
    for is_forward in [true, false] {
        let mut site = Site::running();
        site.enrol("n1");
        let (start, job) = (site.now(), site.scheduler().start(7, ALICE, "n1").unwrap());
        let wall = if is_forward { start + DAY } else { start - DAY };
        site.step_to(wall);
        site.start().unwrap();
        site.advance(LEASE / 2);

        let grant = site.node("n1").grant(&job).unwrap();
        assert_eq!((grant.issued(), grant.expires()), (start + LEASE / 2, start + LEASE));
        let shown = ask!(site.admin(), AdminRequest::Jobs, Response::Jobs(it) => it).unwrap();
        assert_eq!(shown[0].until, wall + LEASE);

        site.advance(LEASE / 2);
        eventually(|| site.overview().jobs == 0);
        site.node("n1").grant(&job).unwrap_err();
    }
}

#[test]
fn a_forward_step_is_taken_over_once_no_job_runs() {
    let site = Site::running();
    let (n1, start) = (site.enrol("n1"), site.now());
    site.step_to(start + DAY);
    eventually(|| n1.certificate().unwrap().expires() > start + DAY);
}

#[test]
fn a_clock_that_started_before_a_running_job_did_is_corrected_at_once() {
    let mut site = Site::running();
    site.enrol("n1");
    let (start, job) = (site.now(), site.scheduler().start(7, ALICE, "n1").unwrap());
    site.stop();
    fs::remove_file(site.config.authority.state.join("clock")).unwrap();
    site.step_to(start - DAY);
    site.start().unwrap();
    site.step_to(start);
    eventually(|| site.node("n1").grant(&job).is_ok_and(|grant| grant.issued() == start));
}

#[test]
fn a_backup_brings_its_clock_to_a_new_host() {
    let (site, mut other) = (Site::running(), Site::stopped());
    site.enrol("n1");
    site.scheduler().start(7, ALICE, "n1").unwrap();
    backup(&site.config.authority.state, &site.path("backup")).unwrap();
    restore(&other.config.authority.state, &site.path("backup"), false).unwrap();
    let wall = site.now() + DAY;
    other.step_to(wall);
    other.start().unwrap();
    let shown = ask!(other.admin(), AdminRequest::Jobs, Response::Jobs(it) => it).unwrap();
    assert_eq!(shown[0].until, wall + LEASE);
}
