//! Runs Slurm's commands.

use std::env;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use authkey_process::{Limits, Outcome};

use crate::interface::Error;

/// The limits are far longer than a command waits for slurmctld, and far above the output for a
/// million jobs.
const LIMITS: Limits = Limits { total: Duration::from_secs(120), idle: None, output: 256 << 20 };

/// Variables with these prefixes change what the commands show or do.
const FILTERS: [&str; 3] = ["SQUEUE_", "SINFO_", "SCANCEL_"];

/// Gives what `program` prints.
pub(super) fn run(program: &Path, arguments: &[&str]) -> Result<String, Error> {
    let mut command = Command::new(program);
    command.args(arguments);
    for (name, _) in env::vars_os() {
        if FILTERS.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    let output = authkey_process::run(&mut command, b"", LIMITS, || false).map_err(|error| {
        Error(format!(
            "cannot run {program:?}: {error}; set `squeue` under [slurm] to squeue's full path"
        ))
    })?;
    let why = match output.outcome {
        Outcome::Exited(status) if status.success() => return Ok(output.stdout),
        Outcome::Exited(_) => output.stderr.trim().to_owned(),
        Outcome::TimedOut => format!("no answer in {} s", LIMITS.total.as_secs()),
        Outcome::TooMuchOutput => format!("it printed more than {} MiB", LIMITS.output >> 20),
    };
    Err(Error(format!("{} failed ({why}); check slurmctld", program.display())))
}
