//! Audit records, and the files and chains that hold them.

use std::sync::LazyLock;

use authkey_audit::{
    AuditSink, AuditTrail, ChainHead, Entry, Event, Origin, Reader, Record, TrailSettings, ascii,
    verify,
};
use authkey_proto::{Denial, DenyReason};
use aws_lc_rs::digest::{SHA256, digest};

use crate::samples::*;
use crate::{Target, folder_of, scratch_file, texts};

pub const TARGET: Target = Target(&[
    (record, || texts(&records().map(|record| record.to_line()))),
    (growing_file, || texts(&[&CHAIN.0, &format!("<86>authkey[1]: {}", records()[1].to_line())])),
    (chain, || texts(&[CHAIN.0.clone(), CHAIN.0.replacen('\n', "\n\0", 1)])),
    (heads, || vec![serde_json::to_vec(&[&CHAIN.1]).unwrap()]),
    (restart, || texts(&[CHAIN.0.as_str(), &CHAIN.0[..600]])),
]);

/// The lines of a trail, as `docs/audit.md` describes them, and the head of the last.
static CHAIN: LazyLock<(String, ChainHead)> = LazyLock::new(|| {
    let mut lines = String::new();
    let mut head = ChainHead { chain: "c".repeat(32), seq: 0, hash: "0".repeat(64) };
    for record in records() {
        let ChainHead { chain, seq, hash } = &mut head;
        *seq += 1;
        let link = format!(",\"chain\":\"{chain}\",\"seq\":{seq},\"prev\":\"{hash}\"}}\n");
        let line = ascii(record.to_line()).replace("}\n", &link);
        *hash = hex::encode(digest(&SHA256, line.as_bytes()));
        lines += &line;
    }
    (lines, head)
});

fn origin() -> Origin {
    Origin { job: Some(job()), uid: 1000, node: node().to_string() }
}

fn records() -> [Record; 3] {
    let new = |event| Record::new(now(), event, &origin());
    [
        new(Event::Allow).about(&attempt(), shared_key().id()).with_peer(&identity()),
        new(Event::Deny).because(Denial::ours(DenyReason::OtherJob)).detailed("é\x1b\u{1f511}"),
        new(Event::KeyCreate).until(now() + HOUR),
    ]
}

fn record(bytes: &[u8]) -> Option<()> {
    let record = Record::from_line(bytes)?;
    assert_eq!(Record::from_line(ascii(record.to_line()).as_bytes()), Some(record));
    Some(())
}

fn drain(reader: &mut Reader) -> Vec<Record> {
    let check = |Entry { record, json }| {
        assert!(json.bytes().all(|byte| matches!(byte, b' '..=b'~')));
        assert_eq!(Record::from_line(json.as_bytes()).as_ref(), Some(&record));
        record
    };
    std::iter::from_fn(|| reader.read().unwrap()).map(check).collect()
}

/// A follower that sees the file grow gets what a later reader does.
fn growing_file(bytes: &[u8]) -> Option<()> {
    let path = scratch_file("growing/job.jsonl", &bytes[..bytes.len() / 2]);
    let mut follower = Reader::open(folder_of(&path), true).unwrap();
    let mut followed = drain(&mut follower);
    scratch_file("growing/job.jsonl", &[bytes, b"\n"].concat());
    follower.refresh().unwrap();
    followed.extend(drain(&mut follower));
    assert_eq!(drain(&mut Reader::open(&path, false).unwrap()), followed);
    followed.first().map(drop)
}

/// Takes a finished file, a zero and the current file. Under its head, only the true trail passes.
fn chain(bytes: &[u8]) -> Option<()> {
    let mut files = bytes.splitn(2, |byte| *byte == 0);
    let [finished, current] = [(); 2].map(|()| files.next().unwrap_or_default());
    scratch_file("chain/audit.000000000001.jsonl", finished);
    let path = scratch_file("chain/audit.jsonl", current);
    let report = verify(folder_of(&path), std::slice::from_ref(&CHAIN.1)).unwrap();
    for finding in report.problems.iter().chain(&report.notes) {
        assert!(!finding.to_string().contains(char::is_control));
    }
    report
        .is_intact()
        .then(|| assert!([finished, current].concat().starts_with(CHAIN.0.as_bytes())))
}

fn heads(bytes: &[u8]) -> Option<()> {
    let heads: Vec<ChainHead> = serde_json::from_slice(bytes).ok()?;
    let path = scratch_file("heads/audit.jsonl", CHAIN.0.as_bytes());
    let report = verify(folder_of(&path), &heads).unwrap();
    let ours = heads.iter().filter(|head| head.chain == CHAIN.1.chain).count();
    report.is_intact().then(|| assert_eq!(report.heads_matched, ours as u64))
}

/// Whatever a service finds in its trail, its next record can be read.
fn restart(bytes: &[u8]) -> Option<()> {
    let path = scratch_file("restart/audit.jsonl", bytes);
    let [record, ..] = records();
    let trail = AuditTrail::open(folder_of(&path), origin(), TrailSettings::default()).unwrap();
    trail.write(record.clone()).unwrap();
    drop(trail);
    assert_eq!(drain(&mut Reader::open(&path, false).unwrap()).last(), Some(&record));
    Some(())
}
