use std::fs;
use std::path::Path;

use authkey_audit::{ChainHead, verify};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::common::*;

const SECOND: &str = "audit.000000000006.jsonl";

/// Records 1 to 18 in four files, and the heads at 8 and 18.
fn trail() -> (TempDir, Vec<ChainHead>) {
    let folder = TempDir::new().unwrap();
    let trail = open(folder.path(), small(8));
    let heads = [1..=8, 9..=18].map(|pids| {
        write(&trail, pids);
        trail.head().unwrap()
    });
    let report = intact(folder.path(), &heads);
    assert_eq!((report.files, report.records, report.heads_matched), (4, 18, 2));
    assert_eq!((report.vouched, report.notes), (Some(18), vec![]));
    (folder, heads.into())
}

fn edit(file: &Path, change: impl FnOnce(&mut Vec<String>)) {
    let text = fs::read_to_string(file).unwrap();
    let mut lines = text.split_inclusive('\n').map(String::from).collect();
    change(&mut lines);
    fs::write(file, lines.concat()).unwrap();
}

#[track_caller]
fn assert_problem(folder: &TempDir, heads: &[ChainHead], start: &str) {
    let report = verify(folder.path(), heads).unwrap();
    let first = report.problems.first().map(ToString::to_string).unwrap_or_default();
    assert!(!report.is_intact() && first.starts_with(start), "{report:#?}");
}

#[test]
fn a_change_to_a_line_is_named_by_file_and_line() {
    type Change = fn(&mut Vec<String>);
    let changes: [(Change, &str); 10] = [
        (|lines| lines[1] = lines[1].replace("allow", "close"), "2: this line was changed"),
        (|lines| lines[4] = lines[4].replace('{', "{ "), "5: this line was changed"),
        (|lines| lines[0] = lines[0].replace('\n', "\r\n"), "1: this line was changed"),
        (|lines| drop(lines.remove(2)), "3: record 8 is missing"),
        (|lines| lines.insert(2, lines[1].clone()), "3: record 7 follows record 7"),
        (|lines| lines.insert(2, allow(1).to_line()), "3: this line is damaged, or was inserted"),
        (|lines| lines.insert(2, "\n".into()), "3: this line is damaged"),
        (|lines| lines[2].insert_str(0, &" ".repeat(100_000)), "3: this line is damaged"),
        (|lines| lines.push("{".into()), "6: this line is damaged"),
        (|lines| lines.swap(1, 2), "2: record 7 is missing"),
    ];
    for (change, finding) in changes {
        let (folder, _) = trail();
        edit(&folder.path().join(SECOND), change);
        assert_problem(&folder, &[], &format!("{SECOND}, line {finding}"));
    }
}

#[test]
fn a_missing_file_or_start_is_found() {
    let (folder, _) = trail();
    fs::remove_file(folder.path().join(SECOND)).unwrap();
    assert_problem(&folder, &[], "audit.000000000011.jsonl, line 1: records 6 to 10 are missing");

    let (folder, _) = trail();
    let files = files(folder.path());
    edit(&files[0], |lines| drop(lines.remove(0)));
    assert_problem(&folder, &[], "audit.000000000001.jsonl, line 1: record 1 is missing");
    for file in &files[..3] {
        fs::remove_file(file).unwrap();
    }
    assert_problem(&folder, &[], "audit.jsonl, line 1: records 1 to 15 are missing");
}

#[test]
fn only_heads_show_a_lost_end() {
    let (folder, heads) = trail();
    edit(&folder.path().join("audit.jsonl"), |lines| lines.truncate(1));
    intact(folder.path(), &heads[..1]);
    assert_problem(&folder, &heads, "audit.jsonl, line 1: the trail ends at record 16");

    write(&open(folder.path(), small(8)), 1..=3);
    intact(folder.path(), &[]);
    assert_problem(&folder, &heads, "audit.jsonl, line 3: this line is not the one in its head");

    for file in &files(folder.path()) {
        fs::remove_file(file).unwrap();
    }
    assert_problem(&folder, &heads, "the trail is empty");
}

#[test]
fn only_heads_show_a_recomputed_chain() {
    let (folder, heads) = trail();
    let mut prev = "0".repeat(64);
    for file in files(folder.path()) {
        edit(&file, |lines| {
            for line in lines {
                let (fields, _) = line.split_once(r#""prev""#).unwrap();
                let fields = fields.replace(r#""pid":2,"#, r#""pid":99,"#);
                *line = format!("{fields}\"prev\":\"{prev}\"}}\n");
                prev = hex::encode(Sha256::digest(line.as_bytes()));
            }
        });
    }
    intact(folder.path(), &[]);
    assert_problem(&folder, &heads, &format!("{SECOND}, line 3: this line is not the one"));
}

#[test]
fn heads_that_cannot_be_checked_are_reported() {
    let ((folder, ours), (_, theirs)) = (trail(), trail());
    let report = intact(folder.path(), &[theirs.clone(), ours.clone()].concat());
    assert!(report.notes[0].what.contains(&theirs[0].chain), "{report:#?}");
    assert_problem(&folder, &[ours.clone(), theirs].concat(), "the newest head is of another");

    write(&open(folder.path(), small(3)), 19..=21);
    let report = intact(folder.path(), &ours);
    assert_eq!((report.first, report.heads_matched), (Some(11), 1));
    assert_eq!(report.notes[0].what, "heads from before record 11, the oldest one kept: 1");

    let good = &ours[1];
    for bad in [
        ChainHead { seq: 0, ..good.clone() },
        ChainHead { seq: u64::MAX, ..good.clone() },
        ChainHead { chain: "\x1b".repeat(32), ..good.clone() },
        ChainHead { hash: good.hash[1..].into(), ..good.clone() },
    ] {
        assert_problem(&folder, &[bad], "head 1 of those given is malformed");
    }
}

#[test]
fn a_file_beside_the_trail_is_named() {
    let (folder, heads) = trail();
    fs::write(folder.path().join("\x1b.jsonl"), allow(99).to_line()).unwrap();
    assert!(pids(&records(folder.path())).contains(&99));
    let notes = intact(folder.path(), &heads).notes;
    assert!(notes[0].what.starts_with(r#""\u{1b}.jsonl" is no part of the trail"#), "{notes:?}");
}

#[test]
fn a_report_is_bounded() {
    let (folder, _) = trail();
    edit(&folder.path().join(SECOND), |lines| lines.push("x\n".repeat(1000)));
    let report = verify(folder.path(), &[]).unwrap();
    assert_eq!((report.problems.len(), report.more_problems), (100, 900));
}
