use std::fs;
use std::os::unix::net::UnixDatagram;

use authkey_audit::{AuditSink, Record, TrailSettings};
use authkey_telemetry::Metrics;
use tempfile::TempDir;

use crate::common::*;

#[test]
fn a_copy_is_its_line_and_text_stays_text() {
    let folder = TempDir::new().unwrap();
    let socket = folder.path().join("log");
    let trail = open(folder.path(), TrailSettings { syslog: Some(socket.clone()), ..small(2) });
    let daemon = UnixDatagram::bind(socket).unwrap();
    let text = "\"}\n<0>kernel: \x1b[2J\0\x7f\u{9b}\u{202e}🦀";
    trail.write(denial(1).detailed(text)).unwrap();

    let mut copy = [0; 4096];
    let len = daemon.recv(&mut copy).unwrap();
    assert!(copy[..len].iter().all(|byte| matches!(byte, b' '..=b'~')));
    let line = fs::read_to_string(folder.path().join("audit.jsonl")).unwrap();
    let expected = format!("<84>authkey[{}]: {}", std::process::id(), line.trim_end());
    assert_eq!(String::from_utf8_lossy(&copy[..len]), expected);
    assert_eq!(Record::from_line(line.as_bytes()).unwrap().detail.unwrap(), text);

    trail.write(denial(1).detailed("€".repeat(100_000))).unwrap();
    assert_eq!(records(folder.path())[1].detail, Some("€".repeat(341)));
}

#[test]
fn an_absent_or_stalled_daemon_costs_only_copies() {
    let folder = TempDir::new().unwrap();
    let socket = folder.path().join("log");
    let trail = open(
        folder.path(),
        TrailSettings { syslog: Some(socket.clone()), ..TrailSettings::default() },
    );
    write(&trail, [0]);
    let daemon = UnixDatagram::bind(socket).unwrap();
    write(&trail, 1..20_000);

    daemon.set_nonblocking(true).unwrap();
    let received = std::iter::from_fn(|| daemon.recv(&mut [0; 1]).ok()).count();
    assert!((1..19_999).contains(&received), "{received}");
    let dropped = format!("\nauthkey_audit_syslog_dropped_total {}\n", 20_000 - received);
    assert!(Metrics::new(&trail).encode().contains(&dropped), "{}", Metrics::new(&trail).encode());
    assert_eq!(intact(folder.path(), &[]).records, 20_000);
}
