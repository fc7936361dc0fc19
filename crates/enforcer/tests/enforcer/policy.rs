//! The enforcer follows the policy of an authority that it can reach.

use std::thread;
use std::time::{Duration, SystemTime};

use authkey_audit::Event;
use authkey_cluster::wire::AdminRequest;
use authkey_filter::{Direction, DropKind, DropReason, Drops};

use crate::site::{LONG, Site, UID, eventually_eq};

#[test]
fn ports_are_closed_until_the_enforcer_is_admitted_and_they_are_bound() {
    let mut site = Site::new(LONG);
    site.run(7, "n[1-3]");
    site.start().unwrap();
    assert_eq!(site.kernel.state().layout.as_ref().unwrap().ports().len(), 2);
    eventually_eq(|| site.records(Event::Deny).len(), 1);
    assert_eq!([site.kernel.bound(), site.kernel.open()], ["", ""]);

    site.admin.call(AdminRequest::Approve { nodes: "d".into(), pin: true }).unwrap();
    eventually_eq(|| site.metric("authkey_authority_up"), 1.0);
    assert_eq!([site.kernel.bound(), site.kernel.open()], ["", ""]);
    site.bind("p1", 1);
    site.opens("p1>2 p1>3");
    assert_eq!((site.kernel.bound(), site.records(Event::Enrol).len()), ("p1".into(), 1));
}

#[test]
fn a_path_lasts_as_long_as_any_job_gives_it_and_is_on_record() {
    let site = Site::guarded(LONG);
    site.run(7, "n[1-3]");
    site.opens("p1>2 p1>3 p2>1 p2>3");
    site.run(8, "n[1,3-4]");
    site.opens("p1>2 p1>3 p1>4 p2>1 p2>3");
    eventually_eq(|| site.metric("authkey_paths"), 5.0);

    site.kernel.state().disruptions.clear();
    site.keep(&[(8, "n[1,3-4]")]);
    site.opens("p1>3 p1>4");
    site.admin.call(AdminRequest::Revoke("n4".into())).unwrap();
    site.opens("p1>3");
    assert_eq!(site.kernel.state().disruptions, ["p1>2", "p2>1", "p2>3", "p1>4"]);

    assert_eq!(site.details(Event::PathOpen), ["7 p1 2 3", "7 p2 1 3", "8 p1 3 4"]);
    assert_eq!(site.details(Event::PathClose), ["7 p1 2 3", "7 p2 1 3", "8 p1 4"]);
    let first = &site.records(Event::PathOpen)[0];
    assert_eq!((first.uid, first.node.as_str(), first.expires.is_some()), (UID, "d", true));
}

#[test]
fn a_ports_new_host_never_has_the_old_ones_paths() {
    let site = Site::guarded(LONG);
    site.run(7, "n[1-2]");
    site.run(8, "n[3-4]");
    site.opens("p1>2 p2>1");
    site.bind("p1", 3);
    site.opens("p1>4 p2>1");
    for (layout, paths) in &site.kernel.state().history {
        let is_new = layout.ports()[0].addresses.contains(&[192, 0, 2, 3].into());
        assert!(!paths.contains(&if is_new { "p1>2" } else { "p1>4" }.into()));
    }
    site.admin.call(AdminRequest::Unbind("d".parse().unwrap(), "p2".parse().unwrap())).unwrap();
    site.opens("p1>4");
    assert_eq!(site.kernel.bound(), "p1");
    eventually_eq(|| site.details(Event::PathClose).join(", "), "7 p1 2, 7 p2 1".into());
}

#[test]
fn renewed_paths_outlast_their_lease_unbroken() {
    let lease = Duration::from_secs(6);
    let site = Site::guarded(lease);
    site.run(7, "n[1-2]");
    site.opens("p1>2 p2>1");
    site.kernel.state().disruptions.clear();
    let first_end = *site.kernel.state().paths.values().max().unwrap();
    while SystemTime::now() < first_end + lease / 12 {
        thread::sleep(lease / 12);
        site.keep(&[(7, "n[1-2]")]);
    }
    assert_eq!(site.kernel.open(), "p1>2 p2>1");
    assert_eq!(site.kernel.state().disruptions, [""; 0]);
    assert_eq!(site.records(Event::PathOpen).len(), 2);
}

/// Starts a job, and checks that its path has one lease left by this machine's clock.
#[track_caller]
fn assert_path_lasts_one_lease(site: &Site) {
    site.run(7, "n[1,3]");
    site.opens("p1>3");
    let end = *site.kernel.state().paths.values().next().unwrap();
    let left = end.duration_since(SystemTime::now()).unwrap();
    assert!(left.abs_diff(LONG) < LONG / 10, "{left:?}");
}

#[test]
fn a_slow_clock_does_not_lengthen_a_path() {
    let site = Site::guarded(LONG);
    *site.clock.ahead.lock().unwrap() = 10 * LONG;
    assert_path_lasts_one_lease(&site);
    assert!(site.metric("authkey_clock_skew_seconds") > 9.0 * LONG.as_secs_f64());
}

#[test]
fn a_fast_clock_does_not_shorten_a_path() {
    let site = Site::guarded(LONG);
    *site.clock.behind.lock().unwrap() = 10 * LONG;
    assert_path_lasts_one_lease(&site);
}

#[test]
fn a_revoked_enforcer_closes_every_path_and_enrols_again_when_reinstated() {
    let site = Site::guarded(LONG);
    site.run(7, "n[1-2]");
    site.opens("p1>2 p2>1");
    site.admin.call(AdminRequest::Revoke("d".into())).unwrap();
    site.opens("");
    assert_eq!(site.kernel.bound(), "p1 p2");
    eventually_eq(|| site.records(Event::PathClose).len(), 2);
    site.admin.call(AdminRequest::Reinstate(site.admission())).unwrap();
    site.opens("p1>2 p2>1");
    assert_eq!(site.records(Event::Enrol).len(), 2);
}

#[test]
fn drops_are_counted_and_recorded() {
    let site = Site::guarded(LONG);
    let port = site.config.enforcer.ports[0].clone();
    let kind = DropKind { port, direction: Direction::ToHost, reason: DropReason::NoPath };
    let count = |packets| [(kind.clone(), packets)].into();
    let total = r#"authkey_dropped_packets_total{port="p1",direction="to-host",reason="no-path"}"#;
    site.kernel.state().drops =
        Drops { counts: count(5), peers: vec![(kind.clone(), [192, 0, 2, 9].into())] };
    eventually_eq(|| site.details(Event::Drop).join(", "), "- p1 to-host no-path 9".into());
    // A new layout begins new counters.
    site.kernel.state().drops.counts = count(7);
    site.bind("p2", 3);
    eventually_eq(|| site.kernel.state().drops.counts.len(), 0);
    site.kernel.state().drops.counts = count(30);
    eventually_eq(|| site.metric(total), 37.0);
    eventually_eq(|| site.records(Event::Drop).iter().map(|record| record.count).sum(), 37);
}

#[test]
fn the_administrator_is_told_of_a_port_that_is_bound_but_not_guarded() {
    let site = Site::guarded(LONG);
    assert_eq!((site.last_error().as_str(), site.metric("authkey_enforcer_up")), ("", 1.0));
    site.bind("p3", 3);
    eventually_eq(|| site.last_error().starts_with("p3 is bound but not guarded"), true);
    assert_eq!((site.kernel.bound().as_str(), site.metric("authkey_enforcer_up")), ("p1 p2", 0.0));
    site.admin.call(AdminRequest::Unbind("d".parse().unwrap(), "p3".parse().unwrap())).unwrap();
    eventually_eq(|| site.last_error(), String::new());
}

#[test]
fn the_authority_keeps_the_head_of_its_trail() {
    let mut site = Site::guarded(LONG);
    eventually_eq(|| authkey_enforcer::heads(&site.config).unwrap().len(), 1);
    site.enforcer = None;
    let heads = authkey_enforcer::heads(&site.config).unwrap();
    assert!(heads[0].seq >= 2, "{heads:?}");
}
