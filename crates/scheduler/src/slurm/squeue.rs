//! Asks Slurm which jobs run.

use std::collections::HashSet;
use std::env;
use std::process::Command;
use std::time::Duration;

use authkey_cluster::config::SlurmConfig;
use authkey_cluster::wire::{JobAttempt, JobComponent};
use authkey_process::{Limits, Outcome};

use crate::interface::Error;

/// None of these fields is text that a user chooses.
const FIELDS: &str = "State:|,JobID:|,HetJobID:|,UserID:|,RestartCnt:|,NodeList:|,Partition:";
/// The states in which a job has its nodes.
const RUNNING: [&str; 7] =
    ["RUNNING", "CONFIGURING", "POWER_UP_NODE", "SUSPENDED", "STOPPED", "RESIZING", "SIGNALING"];
/// Such a job's processes may still be saving their work, and its restart count may be the next run's.
const COMPLETING: &str = "COMPLETING";

/// The limits are far longer than squeue waits for slurmctld, and far above the output for a
/// million jobs.
const LIMITS: Limits = Limits { total: Duration::from_secs(120), idle: None, output: 256 << 20 };

/// The protected jobs, or the components of one.
pub(super) fn list_jobs(slurm: &SlurmConfig, job: Option<u32>) -> Result<Vec<JobComponent>, Error> {
    let mut command = Command::new(&slurm.squeue);
    command.args(["--noheader", "--all", "--local", "--states=all", "--Format", FIELDS]);
    command.args(job.map(|job| format!("--jobs={job}")));
    for (name, _) in env::vars_os() {
        if name.to_string_lossy().starts_with("SQUEUE_") {
            command.env_remove(name);
        }
    }
    let output = authkey_process::run(&mut command, b"", LIMITS, || false).map_err(|error| {
        Error(format!(
            "cannot run {:?}: {error}; set `squeue` under [slurm] to its path",
            slurm.squeue
        ))
    })?;
    let why = match output.outcome {
        Outcome::Exited(status) if status.success() => return parse_squeue(&output.stdout, slurm),
        Outcome::Exited(_) => output.stderr.trim().to_owned(),
        Outcome::TimedOut => format!("no answer in {} s", LIMITS.total.as_secs()),
        Outcome::TooMuchOutput => format!("it printed more than {} MiB", LIMITS.output >> 20),
    };
    Err(Error(format!("squeue failed ({why}); check slurmctld")))
}

/// Reads squeue's output. One unreadable line is an error, since a job that is left out is ended.
pub fn parse_squeue(text: &str, slurm: &SlurmConfig) -> Result<Vec<JobComponent>, Error> {
    let mut components = Vec::new();
    let mut protected = HashSet::new();
    for line in text.lines() {
        let unreadable =
            || Error(format!("squeue printed {line:?}, which this release can't read"));
        let fields: Vec<_> = line.splitn(7, '|').map(str::trim).collect();
        let [state, id, het_job, uid, run, nodes, partition] = fields[..] else {
            return Err(unreadable());
        };
        if state != COMPLETING && !RUNNING.contains(&state) {
            continue;
        }
        let number = |digits: &str| digits.parse().map_err(|_| unreadable());
        let attempt = JobAttempt { id: number(id)?, run: number(run)? };
        let job = if het_job == "N/A" { attempt.id } else { number(het_job)? };
        let nodes = (state != COMPLETING && !nodes.is_empty()).then(|| nodes.into());
        components.push(JobComponent { job, attempt, uid: number(uid)?, nodes });
        // A requeued job may show all the partitions that it was submitted to.
        if partition.split(',').any(|name| slurm.protects(name)) {
            protected.insert(job);
        }
    }
    components.retain(|component| protected.contains(&component.job));
    Ok(components)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn running_jobs_of_protected_partitions_are_listed_whole() {
        let slurm =
            SlurmConfig { partitions: Some(vec!["batch".into()]), ..SlurmConfig::default() };
        let text = "\
            RUNNING|7|N/A|5|1|n[1-3]|batch\nPENDING|8|N/A|5|0||batch,plain\nRUNNING|6|N/A|5|0|n1|plain\n\
            CONFIGURING|9|9|5|0|n1|plain\nCONFIGURING|10|9|5|0|n2|batch\nCOMPLETING|4|N/A|5|2|n1|batch\n\
            CANCELLED|3|N/A|5|0|n1|batch\n";
        let component = |job, id, run, nodes: Option<&str>| JobComponent {
            job,
            attempt: JobAttempt { id, run },
            uid: 5,
            nodes: nodes.map(Into::into),
        };
        assert_eq!(
            parse_squeue(text, &slurm).unwrap(),
            [
                component(7, 7, 1, Some("n[1-3]")),
                component(9, 9, 0, Some("n1")),
                component(9, 10, 0, Some("n2")),
                component(4, 4, 2, None)
            ]
        );
        for unreadable in ["CLUSTER: x", "RUNNING|7_1|N/A|5|0|n1|batch"] {
            assert!(parse_squeue(&format!("{text}{unreadable}"), &slurm).is_err());
        }
    }
}
