//! The `auth_key` fields of libfabric's API.

use authkey_audit::Event;

use crate::support::*;

#[test]
fn a_domain_takes_any_well_formed_key_and_no_other() {
    let (invalid, no_data) = (-libc::EINVAL, -libc::ENODATA);
    let expected = [
        ("domain_a", 0),
        ("domain_a_ep_none", 0),
        ("domain_a_ep_a", 0),
        ("domain_a_ep_b", 0),
        ("domain_a_mr_a", 0),
        ("domain_a_mr_b", 0),
        ("keyless", 0),
        ("keyless_ep_a", 0),
        ("keyless_ep_a_again", 0),
        ("keyless_ep_b", 0),
        ("keyless_ep_none", 0),
        ("domain_key_256", 0),
        ("domain_key_257", invalid),
        ("domain_size_without_key", invalid),
        ("getinfo_domain_key", 0),
        ("getinfo_ep_key", 0),
        ("getinfo_av_auth_key", no_data),
        ("getinfo_dgram", no_data),
    ];
    let expected: String = expected.map(|(step, result)| format!("{step}={result}\n")).concat();
    let site = Site::new();
    each_stack(|stack| {
        let ran = run(&mut site.key("k").test_program("features", &["keys"], stack)).succeeded();
        assert_eq!(ran.stdout, expected);
        for cause in ["1 to 256 bytes, not 257", "auth_key is null"] {
            assert!(ran.stderr.contains(cause), "{}", ran.stderr);
        }
    });
}

#[test]
fn no_secret_reaches_a_log_or_the_audit_trail() {
    let site = Site::new();
    let chosen = "the-applications-own-key";
    let job = site.key("k").option("--ep-key", chosen).env("FI_LOG_LEVEL", "debug");
    let (mut first, mut second) = (job.peer(Stack::RDM), job.peer(Stack::RDM));
    first.assert_reaches(&mut second);
    let stranger = site.key("other").peer(Stack::RDM);
    assert_eq!(&first.send(stranger.address, "denied").is("failed")["errno"], EACCES);

    let written =
        [first.finish(), second.finish(), std::fs::read_to_string(&job.audit).unwrap()].concat();
    let in_file = std::fs::read_to_string(site.key_file("k")).unwrap();
    assert!(written.contains("libfabric:") && written.contains("bad_proof"));
    for secret in [chosen, &hex::encode(chosen), &in_file[9..41]] {
        assert!(!written.contains(secret));
    }
    let ids: Vec<_> =
        job.records(Event::Allow).into_iter().map(|record| record.key_id.unwrap()).collect();
    assert!(ids.len() == 2 && ids[0] == ids[1] && ids[0] != "default", "{ids:?}");
}
