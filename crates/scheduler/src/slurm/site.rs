//! Slurm's partitions, nodes and settings.

use authkey_cluster::config::SlurmConfig;

use super::command;
use crate::interface::Error;

#[derive(Debug, Default, PartialEq)]
pub struct Node {
    pub partitions: Vec<String>,
    /// Why it is drained or down.
    pub reason: Option<String>,
    /// Whether someone has asked Slurm to reboot it, which may drain it too.
    pub awaits_reboot: bool,
}

fn run(slurm: &SlurmConfig, program: &str, arguments: &[&str]) -> Result<String, Error> {
    command::run(&slurm.squeue.with_file_name(program), arguments)
}

pub fn partitions(slurm: &SlurmConfig) -> Result<Vec<String>, Error> {
    let output = run(slurm, "sinfo", &["--noheader", "--all", "--local", "--format=%R"])?;
    Ok(output.split_whitespace().map(Into::into).collect())
}

pub fn node(slurm: &SlurmConfig, name: &str) -> Result<Node, Error> {
    let nodes = format!("--nodes={name}");
    let arguments = ["--noheader", "--all", "--local", "--Node", &nodes, "--format=%R|%T|%E"];
    Ok(parse_node(&run(slurm, "sinfo", &arguments)?))
}

/// There is a line for each of the node's partitions. The marks on a state are those in `man sinfo`.
fn parse_node(output: &str) -> Node {
    let mut node = Node::default();
    for line in output.lines() {
        if let [partition, state, reason] = line.splitn(3, '|').collect::<Vec<_>>()[..] {
            node.partitions.push(partition.into());
            node.awaits_reboot = state.contains(['@', '^']) || state.starts_with("reboot");
            node.reason = Some(reason.trim().into()).filter(|reason| reason != "none");
        }
    }
    node
}

pub fn drain(slurm: &SlurmConfig, node: &str, reason: &str) -> Result<(), Error> {
    let (node, reason) = (format!("NodeName={node}"), format!("Reason={reason}"));
    run(slurm, "scontrol", &["update", &node, "State=DRAIN", &reason]).map(drop)
}

/// Unlike `RESUME`, this leaves a node that is down as it is.
pub fn undrain(slurm: &SlurmConfig, node: &str) -> Result<(), Error> {
    run(slurm, "scontrol", &["update", &format!("NodeName={node}"), "State=UNDRAIN"]).map(drop)
}

pub(super) fn requeue(slurm: &SlurmConfig, job: u32, hold: bool) -> Result<(), Error> {
    let verb = if hold { "requeuehold" } else { "requeue" };
    run(slurm, "scontrol", &[verb, &job.to_string()]).map(drop)
}

/// Kills a numbered step on all its nodes.
pub fn kill_step(slurm: &SlurmConfig, job: u32, step: u32) -> Result<(), Error> {
    run(slurm, "scancel", &["--signal=KILL", &format!("{job}.{step}")]).map(drop)
}

/// The names and values of slurmctld's settings. A hook that is set several times has each value.
pub fn settings(slurm: &SlurmConfig) -> Result<Vec<(String, String)>, Error> {
    Ok(parse_settings(&run(slurm, "scontrol", &["show", "config"])?))
}

pub fn parse_settings(output: &str) -> Vec<(String, String)> {
    let setting = |line: &str| {
        let (name, value) = line.split_once('=')?;
        Some((name.split('[').next()?.trim().into(), value.trim().into()))
    };
    output.lines().filter_map(setting).filter(|(_, value)| value != "(null)").collect()
}

/// Whether Slurm with these [`settings`] would deny to `uid` that it has other users' jobs.
pub fn hides_jobs_from(settings: &[(String, String)], uid: u32) -> bool {
    let value = |name| settings.iter().find(|(key, _)| key == name).map_or("", |(_, value)| value);
    let is_trusted = uid == 0 || value("SlurmUser").ends_with(&format!("({uid})"));
    !is_trusted && value("PrivateData").split(',').any(|kind| kind == "jobs")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nodes_reason_is_read_whole() {
        let node =
            parse_node("batch|draining@|fan | see ticket\nplain|draining@|fan | see ticket\n");
        assert_eq!(node.partitions, ["batch", "plain"]);
        assert_eq!((node.reason.as_deref(), node.awaits_reboot), (Some("fan | see ticket"), true));
        assert_eq!(
            parse_node("batch|idle|none\n"),
            Node { partitions: vec!["batch".into()], ..Node::default() }
        );
    }
}
