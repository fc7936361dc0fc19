use authkey_audit::{AuditSink, Event, TrailSettings};
use authkey_telemetry::Metrics;
use tempfile::TempDir;

use crate::common::*;

#[test]
fn a_flood_of_denials_is_counted_unprompted_and_hides_no_other_user() {
    let folder = TempDir::new().unwrap();
    let trail = open(folder.path(), TrailSettings::default());
    for _ in 0..5000 {
        trail.write(denial(1)).unwrap();
    }
    let other = denial(2).detailed("the one that matters");
    trail.write(other.clone()).unwrap();
    assert!(records(folder.path()).contains(&other));
    let sample = "\nauthkey_events_total{event=\"deny\",reason=\"other_job\"} 5001\n";
    assert!(Metrics::new(&trail).encode().contains(sample), "{}", Metrics::new(&trail).encode());

    eventually(|| total(&records(folder.path()), Event::Deny) == 5001);
    assert!(intact(folder.path(), &[]).records < 200);
}

#[test]
fn no_flood_rotates_the_evidence_away() {
    use Event::*;
    let folder = TempDir::new().unwrap();
    let trail = open(folder.path(), TrailSettings { file_size: 1 << 20, files: 4, syslog: None });
    let evidence = denial(1);
    trail.write(evidence.clone()).unwrap();
    let events = [Open, Allow, Close, Session, Cut, KeyCreate, KeyAllow, KeyRevoke, Enrol];
    for event in events {
        let record = record(event, 1).detailed("\0".repeat(2000));
        for _ in 0..10_000 {
            trail.write(record.clone()).unwrap();
        }
    }
    drop(trail);
    let records = records(folder.path());
    assert_eq!(records[0], evidence);
    assert_eq!(events.map(|event| total(&records, event)), [10_000; 9]);
    intact(folder.path(), &[]);
}
