//! One domain with several keys. `tests/c/keyring` holds the checks.

use authkey_audit::Event;
use authkey_proto::DenyReason;

use crate::support::*;

#[track_caller]
fn passes(job: &Job, case: &[&str], stack: Stack) -> Ran {
    let ran = run(&mut job.test_program("keyring", case, stack));
    assert_eq!(ran.code, Some(0), "{case:?}: {ran:?}");
    ran
}

/// Runs `case` on each stack, where it must prove three keys and deny nobody.
fn passes_with_three_keys(method: &str, case: &str) {
    let site = Site::new();
    each_stack(|stack| {
        let job = site.member(method);
        passes(&job, &[case], stack);
        let mut keys: Vec<_> =
            job.records(Event::Allow).into_iter().map(|record| record.key_id).collect();
        keys.sort();
        keys.dedup();
        assert!(keys.len() >= 3, "{keys:?}");
        assert_eq!(job.records(Event::Deny), []);
    });
}

#[test]
fn endpoints_of_different_keys_share_a_queue_a_counter_and_an_address_vector() {
    passes_with_three_keys("tpm", "sharing");
}

#[test]
fn a_region_is_out_of_reach_of_another_keys_peer_that_has_its_rkey() {
    passes_with_three_keys("key", "regions");
}

#[test]
fn a_blocked_read_wakes_for_any_key() {
    passes_with_three_keys("key", "sread");
    passes_with_three_keys("key", "wait-fd");
}

#[test]
fn a_blocked_counter_wakes_for_any_key() {
    let site = Site::new();
    each_stack(|stack| {
        let offered = passes(&site.key("k"), &["counter-wait"], stack).stdout.is_empty();
        assert_eq!(offered, stack.is_rdm() || core() == "tcp");
    });
}

#[test]
fn a_peer_of_one_key_is_refused_at_the_address_of_another() {
    let site = Site::new();
    each_stack(|stack| {
        let job = site.key("k");
        passes(&job, &["strangers"], stack);
        job.await_denial(DenyReason::BadProof);
    });
}

#[test]
fn a_descriptor_or_a_shared_context_of_another_key_is_an_error() {
    let site = Site::new();
    each_stack(|stack| {
        let stderr = passes(&site.key("k"), &["descriptors"], stack).stderr;
        assert!(stderr.contains("register the buffer with the endpoint's key"), "{stderr}");
        if !stack.is_rdm() {
            let stderr = passes(&site.key("k"), &["shared-receive"], stack).stderr;
            assert!(stderr.contains("post receives on the endpoint itself"), "{stderr}");
        }
    });
}

#[test]
fn every_key_numbers_addresses_alike_and_has_connections_of_its_own() {
    let site = Site::new();
    for stack in Stack::all_rdm() {
        passes(&site.key("k"), &["addresses"], stack);
        passes(&site.key("k"), &["stale-message"], stack);
    }
}

#[test]
fn the_data_path_is_untouched_exactly_while_there_is_one_key() {
    let site = Site::new();
    each_stack(|stack| drop(passes(&site.job("job"), &["tables"], stack)));
}

#[test]
fn a_domain_takes_as_many_keys_as_it_says_and_keeps_their_rkeys_apart() {
    let site = Site::new();
    each_stack(|stack| {
        let stderr = passes(&site.key("k"), &["limit"], stack).stderr;
        assert!(stderr.contains("already uses 256 auth_keys"), "{stderr}");
        passes(&site.key("k"), &["rkeys"], stack);
    });
}

#[test]
fn the_answer_to_hints_with_keys_works_as_hints() {
    let site = Site::new();
    each_stack(|stack| drop(passes(&site.key("k"), &["hints"], stack)));
}

#[test]
fn shared_keys_are_managed_and_peers_named_in_c() {
    let site = Site::new();
    each_stack(|stack| {
        let job = site.job("job");
        passes(&job, &["manage"], stack);
        let count = |event| job.records(event).len();
        assert_eq!([Event::KeyCreate, Event::KeyRevoke].map(count), [2, 2]);
        let stderr = passes(&site.key("k"), &["no-agent"], stack).stderr;
        assert!(stderr.contains("shared keys need the tpm method"), "{stderr}");
    });
}

fn cuts_under_traffic(modes: &[&str]) {
    let site = Site::new();
    each_stack(|stack| {
        // libfabric 2 no longer offers these two.
        let is_offered =
            |mode| stack.library == Library::V1_17 || !["endpoint", "fid"].contains(mode);
        for mode in modes.iter().filter(|mode| is_offered(*mode)) {
            let job = site.job("job");
            passes(&job, &["cut", mode], stack);
            // Each end of two connections. Another may have been under way.
            let cuts = job.records(Event::Cut);
            assert!(cuts.len() >= 4, "{mode}: {cuts:?}");
            assert!(cuts.iter().all(|cut| cut.reason == Some(DenyReason::KeyRevoked)), "{cuts:?}");
        }
    });
}

#[test]
fn a_cut_under_traffic_spares_other_keys_where_the_application_serializes() {
    cuts_under_traffic(&["domain", "completion", "endpoint", "fid"]);
}

#[test]
fn a_cut_under_traffic_spares_other_keys_where_threads_share_everything() {
    cuts_under_traffic(&["safe", "auto"]);
}
