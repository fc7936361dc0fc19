//! The life of the software TPM.

mod common;

use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use authkey_tpm::{Error, KeySeed, Swtpm, SwtpmState, Tpm};
use common::TestTpm;

fn running(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

#[track_caller]
fn wait_until(what: &str, condition: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn it_is_private_and_stops_on_drop() {
    let instance = TestTpm::start(0);
    instance.open().preferred_ek().unwrap();
    let pid = instance.swtpm.id();
    assert_eq!(fs::metadata(instance.swtpm.device()).unwrap().permissions().mode() & 0o777, 0o600);
    for fd in fs::read_dir(format!("/proc/{pid}/fd")).unwrap() {
        let target = fs::read_link(fd.unwrap().path()).unwrap();
        assert!(!target.to_string_lossy().starts_with("socket:"));
    }
    assert!(running(pid));
    drop(instance);
    assert!(!running(pid));
}

/// The parent is this test run again, as a session leader without a terminal.
#[test]
fn it_dies_with_its_parent_but_not_the_reverse() {
    const NAME: &str = "it_dies_with_its_parent_but_not_the_reverse";
    if env::var_os(NAME).is_some() {
        TestTpm::start(0).open().preferred_ek().unwrap();
        let instance = TestTpm::start(0);
        let _open = instance.open();
        eprintln!("{}", instance.swtpm.id());
        return thread::sleep(Duration::from_secs(60));
    }
    drop(TestTpm::start(0));
    let scratch = tempfile::tempdir().unwrap();
    let mut parent = Command::new("setsid")
        .arg(env::current_exe().unwrap())
        .args(["--exact", NAME, "--nocapture"])
        .env(NAME, "parent")
        .env("TMPDIR", scratch.path())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let line = BufReader::new(parent.stderr.take().unwrap()).lines().next();
    let pid = line.expect("the parent survives its first TPM").unwrap().parse().unwrap();
    assert!(running(pid));
    parent.kill().unwrap();
    parent.wait().unwrap();
    wait_until("swtpm exits", || !running(pid));
}

/// The parent is this test run again.
#[test]
fn a_killed_first_run_leaves_nothing_running_or_in_the_way() {
    const NAME: &str = "a_killed_first_run_leaves_nothing_running_or_in_the_way";
    if let Some(dir) = env::var_os(NAME) {
        SwtpmState::open(dir.as_ref()).unwrap();
        return thread::sleep(Duration::from_secs(60));
    }
    let scratch = tempfile::tempdir().unwrap();
    let dir = scratch.path().join("tpm");
    let mut parent = Command::new(env::current_exe().unwrap())
        .args(["--exact", NAME])
        .env(NAME, &dir)
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    let tools = || {
        let all = fs::read_dir("/proc").unwrap().flatten();
        let cwds = all.filter_map(|process| fs::read_link(process.path().join("cwd")).ok());
        cwds.filter(|cwd| cwd.starts_with(scratch.path())).count()
    };
    wait_until("swtpm_setup starts its swtpm", || tools() >= 2);
    parent.kill().unwrap();
    parent.wait().unwrap();
    Swtpm::start(&SwtpmState::open(&dir).unwrap()).unwrap();
    wait_until("the orphans exit", || tools() == 0);
}

#[test]
fn an_awkward_path_and_an_interrupted_first_run_do_no_harm() {
    let scratch = tempfile::tempdir().unwrap();
    let parent = scratch.path().join("a, b=$c".repeat(30)).join("d".repeat(200));
    let leftover = parent.join(".unfinished-swtpm-x");
    fs::create_dir_all(leftover.join("ca")).unwrap();
    let in_use = parent.join(".unfinished-swtpm-y");
    fs::create_dir(&in_use).unwrap();
    let lock = fs::File::create(in_use.join("setup.lock")).unwrap();
    rustix::fs::flock(&lock, rustix::fs::FlockOperation::LockExclusive).unwrap();
    let swtpm = Swtpm::start(&SwtpmState::open(&parent.join("tpm")).unwrap()).unwrap();
    fs::remove_dir_all(in_use).expect("a folder that a tool still uses is left alone");
    Tpm::open(swtpm.device()).unwrap().node_key(&KeySeed::generate().unwrap()).unwrap();
    assert_eq!(fs::read_dir(parent).unwrap().count(), 1);
}

#[test]
fn state_that_is_in_use_is_an_error_at_once() {
    let instance = TestTpm::start(0);
    let started = Instant::now();
    assert!(matches!(Swtpm::start(&instance.state), Err(Error::Swtpm { .. })));
    assert!(started.elapsed() < Duration::from_secs(5));
}

#[test]
fn only_a_device_is_opened() {
    let instance = TestTpm::start(0);
    Tpm::open(instance.swtpm.device()).unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    assert!(matches!(Tpm::open(file.path()), Err(Error::NotADevice(_))));
    assert!(matches!(Tpm::open(&file.path().join("absent")), Err(Error::Open { .. })));
}
