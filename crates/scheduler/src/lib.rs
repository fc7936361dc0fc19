//! The cluster's job schedulers: which jobs run, and which job a process is in.

pub mod attached;
mod cgroup;
mod interface;
mod listing;
mod locate;
pub mod notes;
pub mod slurm;

use authkey_cluster::config::Config;

pub use crate::cgroup::Host;
pub use crate::interface::{Error, Scheduler};
pub use crate::listing::gather;
pub use crate::locate::{JobStep, job_of_process};

/// The scheduler of the site that `config` describes.
pub fn configured(config: &Config) -> Box<dyn Scheduler> {
    Box::new(slurm::SlurmScheduler::new(config))
}
