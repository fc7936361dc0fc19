use std::fs::{self, OpenOptions};
use std::io::Write;
use std::path::Path;

use authkey_audit::Reader;
use tempfile::TempDir;

use crate::common::*;

fn append(path: &Path, text: &str) {
    let mut file = OpenOptions::new().append(true).create(true).open(path).unwrap();
    file.write_all(text.as_bytes()).unwrap();
}

fn new_pids(reader: &mut Reader) -> Vec<u32> {
    reader.refresh().unwrap();
    pids(&drain(reader))
}

#[test]
fn a_follower_gets_each_record_once_however_many_rotations_it_missed() {
    let folder = TempDir::new().unwrap();
    let mut reader = Reader::open(folder.path(), true).unwrap();
    let (trail, mut next) = (open(folder.path(), small(8)), 0);
    for step in [0, 1, 4, 0, 1, 5, 17, 2, 30, 1] {
        write(&trail, next..next + step);
        assert_eq!(new_pids(&mut reader), Vec::from_iter(next..next + step));
        next += step;
    }
    append(&folder.path().join("job.jsonl"), &allow(1000).to_line());
    write(&trail, [next]);
    let mut both = new_pids(&mut reader);
    both.sort();
    assert_eq!((both, new_pids(&mut reader)), (vec![next, 1000], vec![]));
    assert_eq!(reader.take_missed(), 0);
}

#[test]
fn a_follower_that_lags_behind_the_oldest_file_counts_what_it_missed() {
    let folder = TempDir::new().unwrap();
    let trail = open(folder.path(), small(2));
    write(&trail, 0..20);
    let mut reader = Reader::open(folder.path(), true).unwrap();
    assert_ne!(new_pids(&mut reader)[0], 0);
    assert_eq!(reader.take_missed(), 0, "what went before it began was not missed");

    write(&trail, 20..100);
    let received = new_pids(&mut reader).len() as u64;
    assert!(received < 40, "{received}");
    assert_eq!([reader.take_missed(), reader.take_missed()], [80 - received, 0]);
}

#[test]
fn a_skipped_line_at_the_edge_of_a_file_is_not_also_missed() {
    let folder = TempDir::new().unwrap();
    write(&open(folder.path(), small(16)), 0..30);
    let (files, all) = (files(folder.path()), records(folder.path()).len() as u64);
    let text = |file| fs::read_to_string(file).unwrap();
    let lines = |file| text(file).lines().count() as u64;
    let counts = || {
        let mut reader = Reader::open(folder.path(), false).unwrap();
        [drain(&mut reader).len() as u64, reader.take_skipped(), reader.take_missed()]
    };

    let (skipped, missed) = (lines(&files[1]), lines(&files[3]));
    fs::write(&files[1], text(&files[1]).replace(r#""allow""#, r#""later""#)).unwrap();
    assert_eq!(counts(), [all - skipped, skipped, 0]);
    fs::remove_file(&files[3]).unwrap();
    assert_eq!(counts(), [all - skipped - missed, skipped, missed]);
}

#[test]
fn a_follower_waits_for_half_a_line_and_survives_logrotate() {
    for whole_folder in [false, true] {
        let folder = TempDir::new().unwrap();
        let (file, line) = (folder.path().join("job.jsonl"), |pid| allow(pid).to_line());
        let second = line(2);
        append(&file, &(line(1) + &second[..40]));
        let mut reader =
            Reader::open(if whole_folder { folder.path() } else { &file }, true).unwrap();
        assert_eq!(pids(&drain(&mut reader)), [1]);
        append(&file, &second[40..]);
        assert_eq!(new_pids(&mut reader), [2]);
        fs::write(&file, line(3)).unwrap();
        assert_eq!(new_pids(&mut reader), [3]);
        fs::rename(&file, folder.path().join("job.old")).unwrap();
        assert_eq!(new_pids(&mut reader), [0; 0]);
        append(&file, &line(4));
        assert_eq!((new_pids(&mut reader), reader.take_skipped()), (vec![4], 0));
    }
}
