//! What the oldest and the newest supported Slurm printed for the same jobs and settings.

use std::fs;
use std::path::Path;

use authkey_cluster::config::SlurmConfig;
use authkey_cluster::wire::JobState::{NotRunning, Running};
use authkey_scheduler::slurm::parse_squeue;
use authkey_scheduler::slurm::site::{hides_jobs_from, parse_settings};

fn recorded(file: &str) -> [String; 2] {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures");
    ["slurm-22.05.8", "slurm-26.05.3"]
        .map(|folder| fs::read_to_string(fixtures.join(folder).join(file)).unwrap())
}

#[test]
fn each_releases_jobs_are_read() {
    let slurm = SlurmConfig { partitions: Some(vec!["batch".into()]), ..SlurmConfig::default() };
    for text in recorded("squeue.txt") {
        let mut jobs = parse_squeue(&text, &slurm).unwrap();
        jobs.sort_by_key(|job| job.attempt.id);
        assert!(jobs.iter().all(|job| job.wants_grants));
        assert_eq!(
            Vec::from_iter(jobs.drain(4..).map(|job| (job.job, job.uid, job.state))),
            [
                (5, 20001, NotRunning),
                (6, 20001, Running("n[1-2]".into())),
                (7, 20002, NotRunning),
                (8, 20002, NotRunning),
                (9, 20001, Running("n1".into())),
                (9, 20001, Running("n3".into())),
            ]
        );
    }
}

#[test]
fn each_releases_settings_are_read() {
    for text in recorded("settings.txt") {
        let settings = parse_settings(&text);
        assert!(
            settings
                .contains(&("PrologSlurmctld".into(), "/usr/lib/authkey/slurm/prolog-ctld".into()))
        );
        assert!(!hides_jobs_from(&settings, 1000));
        let private = parse_settings(&text.replace("= none", "= accounts,jobs"));
        assert_eq!(
            [0, 64030, 4030].map(|uid| hides_jobs_from(&private, uid)),
            [false, false, true]
        );
    }
}
