//! What Slurm tells its hooks.

use std::env;
use std::str::FromStr;

use anyhow::{Result, anyhow};
use authkey_cluster::config::{Config, Levels};

pub fn slurm_var<T: FromStr>(name: &str) -> Result<T> {
    let value = env::var(name).ok().and_then(|value| value.parse().ok());
    value.ok_or_else(|| anyhow!("{name} is missing or odd; only Slurm should run this command"))
}

/// The levels of the job's own partition.
pub fn partition_levels(config: &Config) -> Levels {
    config.slurm.strictest(env::var("SLURM_JOB_PARTITION").ok().as_deref())
}
