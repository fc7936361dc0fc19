//! Slurm.

pub(crate) mod cgroups;
mod command;
pub mod site;
pub mod sluids;
mod squeue;

use std::time::Duration;

use authkey_cluster::config::{Config, SlurmConfig};
use authkey_cluster::wire::JobComponent;

pub use self::cgroups::JobCgroups;
pub use self::squeue::{components_of_job, parse_squeue};
use crate::interface::{Error, Scheduler};

/// The text of `ESLURM_INVALID_JOB_ID`, which is slurmctld's own answer. Slurm doesn't translate it.
const NO_SUCH_JOB: &str = "Invalid job id specified";

/// How long Slurm and a site's own hooks may take to launch a job.
const LAUNCH_TIME: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub(crate) struct SlurmScheduler {
    config: SlurmConfig,
}

impl SlurmScheduler {
    pub(crate) fn new(config: &Config) -> Self {
        Self { config: config.slurm.clone() }
    }
}

impl Scheduler for SlurmScheduler {
    fn list_jobs(&self) -> Result<Vec<JobComponent>, Error> {
        squeue::list_jobs(&self.config, None)
    }

    fn look_up(&self, number: u32) -> Result<Option<Vec<JobComponent>>, Error> {
        // squeue refuses to ask about these, and no job has such a number.
        if number == 0 || i32::try_from(number).is_err() {
            return Ok(None);
        }
        match squeue::list_jobs(&self.config, Some(number)) {
            Err(Error(why)) if why.contains(NO_SUCH_JOB) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    fn is_starting(&self, number: u32) -> Result<bool, Error> {
        // Both hooks may have waited for the job's grants.
        Ok(squeue::time_used(&self.config, number)? < 2 * self.config.start_timeout.0 + LAUNCH_TIME)
    }

    fn requeue(&self, number: u32, hold: bool) -> Result<(), Error> {
        site::requeue(&self.config, number, hold)
    }
}
