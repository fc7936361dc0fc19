//! Asks Slurm which jobs run.

use std::collections::HashSet;
use std::env;
use std::process::{Command, Stdio};

use anyhow::{Result, anyhow, ensure};
use authkey_cluster::config::Slurm;
use authkey_cluster::wire::{Part, Slot};

/// None of these is text that a user chooses.
const FIELDS: &str = "State:|,JobID:|,HetJobID:|,UserID:|,RestartCnt:|,NodeList:|,Partition:";
/// The states in which a job has its nodes.
const RUNNING: [&str; 7] =
    ["RUNNING", "CONFIGURING", "POWER_UP_NODE", "SUSPENDED", "STOPPED", "RESIZING", "SIGNALING"];
/// Its processes may still be saving their work, and its restart count may be the next run's.
const FINISHING: &str = "COMPLETING";

/// The protected jobs, or the components of one.
pub fn parts(slurm: &Slurm, job: Option<u32>) -> Result<Vec<Part>> {
    let mut command = Command::new(&slurm.squeue);
    command.args(["--noheader", "--all", "--local", "--states=all", "--Format", FIELDS]);
    command.args(job.map(|job| format!("--jobs={job}"))).stdin(Stdio::null());
    for (name, _) in
        env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("SQUEUE_"))
    {
        command.env_remove(name);
    }
    let output = command.output().map_err(|error| {
        anyhow!("cannot run {:?}: {error}; set `squeue` under [slurm] to its path", slurm.squeue)
    })?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "squeue failed ({}); check slurmctld", complaint.trim());
    parse(&String::from_utf8_lossy(&output.stdout), slurm)
}

/// One line that makes no sense spoils all, since a job that is left out is ended.
pub(super) fn parse(text: &str, slurm: &Slurm) -> Result<Vec<Part>> {
    let (mut parts, mut protected) = (Vec::new(), HashSet::new());
    for line in text.lines() {
        let odd = || anyhow!("squeue printed {line:?}, which this release can't read");
        let fields: Vec<_> = line.splitn(7, '|').map(str::trim).collect();
        let [state, id, whole, uid, run, nodes, partition] = fields[..] else { return Err(odd()) };
        if state != FINISHING && !RUNNING.contains(&state) {
            continue;
        }
        let number = |digits: &str| digits.parse().map_err(|_| odd());
        let slot = Slot { id: number(id)?, run: number(run)? };
        let job = if whole == "N/A" { slot.id } else { number(whole)? };
        let nodes = (state != FINISHING && !nodes.is_empty()).then(|| nodes.into());
        parts.push(Part { job, slot, uid: number(uid)?, nodes });
        // A requeued job may show all the partitions that it was submitted to.
        protected.extend(partition.split(',').any(|it| slurm.protects(it)).then_some(job));
    }
    parts.retain(|part| protected.contains(&part.job));
    Ok(parts)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn running_jobs_of_protected_partitions_are_listed_whole() {
        let slurm = Slurm { partitions: Some(vec!["batch".into()]), ..Slurm::default() };
        let text = "\
            RUNNING|7|N/A|5|1|n[1-3]|batch\nPENDING|8|N/A|5|0||batch,plain\nRUNNING|6|N/A|5|0|n1|plain\n\
            CONFIGURING|9|9|5|0|n1|plain\nCONFIGURING|10|9|5|0|n2|batch\nCOMPLETING|4|N/A|5|2|n1|batch\n\
            CANCELLED|3|N/A|5|0|n1|batch\n";
        let part = |job, id, run, nodes: Option<&str>| Part {
            job,
            slot: Slot { id, run },
            uid: 5,
            nodes: nodes.map(Into::into),
        };
        assert_eq!(
            parse(text, &slurm).unwrap(),
            [
                part(7, 7, 1, Some("n[1-3]")),
                part(9, 9, 0, Some("n1")),
                part(9, 10, 0, Some("n2")),
                part(4, 4, 2, None)
            ]
        );
        for odd in ["CLUSTER: x", "RUNNING|7_1|N/A|5|0|n1|batch"] {
            assert!(parse(&format!("{text}{odd}"), &slurm).is_err());
        }
    }
}
