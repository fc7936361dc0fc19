//! The health check. It drains a node that can't serve jobs, and resumes only a node that it has drained.

use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::Result;
use authkey_cluster::config::Level;
use authkey_io::file_lock::{self, FileLock};
use authkey_proto::text::one_line;
use authkey_scheduler::notes::{self, FOLDER};
use authkey_scheduler::slurm::site;

use super::job_file;
use super::variables::slurm_var;
use crate::admin::ConfigArg;
use crate::agent;
use crate::output::say;

/// A reason that starts with this is ours.
const PREFIX: &str = "authkey: ";
/// A problem must last this long, which outlasts a restart of the agent.
const CONFIRM_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
const MAX_REASON_CHARS: usize = 300;

/// With `resume`, the node counts as healthy.
pub fn run(config_arg: &ConfigArg, resume: bool) -> Result<()> {
    let config = &config_arg.load(&[]).unwrap_or_default();
    notes::create_folder(FOLDER.as_ref())?;
    // A check that is under way must not drain the node after the package's removal has resumed it.
    let lock = file_lock::open(&Path::new(FOLDER).join("health.lock"))?;
    let timeout = if resume { Duration::MAX } else { Duration::ZERO };
    let Some(_lock) = FileLock::exclusive(lock, timeout)? else { return Ok(()) };
    // While this exists we have not drained the node, so a healthy cluster asks nothing of slurmctld.
    let not_drained = Path::new(FOLDER).join("not-drained");
    let problems =
        if resume { Vec::new() } else { lasting_problems(config_arg, &config.agent.socket) };
    if problems.is_empty() && not_drained.exists() {
        return Ok(());
    }
    let name: String = slurm_var("SLURMD_NODENAME")
        .or_else(|_| config.agent.node_name().map(|name| name.to_string()))?;
    let node = site::node(&config.slurm, &name)?;
    let levels = node.partitions.iter().map(|partition| config.slurm.levels(partition).level);
    let level = levels.max().unwrap_or(Level::Off);
    let level = if config.slurm.needs_grants(level) { level.max(Level::Protect) } else { level };
    let problem = problems.into_iter().find(|(needed_from, _)| *needed_from <= level);
    let is_ours = node.reason.as_ref().is_some_and(|reason| reason.starts_with(PREFIX));
    if let Some((_, why)) = problem {
        let _ = fs::remove_file(&not_drained);
        // scontrol takes a quote as the reason's end.
        let reason: String = one_line(format!("{PREFIX}{why}"))
            .replace('"', "'")
            .chars()
            .take(MAX_REASON_CHARS)
            .collect();
        let reason = reason.trim_end();
        if node.reason.as_ref().is_none_or(|old| is_ours && old != reason) {
            site::drain(&config.slurm, &name, reason)?;
            say!("drained {name}: {why}");
        }
    } else if !is_ours {
        fs::write(not_drained, "")?;
    } else if !node.awaits_reboot {
        site::undrain(&config.slurm, &name)?;
        say!("resumed {name}");
    }
    Ok(())
}

/// Each comes with the lowest level whose jobs it stops.
fn lasting_problems(config_arg: &ConfigArg, agent_socket: &Path) -> Vec<(Level, String)> {
    let deadline = Instant::now() + CONFIRM_TIMEOUT;
    loop {
        let of_agent = agent::status(agent_socket).map_or_else(
            |_| vec!["the agent does not answer; see `systemctl status authkey-agent`".into()],
            |status| status.problems,
        );
        let mut problems =
            Vec::from_iter(config_arg.load_levels().err().map(|why| (Level::Off, why.to_string())));
        problems.extend(of_agent.into_iter().map(|why| (Level::Protect, why)));
        problems.extend(
            (!job_file::monitor_runs()).then(|| (Level::Require, job_file::NO_MONITOR.into())),
        );
        if problems.is_empty() || deadline <= Instant::now() {
            return problems;
        }
        thread::sleep(RETRY_INTERVAL);
    }
}
