//! The cluster's job scheduler: which jobs run, and which job a process is in.

mod interface;
mod listing;
pub mod slurm;

use authkey_cluster::config::Config;

pub use crate::interface::{Error, JobStep, Scheduler};
pub use crate::listing::gather;

/// The scheduler of the site that `config` describes.
pub fn configured(config: &Config) -> Box<dyn Scheduler> {
    Box::new(slurm::SlurmScheduler::new(config))
}
