//! What Slurm tells its hooks.

use std::env;
use std::str::FromStr;

use anyhow::{Result, anyhow};
use authkey_cluster::config::Config;

pub fn slurm_var<T: FromStr>(name: &str) -> Result<T> {
    let value = env::var(name).ok().and_then(|value| value.parse().ok());
    value.ok_or_else(|| anyhow!("{name} is missing or odd; only Slurm should run this command"))
}

/// A job whose partition is unknown is protected.
pub fn is_protected(config: &Config) -> bool {
    slurm_var("SLURM_JOB_PARTITION")
        .map_or(true, |partition: String| config.slurm.protects(&partition))
}
