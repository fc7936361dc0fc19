//! What the prolog leaves on a node for the job's other hooks and for the monitor.

use std::fs;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};

use anyhow::Result;
use authkey_cluster::config::{Config, Levels};
use authkey_proto::JobId;
use authkey_scheduler::Host;
use authkey_scheduler::notes::{self, FOLDER};
use authkey_scheduler::slurm::{JobCgroups, components_of_job};
use serde::{Deserialize, Serialize};

use super::variables::{partition_levels, slurm_var};
use crate::admin::ConfigArg;

/// The monitor holds this socket, which only shows that it runs.
pub const MONITOR_SOCKET: &str = "/run/authkey-jobs/monitor";
pub const NO_MONITOR: &str = "the monitor is not running, so the level require can't be enforced; run \
                              `systemctl start authkey-monitor`";

#[derive(Clone, Deserialize, PartialEq, Serialize)]
pub struct JobFile {
    /// Slurm's number for the job, or for its component on this node.
    pub number: u32,
    pub job: JobId,
    pub uid: u32,
    /// These two are of all the job's components. Slurm may not have said which nodes it has.
    partitions: Vec<String>,
    pub nodes: Option<String>,
    /// The levels with which the job started.
    pub levels: Levels,
}

impl JobFile {
    /// Describes the job whose prolog is running.
    pub fn of_prolog(config: &Config) -> Result<Self> {
        let number = slurm_var("SLURM_JOB_ID")?;
        let mut partitions = Vec::from_iter(slurm_var("SLURM_JOB_PARTITION"));
        let mut nodes =
            slurm_var("SLURM_JOB_NODELIST").or_else(|_| slurm_var("SLURM_NODELIST")).ok();
        let whole = slurm_var("SLURM_HET_JOB_ID").ok();
        if let Some(whole) = whole {
            let components = match components_of_job(&config.slurm, whole) {
                Err(_) if partition_levels(config).level == config.slurm.highest_level() => {
                    Vec::new()
                }
                found => found?,
            };
            let (others, lists): (Vec<_>, Vec<_>) = components.into_iter().unzip();
            partitions.extend(others);
            nodes = (!lists.is_empty()).then(|| lists.join(","));
        }
        Ok(Self {
            number,
            job: JobId::numbered(config.slurm.prefix.as_ref(), whole.unwrap_or(number)),
            uid: slurm_var("SLURM_JOB_UID")?,
            levels: config.slurm.strictest(partitions.iter().map(String::as_str)),
            partitions,
            nodes,
        })
    }

    /// The job's levels, under a configuration that may have changed since it started.
    pub fn present_levels(&self, config_arg: &ConfigArg) -> Levels {
        let Ok(config) = config_arg.load_levels() else { return self.levels };
        self.levels.relaxed(config.slurm.strictest(self.partitions.iter().map(String::as_str)))
    }

    pub fn cgroups(&self, config: &Config) -> JobCgroups {
        JobCgroups::new(Host::new(config), self.number, self.uid)
    }

    pub fn read(number: u32) -> Option<Self> {
        notes::read(&path(number))
    }

    pub fn write(&self) -> Result<()> {
        Ok(notes::write(&path(self.number), self)?)
    }

    pub fn remove(number: u32) {
        // There is none if the prolog has not run.
        let _ = fs::remove_file(path(number));
    }
}

pub fn monitor_runs() -> bool {
    UnixDatagram::unbound().and_then(|socket| socket.connect(MONITOR_SOCKET)).is_ok()
}

fn path(number: u32) -> PathBuf {
    Path::new(FOLDER).join(number.to_string())
}
