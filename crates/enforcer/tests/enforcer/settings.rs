//! The `[enforcer]` table, and the dry run that shows what comes of it.

use authkey_cluster::config::{BackendKind, Config, EnforcerConfig, OffloadMode};
use authkey_enforcer::{Error, dry_run};

use crate::site::{LONG, Site};

#[test]
fn settings_that_cannot_work_are_refused() {
    let (mut config, scratch) = (Config::default(), tempfile::TempDir::new().unwrap());
    (config.cluster.root, config.agent.state) =
        (scratch.path().join("a"), scratch.path().join("b"));
    let sound = EnforcerConfig {
        ports: vec!["p1".parse().unwrap()],
        networks: vec!["192.0.2.0/24".parse().unwrap()],
        backend: BackendKind::Flower,
        offload: OffloadMode::Required,
        uplink: Some("p0".parse().unwrap()),
        allow: Vec::new(),
    };
    let mut attempt = |enforcer| {
        config.enforcer = enforcer;
        dry_run(&config)
    };
    for (settings, fault) in [
        (EnforcerConfig { ports: Vec::new(), ..sound.clone() }, "no port"),
        (EnforcerConfig { ports: [&sound.ports[..]; 2].concat(), ..sound.clone() }, "named twice"),
        (EnforcerConfig { networks: Vec::new(), ..sound.clone() }, "no fabric network"),
        (EnforcerConfig { backend: BackendKind::Nftables, ..sound.clone() }, "does not offload"),
        (EnforcerConfig { uplink: None, ..sound.clone() }, "name it in `uplink`"),
        (
            EnforcerConfig { uplink: Some(sound.ports[0].clone()), ..sound.clone() },
            "leads to no host",
        ),
    ] {
        let Err(Error::Settings(why)) = attempt(settings) else { panic!("{fault}") };
        assert!(why.contains(fault), "{why}");
    }
    let (rules, offline_reason) = attempt(sound).unwrap();
    assert!(rules.contains("dev p1") && offline_reason.is_some(), "{rules}");
}

#[test]
fn a_dry_run_shows_the_paths_of_the_moment_and_opens_none() {
    let mut site = Site::guarded(LONG);
    site.enforcer = None;
    site.run(7, "n[1,3]");
    for backend in [BackendKind::Nftables, BackendKind::Flower] {
        site.config.enforcer.backend = backend;
        let (rules, None) = dry_run(&site.config).unwrap() else {
            panic!("the authority did not answer")
        };
        assert!(rules.contains("192.0.2.3") && !rules.contains("192.0.2.4"), "{rules}");
    }
    site.authority = None;
    let (rules, Some(why)) = dry_run(&site.config).unwrap() else {
        panic!("the authority answered")
    };
    assert!(rules.contains("02:00:00:00:00:01") && !rules.contains("192.0.2.3"), "{rules}");
    assert!(why.to_string().contains("no authority answers"), "{why}");
    assert_eq!(site.records(authkey_audit::Event::PathOpen), []);
}
