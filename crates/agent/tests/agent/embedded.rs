//! The default that `authkey run` starts.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::thread;
use std::time::Duration;

use authkey_agent::embedded::{EmbeddedAgent, Error, Home, Options, TpmChoice, TpmKind};
use authkey_audit::Event;
use authkey_io::host;
use authkey_proto::DenyReason::OtherJob;
use authkey_proto::{Clock, ProverError, Role};
use authkey_tpm::Swtpm;

use crate::common::*;

/// How many processes work inside `folder`, as swtpm does.
fn processes_in(folder: &Path) -> usize {
    let cwds = fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .map(|entry| fs::read_link(entry.path().join("cwd")));
    cwds.flatten().filter(|cwd| cwd.starts_with(folder)).count()
}

#[test]
fn jobs_that_start_together_from_nothing_share_one_enrolment_but_stay_apart() {
    let site = Site::new();
    fs::remove_dir_all(site.home.path()).unwrap();
    let start =
        |job| EmbeddedAgent::start(&Home::open(site.home.path()).unwrap(), site.options(job));
    let jobs = thread::scope(|scope| {
        ["j", "j", "k"]
            .map(|job| scope.spawn(move || start(job)))
            .map(|thread| thread.join().unwrap().unwrap())
    });
    assert_eq!(jobs.iter().filter(|job| job.newly_enrolled()).count(), 1);
    assert_eq!(processes_in(site.home.path()), 0);

    let [j, also_j, k] = jobs.each_ref().map(|job| Rank::new(job.socket(), [127, 0, 0, 1].into()));
    j.call(&also_j).unwrap();
    k.call(&k).unwrap();
    assert_eq!(j.call(&k), denied(Role::Listener, OtherJob));
    assert_eq!(k.call(&j), denied(Role::Listener, OtherJob));

    let socket = jobs[0].socket().to_owned();
    drop(jobs);
    assert!(!socket.exists());
}

#[test]
fn the_tpm_signs_once_to_enrol_and_once_a_job() {
    let site = Site::new();
    for (newly_enrolled, signatures) in [(true, 2), (false, 1)] {
        let (agent, first) = site.run("j");
        assert_eq!((agent.newly_enrolled(), agent.tpm()), (newly_enrolled, &TpmKind::Software));
        for _ in 0..8 {
            Rank::new(agent.socket(), first.ip).call(&first).unwrap();
        }
        assert_eq!(first.records(Event::TpmSign).len(), signatures);
        assert_eq!(first.records(Event::Session).len(), 8);
        assert_eq!(first.records(Event::Open).len(), 9);
    }
}

#[test]
fn a_job_outlives_its_first_grant_without_the_tpm() {
    let site = Site::new();
    let grant_lifetime = Duration::from_secs(60);
    let agent =
        EmbeddedAgent::start(&site.home, Options { grant_lifetime, ..site.options("j") }).unwrap();
    let rank = Rank::new(agent.socket(), [127, 0, 0, 1].into());
    let signatures = rank.records(Event::TpmSign);
    let old = rank.call(&rank).unwrap();
    // The state folder's clock jumps forward, as it does to catch up with another host.
    let clock = site.home.clock();
    clock.follow(clock.now() + grant_lifetime, clock.uptime());
    assert_eq!(rank.connect(&rank, old), Err((Role::Caller, ProverError::NoSession)));
    rank.call(&rank).unwrap();
    assert_eq!(rank.records(Event::TpmSign), signatures);
}

#[test]
fn a_device_is_enrolled_apart_and_must_stay_the_same() {
    let site = Site::new();
    let folder = site.node_folder(&host::node_name());
    let start = |chip: &Swtpm| {
        let tpm = TpmChoice::Device(chip.device().into());
        EmbeddedAgent::start(&site.home, Options { tpm, ..site.options("j") })
    };
    assert!(site.run("j").0.newly_enrolled());
    let chip = Swtpm::start(&copy_tpm(&folder.join("chip"))).unwrap();
    assert!(start(&chip).unwrap().newly_enrolled());
    assert!(!start(&chip).unwrap().newly_enrolled());

    let other =
        Swtpm::start(&authkey_tpm::SwtpmState::open(&folder.join("other")).unwrap()).unwrap();
    let Err(Error::TpmChanged(file)) = start(&other) else { panic!("another TPM was accepted") };
    fs::remove_file(file).unwrap();
    assert!(start(&other).unwrap().newly_enrolled());
    assert!(!site.run("j").0.newly_enrolled());
}

#[test]
fn a_named_device_is_never_replaced_by_the_software_tpm() {
    let site = Site::new();
    let tpm = TpmChoice::Device(site.home.path().join("absent"));
    let result = EmbeddedAgent::start(&site.home, Options { tpm, ..site.options("j") });
    assert!(matches!(result, Err(Error::Device(authkey_tpm::Error::Open { .. }))));
    assert_eq!(site.run("j").0.tpm(), &TpmKind::Software);
}

#[test]
fn exposed_or_damaged_state_is_refused() {
    let site = Site::new();
    let (folder, authority) = (site.home.path(), site.home.path().join("authority"));
    let chmod = |path, mode| fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
    assert_eq!(fs::metadata(folder).unwrap().permissions().mode() & 0o777, 0o700);
    chmod(folder, 0o770);
    assert!(matches!(Home::open(folder), Err(Error::Exposed(_, 0o770))));
    chmod(folder, 0o755);
    Home::open(folder).unwrap().authority().unwrap();

    chmod(&authority, 0o640);
    assert!(matches!(site.home.authority(), Err(Error::Exposed(_, 0o640))));
    chmod(&authority, 0o600);
    fs::write(&authority, "AKAU\x02").unwrap();
    assert!(matches!(site.home.authority(), Err(Error::Unreadable(..))));
}
