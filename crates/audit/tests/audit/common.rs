use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant, SystemTime};
use std::{env, fs, thread};

use authkey_audit::{
    AuditSink, AuditTrail, ChainHead, Event, Origin, Reader, Record, TrailSettings, VerifyReport,
    verify,
};
use authkey_proto::{Denial, DenyReason};

const CHILD: &str = "AUTHKEY_TEST_FOLDER";

pub fn origin(uid: u32) -> Origin {
    Origin { job: None, uid, node: "n1".into() }
}

pub fn record(event: Event, uid: u32) -> Record {
    Record::new(SystemTime::now(), event, &origin(uid))
}

pub fn allow(pid: u32) -> Record {
    Record { pid: Some(pid), ..record(Event::Allow, 1000) }
}

pub fn denial(uid: u32) -> Record {
    record(Event::Deny, uid).because(Denial::ours(DenyReason::OtherJob))
}

/// Five records to a file.
pub fn small(files: u32) -> TrailSettings {
    TrailSettings { file_size: 2000, files, syslog: None }
}

pub fn open(folder: &Path, settings: TrailSettings) -> AuditTrail {
    AuditTrail::open(folder, origin(0), settings).unwrap()
}

pub fn write(trail: &AuditTrail, pids: impl IntoIterator<Item = u32>) {
    for pid in pids {
        trail.write(allow(pid)).unwrap();
    }
}

pub fn drain(reader: &mut Reader) -> Vec<Record> {
    std::iter::from_fn(|| reader.read().unwrap()).map(|entry| entry.record).collect()
}

pub fn records(folder: &Path) -> Vec<Record> {
    drain(&mut Reader::open(folder, false).unwrap())
}

pub fn pids(records: &[Record]) -> Vec<u32> {
    records.iter().filter_map(|record| record.pid).collect()
}

pub fn total(records: &[Record], event: Event) -> u64 {
    records.iter().filter(|record| record.event == event).map(|record| record.count).sum()
}

/// Oldest first, and the current one last.
pub fn files(folder: &Path) -> Vec<PathBuf> {
    let mut files: Vec<_> =
        fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    files
}

#[track_caller]
pub fn intact(folder: &Path, heads: &[ChainHead]) -> VerifyReport {
    let report = verify(folder, heads).unwrap();
    assert!(report.is_intact(), "{report:#?}");
    report
}

#[track_caller]
pub fn eventually(mut done: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !done() {
        assert!(Instant::now() < deadline, "it never happened");
        thread::sleep(Duration::from_millis(2));
    }
}

/// Runs the calling test again, after `wrapper`, with `folder` as its [`child_folder`].
pub fn rerun_test(wrapper: &[&str], folder: &Path) -> Command {
    let mut command = Command::new(wrapper[0]);
    command.args(&wrapper[1..]).arg(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap()]).env(CHILD, folder);
    command
}

pub fn child_folder() -> Option<PathBuf> {
    env::var_os(CHILD).map(PathBuf::from)
}
