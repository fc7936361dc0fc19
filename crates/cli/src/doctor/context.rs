//! Which environment is checked.

use std::ffi::OsStr;
use std::process::Command;

use authkey_cluster::config::{Config, Level, Levels};
use authkey_io::SITE_AGENT;

use super::finding::Finding;
use crate::environment::{Credentials, Environment, Transports, mpi};
use crate::input::var;

#[derive(Clone, Copy, PartialEq)]
pub enum Context {
    /// This process's own environment, which a job or the user has pointed at the provider.
    Job,
    /// The environment that `authkey run` would make from this process's.
    Shell,
}

impl Context {
    pub fn detect() -> Self {
        let is_job = var("FI_AUTHKEY_JOB").is_some()
            || listed_providers().iter().any(|name| name == "authkey");
        if is_job { Self::Job } else { Self::Shell }
    }

    /// `program`, in this environment. It is for the caller to add the plugin's folder.
    pub fn command(self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        if self == Self::Shell {
            run_environment().apply(&mut command);
        }
        command
    }

    pub fn var(self, name: &str) -> Option<String> {
        match self.command("").get_envs().find(|(set, _)| *set == name) {
            Some((_, value)) => value.map(|value| value.to_string_lossy().into_owned()),
            None => var(name),
        }
    }

    /// The variables that `authkey run` sets for one family of MPI, with their values.
    pub fn forced(prefix: &str) -> impl Iterator<Item = (&'static str, &'static str)> {
        mpi::forced(transports().shm).filter(move |(name, _)| name.starts_with(prefix))
    }

    pub fn check(self, config: &Config) -> Finding {
        match Transports::from_environment().map(|transports| transports.allowed.notice()) {
            Err(error) => return Finding::from_error("settings", error, "mend it"),
            Ok(Some(notice)) => {
                return Finding::warning("settings", notice, "unset it, unless storage needs it");
            }
            Ok(None) => {}
        }
        match self {
            Self::Job => check_providers(),
            Self::Shell => unprotected_task(config).unwrap_or_else(|| {
                Finding::ok("settings", "outside a job, so those that a job would get are checked")
            }),
        }
    }
}

/// The environment that `authkey run` would make. A bad choice has a finding of its own.
pub fn run_environment() -> Environment {
    Environment::new(&Credentials::Agent(SITE_AGENT.into()), &transports())
}

fn transports() -> Transports {
    Transports::from_environment().unwrap_or_else(|_| Transports::strictest())
}

/// The providers that `FI_PROVIDER` asks for.
fn listed_providers() -> Vec<String> {
    let list = var("FI_PROVIDER").filter(|list| !list.starts_with('^'));
    list.iter().flat_map(|list| list.split(',')).map(str::to_ascii_lowercase).collect()
}

fn check_providers() -> Finding {
    if listed_providers().iter().filter(|name| !name.starts_with("off_")).eq(["authkey"]) {
        return Finding::ok("settings", "FI_PROVIDER is authkey, so this environment is checked");
    }
    let value = var("FI_PROVIDER").map_or("not set".into(), |list| format!("{list:?}"));
    Finding::problem(
        "settings",
        format_args!("FI_PROVIDER is {value}, so a program may pick an unprotected provider"),
        "export FI_PROVIDER=authkey, and find the module or script that changes it",
    )
}

/// What to say of a task that Slurm has started without the settings of our hook.
fn unprotected_task(config: &Config) -> Option<Finding> {
    config.cluster.authority.as_ref().and(var("SLURM_PROCID"))?;
    let level_of = |partition: String| (config.slurm.levels(&partition).level, partition);
    let (why, fix) = match var("SLURM_JOB_PARTITION")
        .map(level_of)
        .filter(|(level, _)| *level < Level::Protect)
    {
        Some((level, partition)) => (
            format!("partition {partition} has the level {level}"),
            "use a partition that /etc/authkey/authkey.toml protects, or opt in with AUTHKEY_LEVEL",
        ),
        None if var(Levels::VARIABLE).is_some() => {
            (format!("it has opted out with {}", Levels::VARIABLE), "unset that")
        }
        None => (
            "Slurm started it without authkey's settings".into(),
            "have the administrator add authkey's slurm/spank.so to plugstack.conf",
        ),
    };
    Some(Finding::problem("settings", format!("this job is unprotected, since {why}"), fix))
}
