//! Records that version 0.1.0 wrote. The fixtures are never written again.

use std::fs;

use authkey_audit::{ChainHead, Event, Record, TrailSettings};
use tempfile::TempDir;

use crate::common::*;

#[test]
fn a_stored_file_loses_no_field() {
    let text = include_str!("../fixtures/user.jsonl");
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("user.jsonl"), text).unwrap();
    assert_eq!(records(folder.path()).iter().map(Record::to_line).collect::<String>(), text);
}

#[test]
fn a_stored_trail_verifies_and_continues() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("audit.jsonl"), include_str!("../fixtures/trail.jsonl")).unwrap();
    let head = ChainHead {
        chain: "8ea3dc6a45f3fae590e4bec953b5a091".into(),
        seq: 5,
        hash: "ee7bc167a121b9421a4c3bb653c1ae1a5b87ff0bcc3ea03afd9c5c7d7d5bae24".into(),
    };
    write(&open(folder.path(), TrailSettings::default()), [1]);
    let report = intact(folder.path(), &[head]);
    assert_eq!((report.records, report.heads_matched), (6, 1));
    let events: Vec<_> = records(folder.path()).iter().map(|record| record.event).collect();
    use Event::{Admin, Allow, NodeRevoke, Start};
    assert_eq!(events, [Admin, Start, Admin, Admin, NodeRevoke, Allow]);
}

#[test]
fn every_stored_event_name_is_still_read() {
    let names = "open allow deny session tpm_sign cut key_create key_allow key_revoke job_revoke close \
                 job_start job_end unprotected enrol node_revoke admin start audit_gap path_open \
                 path_close drop key_use";
    for name in names.split(' ') {
        let line = allow(1).to_line().replace("\"allow\"", &format!("{name:?}"));
        assert_eq!(Record::from_line(line.as_bytes()).expect(name).to_line(), line);
    }
}
