use std::fs::{self, OpenOptions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use authkey_audit::{AuditSink, AuditTrail, Event, Record, TrailSettings, verify};
use tempfile::TempDir;

use crate::common::*;

#[test]
fn one_chain_runs_through_rotations_and_restarts() {
    let parent = TempDir::new().unwrap();
    let (folder, mut heads) = (parent.path().join("trail"), Vec::new());
    for pid in 1..=23 {
        let trail = open(&folder, small(3));
        assert_eq!(trail.head().as_ref(), heads.last());
        write(&trail, [pid]);
        heads.extend(trail.head());
    }
    let report = intact(&folder, &heads);
    assert_eq!((report.files, report.first, report.heads_matched), (3, Some(11), 13));
    assert_eq!(pids(&records(&folder)), Vec::from_iter(11..=23));
    let mode = |path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    assert_eq!(files(&folder).into_iter().map(mode).collect::<Vec<_>>(), [0o600; 3]);
    assert_eq!(mode(folder), 0o700);
}

#[test]
fn a_folder_has_one_writer() {
    let folder = TempDir::new().unwrap();
    let try_open = || AuditTrail::open(folder.path(), origin(0), TrailSettings::default());
    let first = try_open().unwrap();
    assert_eq!(try_open().unwrap_err().kind(), ErrorKind::ResourceBusy);
    drop(first);
    try_open().unwrap();
}

#[test]
fn a_torn_line_becomes_a_gap() {
    for torn in [&b"{\"v\":1,\"ti"[..], &[0; 300_000]] {
        let folder = TempDir::new().unwrap();
        write(&open(folder.path(), small(3)), 1..=2);
        let file = OpenOptions::new().append(true).open(folder.path().join("audit.jsonl"));
        file.unwrap().write_all(torn).unwrap();
        assert_eq!(intact(folder.path(), &[]).notes.len(), 1);

        write(&open(folder.path(), small(3)), [3]);
        assert_eq!(intact(folder.path(), &[]).notes, []);
        let records = records(folder.path());
        assert_eq!((pids(&records), total(&records, Event::AuditGap)), (vec![1, 2, 3], 1));
    }
}

#[test]
fn half_a_rotation_is_finished() {
    for created in [false, true] {
        let folder = TempDir::new().unwrap();
        let current = folder.path().join("audit.jsonl");
        write(&open(folder.path(), small(1)), 1..=5);
        fs::rename(&current, folder.path().join("audit.000000000001.jsonl")).unwrap();
        if created {
            fs::write(&current, "").unwrap();
        }
        let head = intact(folder.path(), &[]).last.unwrap();
        write(&open(folder.path(), small(1)), [6]);
        assert_eq!(intact(folder.path(), &[head]).records, 6);
    }
}

#[test]
fn a_file_removed_or_emptied_under_the_writer_is_replaced_and_missed() {
    for remove in [false, true] {
        let folder = TempDir::new().unwrap();
        let (trail, current) = (open(folder.path(), small(3)), folder.path().join("audit.jsonl"));
        write(&trail, 1..=7);
        if remove { fs::remove_file(current) } else { fs::write(current, "") }.unwrap();
        write(&trail, [8]);
        assert_eq!(pids(&records(folder.path())), [1, 2, 3, 4, 5, 8]);
        let problems = verify(folder.path(), &[]).unwrap().problems;
        assert_eq!(problems[0].what, "records 6 to 7 are missing before this line");
    }
}

#[test]
fn a_writer_can_be_verified_at_work_and_killed_at_any_point() {
    if let Some(folder) = child_folder() {
        let trail = open(&folder, small(u32::MAX));
        // It ends by itself if the test fails before killing it.
        for uid in 0..100_000 {
            trail.write(Record { uid: uid % 100, ..allow(uid) }).unwrap();
        }
        return;
    }
    let folder = TempDir::new().unwrap();
    let mut heads = Vec::new();
    for _ in 0..20 {
        let mut writer = rerun_test(&["env"], folder.path()).stdout(Stdio::null()).spawn().unwrap();
        let before = intact(folder.path(), &heads).records;
        eventually(|| intact(folder.path(), &heads).records > before);
        writer.kill().unwrap();
        writer.wait().unwrap();
        heads.extend(intact(folder.path(), &heads).last);
    }
    assert_eq!(intact(folder.path(), &heads).heads_matched, 20);
}
