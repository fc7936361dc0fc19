//! Asks Slurm which jobs it has.

use std::collections::HashSet;
use std::time::Duration;

use authkey_cluster::config::SlurmConfig;
use authkey_cluster::wire::{JobAttempt, JobComponent, JobState};

use super::command;
use crate::interface::Error;

/// None of these fields is text that a user chooses.
const FIELDS: &str = "State:|,JobID:|,HetJobID:|,UserID:|,RestartCnt:|,NodeList:|,Partition:";

/// All jobs, or the components of one.
pub(super) fn list_jobs(slurm: &SlurmConfig, job: Option<u32>) -> Result<Vec<JobComponent>, Error> {
    let mut arguments = vec!["--noheader", "--all", "--local", "--states=all", "--Format", FIELDS];
    let job = job.map(|job| format!("--jobs={job}"));
    arguments.extend(job.as_deref());
    parse_squeue(&command::run(&slurm.squeue, &arguments)?, slurm)
}

/// How long a job has had its nodes.
pub(super) fn time_used(slurm: &SlurmConfig, job: u32) -> Result<Duration, Error> {
    let arguments =
        ["--noheader", "--all", "--local", "--Format=JobID:|,TimeUsed:", &format!("--jobs={job}")];
    let output = command::run(&slurm.squeue, &arguments)?;
    let used = output.lines().find_map(|line| line.strip_prefix(&format!("{job}|")));
    used.and_then(parse_time)
        .ok_or_else(|| Error(format!("squeue gave no running time for job {job}")))
}

/// The partition and the nodes of each of a job's components.
pub fn components_of_job(slurm: &SlurmConfig, job: u32) -> Result<Vec<(String, String)>, Error> {
    let arguments = ["--noheader", "--all", "--local", "--format=%P|%N", &format!("--jobs={job}")];
    let output = command::run(&slurm.squeue, &arguments)?;
    let components = output.lines().filter_map(|line| line.trim().split_once('|'));
    Ok(components.map(|(partition, nodes)| (partition.into(), nodes.into())).collect())
}

/// Reads `[[DAYS-]HOURS:]MINUTES:SECONDS`.
fn parse_time(text: &str) -> Option<Duration> {
    let parts = text.trim().rsplit([':', '-']).zip([1, 60, 60 * 60, 24 * 60 * 60]);
    parts.map(|(digits, unit)| Some(Duration::from_secs(unit) * digits.parse().ok()?)).sum()
}

/// The names are those of `job_state_string` in Slurm's `slurm_protocol_defs.c`.
fn job_state(name: &str, nodes: &str) -> JobState {
    match name {
        "RUNNING" | "CONFIGURING" | "POWER_UP_NODE" | "SUSPENDED" | "STOPPED" | "RESIZING"
        | "SIGNALING"
            if !nodes.is_empty() =>
        {
            JobState::Running(nodes.into())
        }
        "COMPLETING" | "STAGE_OUT" => JobState::Finishing,
        "PENDING" | "REQUEUED" | "REQUEUE_FED" | "REQUEUE_HOLD" | "SPECIAL_EXIT"
        | "RESV_DEL_HOLD" | "COMPLETED" | "CANCELLED" | "FAILED" | "TIMEOUT" | "NODE_FAIL"
        | "PREEMPTED" | "BOOT_FAIL" | "DEADLINE" | "OUT_OF_MEMORY" | "REVOKED" => {
            JobState::NotRunning
        }
        _ => JobState::Unknown,
    }
}

/// Reads squeue's output.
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
        let number = |digits: &str| digits.parse().map_err(|_| unreadable());
        let attempt = JobAttempt { id: number(id)?, run: number(run)? };
        let job = if het_job == "N/A" { attempt.id } else { number(het_job)? };
        let state = job_state(state, nodes);
        components.push(JobComponent {
            job,
            attempt,
            uid: number(uid)?,
            state,
            wants_grants: false,
        });
        // A requeued job may show all the partitions that it was submitted to.
        if slurm.wants_grants(slurm.strictest(partition.split(',')).level) {
            protected.insert(job);
        }
    }
    for component in &mut components {
        component.wants_grants = protected.contains(&component.job);
    }
    Ok(components)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_running_time_is_read_in_each_form() {
        let seconds = ["0:07", "12:00 ", "1:00:01", "2-00:00:03", "INVALID"]
            .map(|text| Some(parse_time(text)?.as_secs()));
        assert_eq!(seconds, [Some(7), Some(720), Some(3601), Some(172_803), None]);
    }

    #[test]
    fn every_job_is_listed_with_its_state_and_whether_it_wants_grants() {
        let slurm =
            SlurmConfig { partitions: Some(vec!["batch".into()]), ..SlurmConfig::default() };
        let text = "\
            RUNNING|7|N/A|5|1|n[1-3]|batch\nPENDING|8|N/A|5|0||batch,plain\nRUNNING|6|N/A|5|0|n1|plain\n\
            CONFIGURING|9|9|5|0|n1|plain\nCONFIGURING|10|9|5|0|n2|batch\nCOMPLETING|4|N/A|5|2|n1|batch\n\
            CANCELLED|3|N/A|5|0|n1|batch\nMIGRATING|2|N/A|5|0|n1|batch\nRUNNING|1|N/A|5|0||batch\n";
        let component = |job, id, run, state, wants_grants| JobComponent {
            job,
            attempt: JobAttempt { id, run },
            uid: 5,
            state,
            wants_grants,
        };
        let on = |nodes: &str| JobState::Running(nodes.into());
        assert_eq!(
            parse_squeue(text, &slurm).unwrap(),
            [
                component(7, 7, 1, on("n[1-3]"), true),
                component(8, 8, 0, JobState::NotRunning, true),
                component(6, 6, 0, on("n1"), false),
                component(9, 9, 0, on("n1"), true),
                component(9, 10, 0, on("n2"), true),
                component(4, 4, 2, JobState::Finishing, true),
                component(3, 3, 0, JobState::NotRunning, true),
                component(2, 2, 0, JobState::Unknown, true),
                component(1, 1, 0, JobState::Unknown, true),
            ]
        );
        for unreadable in ["CLUSTER: x", "RUNNING|7_1|N/A|5|0|n1|batch"] {
            assert!(parse_squeue(&format!("{text}{unreadable}"), &slurm).is_err());
        }
    }
}
