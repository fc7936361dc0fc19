//! Each test runs again in namespaces of its own, where it can mount a small file system.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::process::Command;

use authkey_audit::{AuditFile, AuditSink, Event, Reader, TrailHealth, TrailSettings};
use authkey_telemetry::Metrics;
use tempfile::TempDir;

use crate::common::*;

fn on_small_disk(test: impl FnOnce(&Path)) {
    if let Some(disk) = child_folder() {
        let mount = ["-t", "tmpfs", "-o", "size=1m,nr_inodes=16", "tmpfs"];
        assert!(Command::new("mount").args(mount).arg(&disk).status().unwrap().success());
        return test(&disk);
    }
    let disk = TempDir::new().unwrap();
    let output =
        rerun_test(&["unshare", "--map-root-user", "--mount"], disk.path()).output().unwrap();
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && said.contains("1 passed"), "{said}");
}

fn fill(disk: &Path) {
    let error = fs::write(disk.join("filler"), vec![1; 2 << 20]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::StorageFull);
}

#[test]
fn what_cannot_be_written_is_refused_copied_to_syslog_and_recorded_as_a_gap() {
    on_small_disk(|disk| {
        let (folder, socket) = (disk.join("trail"), disk.join("log"));
        let syslog = UnixDatagram::bind(&socket).unwrap();
        let trail =
            open(&folder, TrailSettings { syslog: Some(socket), ..TrailSettings::default() });
        let write_and_receive_copy = |pid| {
            let (written, mut copy) = (trail.write(allow(pid)), [0; 4096]);
            let len = syslog.recv(&mut copy).unwrap();
            assert!(String::from_utf8_lossy(&copy[..len]).contains(&format!("\"pid\":{pid},")));
            written.map_err(|error| error.kind())
        };
        write_and_receive_copy(0).unwrap();
        fill(disk);
        // The file's last page has room for a few more.
        let outcomes: Vec<_> = (1..300).map(write_and_receive_copy).collect();
        let lost =
            outcomes.iter().filter(|outcome| **outcome == Err(ErrorKind::StorageFull)).count()
                as u64;
        assert!(lost > 100 && outcomes[298].is_err());
        assert_eq!(trail.health().lost, lost);
        assert!(trail.health().failing.unwrap().contains("make room"));
        let metrics = Metrics::new(&trail).encode();
        assert!(metrics.contains(&format!("\nauthkey_audit_lost_total {lost}\n")), "{metrics}");
        assert!(metrics.contains("\nauthkey_audit_failing 1\n"), "{metrics}");
        let head = [trail.head().unwrap()];
        let report = intact(&folder, &head);
        assert_eq!((report.records, report.notes), (300 - lost, vec![]));

        fs::remove_file(disk.join("filler")).unwrap();
        eventually(|| trail.health() == TrailHealth { failing: None, lost });
        write(&trail, [300]);
        intact(&folder, &head);
        let records = records(&folder);
        assert_eq!(total(&records, Event::AuditGap), lost);
        assert_eq!(total(&records, Event::Allow), 301 - lost);
    });
}

#[test]
fn a_trail_opens_without_room_even_for_its_folder() {
    on_small_disk(|disk| {
        fill(disk);
        assert!((0..16).any(|name| fs::write(disk.join(name.to_string()), "").is_err()));
        let folder = disk.join("trail");
        let trail = open(&folder, small(2));
        assert!(trail.health().failing.is_some() && trail.head().is_none());
        // More than the allowance: what would be counted is refused too.
        assert!((0..2000).all(|pid| trail.write(allow(pid)).is_err()));

        for file in &files(disk) {
            fs::remove_file(file).unwrap();
        }
        write(&trail, [1]);
        trail.flush();
        intact(&folder, &[trail.head().unwrap()]);
        let records = records(&folder);
        assert_eq!((total(&records, Event::AuditGap), total(&records, Event::Allow)), (2000, 1));
    });
}

#[test]
fn a_plain_file_later_gets_the_denials_and_a_gap_for_the_rest() {
    on_small_disk(|disk| {
        let path = disk.join("job.jsonl");
        let file = AuditFile::open(&path).unwrap();
        file.write(allow(0)).unwrap();
        assert_eq!(file.deadline(), None);
        fill(disk);
        // The file's last page has room for a few more.
        let lost = (1..50).filter(|pid| file.write(allow(*pid)).is_err()).count() as u64;
        assert!(lost > 0);
        // These are more than the burst of denials, and from more users than are counted apart.
        for uid in 0..300 {
            let _ = file.write(denial(uid));
        }
        file.write(record(Event::Cut, 1)).unwrap_err();
        file.flush().unwrap_err();

        fs::remove_file(disk.join("filler")).unwrap();
        eventually(|| file.flush_due().is_ok() && file.deadline().is_none());
        let records = records(&path);
        let totals = [Event::Allow, Event::AuditGap, Event::Deny, Event::Cut];
        assert_eq!(totals.map(|event| total(&records, event)), [50 - lost, lost, 300, 1]);
    });
}

#[test]
fn half_a_line_does_not_spoil_another_writers_record() {
    on_small_disk(|disk| {
        let path = disk.join("job.jsonl");
        let [first, second] = [(); 2].map(|()| AuditFile::open(&path).unwrap());
        first.write(allow(0)).unwrap();
        fill(disk);
        let refused = (1..).find(|pid| first.write(allow(*pid)).is_err()).unwrap();
        assert!(!fs::read(&path).unwrap().ends_with(b"\n"));

        fs::remove_file(disk.join("filler")).unwrap();
        second.write(allow(1000)).unwrap();
        first.write(allow(1001)).unwrap();
        let mut reader = Reader::open(&path, false).unwrap();
        assert_eq!(pids(&drain(&mut reader)), Vec::from_iter((0..refused).chain([1000, 1001])));
        assert_eq!(reader.take_skipped(), 0);
    });
}
