//! Slurm.

mod cgroups;
mod squeue;

use std::path::PathBuf;

use authkey_cluster::config::{Config, SlurmConfig};
use authkey_cluster::wire::JobComponent;

pub use self::cgroups::Cgroups;
pub use self::squeue::parse_squeue;
use crate::interface::{Error, JobStep, Scheduler};

#[derive(Debug)]
pub(crate) struct SlurmScheduler {
    config: SlurmConfig,
    cgroups: PathBuf,
}

impl SlurmScheduler {
    pub(crate) fn new(config: &Config) -> Self {
        Self { config: config.slurm.clone(), cgroups: config.agent.cgroups.clone() }
    }
}

impl Scheduler for SlurmScheduler {
    fn list_jobs(&self, job: Option<u32>) -> Result<Vec<JobComponent>, Error> {
        squeue::list_jobs(&self.config, job)
    }

    fn job_of_process(&self, pid: u32) -> Option<JobStep> {
        Cgroups(&self.cgroups).locate("/proc".as_ref(), pid)
    }
}
