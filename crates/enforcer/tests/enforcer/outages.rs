//! The authority, the enforcer or the kernel fails.

use std::fs;
use std::time::{Duration, SystemTime};

use authkey_audit::Event;

use crate::site::{GRACE, LONG, Site, eventually_eq};

#[test]
fn a_restart_without_the_authority_disturbs_no_job() {
    let mut site = Site::guarded(LONG);
    site.run(7, "n[1-2]");
    site.run(8, "n[1,3]");
    site.opens("p1>2 p1>3 p2>1");
    site.kernel.state().disruptions.clear();
    site.enforcer = None;
    site.keep(&[(7, "n[1-2]")]);
    site.authority = None;
    site.start().unwrap();
    eventually_eq(|| site.records(Event::TpmSign).len(), 2);
    assert_eq!([site.kernel.bound(), site.kernel.open()], ["p1 p2", "p1>2 p1>3 p2>1"]);
    assert_eq!(site.metric("authkey_authority_up"), 0.0);

    site.start_authority();
    site.opens("p1>2 p2>1");
    assert_eq!(site.kernel.state().disruptions, ["p1>3"]);
    assert_eq!(site.details(Event::PathClose), ["- p1 3"]);
    assert_eq!(site.records(Event::Enrol).len(), 1);
}

#[test]
fn without_the_authority_paths_end_with_their_grace() {
    let lease = Duration::from_secs(2);
    let mut site = Site::guarded(lease);
    let began = SystemTime::now();
    site.run(7, "n[1,3]");
    site.opens("p1>3");
    site.authority = None;
    eventually_eq(|| site.metric("authkey_authority_up"), 0.0);
    eventually_eq(|| site.records(Event::PathClose).len(), 1);
    let (opened, closed) = (&site.records(Event::PathOpen)[0], &site.records(Event::PathClose)[0]);
    assert_eq!(closed.expires, opened.expires);
    assert!(Some(&closed.time) >= opened.expires.as_ref());
    assert!(began.elapsed().unwrap() > lease + GRACE / 2);
    assert_eq!(site.kernel.open(), "");
}

#[test]
fn ports_are_closed_by_a_start_that_cannot_tell_whose_they_are() {
    let mut site = Site::guarded(LONG);
    site.run(7, "n[1-2]");
    site.opens("p1>2 p2>1");
    let (root, stored) =
        (site.config.cluster.root.clone(), site.config.agent.state.join("bindings"));
    let pem = fs::read(&root).unwrap();
    fs::write(&root, "no certificate").unwrap();
    assert!(site.start().unwrap_err().to_string().contains("root.pem"));
    assert_eq!([site.kernel.bound(), site.kernel.open()], ["", ""]);

    fs::write(&root, pem).unwrap();
    fs::write(&stored, b"AKEM\x01damaged").unwrap();
    site.authority = None;
    site.start().unwrap();
    assert_eq!(site.kernel.bound(), "");
    site.start_authority();
    site.opens("p1>2 p2>1");
}

#[test]
fn a_second_enforcer_leaves_the_first_ones_rules_alone() {
    let site = Site::guarded(LONG);
    let installs = site.kernel.state().history.len();
    let second =
        authkey_enforcer::Enforcer::start_with(site.config.clone(), Box::new(site.kernel.clone()));
    assert!(second.unwrap_err().to_string().contains("stop it first"));
    assert!(authkey_enforcer::remove(&site.config).unwrap_err().to_string().contains("stop it"));
    assert_eq!(site.kernel.state().history.len(), installs);
}

#[test]
fn a_rule_that_is_refused_is_reported_and_tried_again() {
    let site = Site::guarded(Duration::from_secs(60));
    site.run(7, "n[1,3]");
    site.opens("p1>3");
    site.kernel.state().is_broken = true;
    site.keep(&[(8, "n[2,4]")]);
    eventually_eq(|| site.last_error().starts_with("the hardware refused a rule"), true);
    assert_eq!((site.kernel.open().as_str(), site.metric("authkey_enforcer_up")), ("p1>3", 0.0));

    site.kernel.state().is_broken = false;
    site.opens("p2>4");
    eventually_eq(|| site.last_error(), String::new());
}

#[test]
fn a_missing_port_is_reported_while_the_others_are_served() {
    let site = Site::guarded(Duration::from_secs(60));
    site.kernel.state().missing = Some("p2".parse().unwrap());
    site.run(7, "n[1,3]");
    site.opens("p1>3");
    eventually_eq(|| site.last_error().starts_with("there is no interface p2"), true);

    site.kernel.state().missing = None;
    eventually_eq(|| site.last_error(), String::new());
}
