//! A real job of two ranks, which talk through the provider.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, anyhow};
use authkey_io::{host, rank};
use authkey_observer::procfs::{self, Descriptors};

use super::context::Context;
use super::fabric::library_path;
use super::finding::Finding;
use super::runner::{Output, Runner};
use crate::environment::mpi::WITHOUT_SHM;
use crate::output::{join, print_line};

/// What a rank prints once it has finished, if it opened the provider.
const PROTECTED: &str = "authkey-doctor: this rank used the provider";
/// How the names of a launcher's variables for its ranks start. They would confuse another launcher.
const RANK_PREFIXES: [&str; 8] = [
    "PMI_",
    "PMIX_",
    "SLURM_",
    "OMPI_COMM_",
    "OMPI_MCA_ess",
    "OMPI_MCA_orte_",
    "OMPI_MCA_pmix",
    "OMPI_APP_",
];

/// An MPI library, and how to start it.
pub struct Mpi {
    pub name: String,
    pub launcher: PathBuf,
    pub library: PathBuf,
}

/// Runs in each rank.
pub fn run_rank(library: &Path) -> Result<()> {
    rank::own().ok_or_else(|| anyhow!("the launcher gave this process no rank"))?;
    authkey_probe::run_rank(library).map_err(|why| anyhow!(why))?;
    if Descriptors::of(procfs::own_pid()).uses_provider() {
        print_line(PROTECTED)?;
    }
    Ok(())
}

/// `home` is a temporary state folder, unless a node's agent is to serve the job.
pub fn run(mpi: &Mpi, context: Context, home: Option<&Path>, runner: &Runner) -> Finding {
    match command(mpi, context, home) {
        Ok(mut command) => interpret(&mpi.name, &runner.run(&mut command)),
        Err(error) => Finding::from_error("ranks", error, "install authkey again"),
    }
}

fn command(mpi: &Mpi, context: Context, home: Option<&Path>) -> Result<Command> {
    let authkey = env::current_exe()?;
    let mut command = Command::new(if context == Context::Job { &mpi.launcher } else { &authkey });
    if context == Context::Shell {
        command.arg("run");
        if let Some(home) = home {
            command.arg("--audit").arg(home.join("trial.jsonl"));
            // The user's own folder is tried if jobs have used it here, and is never created.
            if !host::state_folder()?.join("nodes").join(host::node_name()).exists() {
                command.env("AUTHKEY_HOME", home);
            }
        }
        command.arg("--").arg(&mpi.launcher);
    }
    command.args(["-n", "2"]);
    if let Some(path) = library_path(&mpi.library) {
        command.arg("env").arg(OsString::from_iter(["LD_LIBRARY_PATH=".into(), path]));
    }
    command.arg(authkey).args(["doctor", "--probe-mpi"]).arg(&mpi.library);
    for (name, _) in env::vars_os() {
        if RANK_PREFIXES.iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
        {
            command.env_remove(name);
        }
    }
    // Through shared memory the ranks would prove nothing about the network.
    command.env("AUTHKEY_SHM", "0").envs(WITHOUT_SHM.iter().copied());
    // The trial runs wherever doctor does: as root, or on one core.
    command.envs([
        ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
        ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
        ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
        ("OMPI_MCA_hwloc_base_binding_policy", "none"),
        ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"),
        ("PRTE_MCA_hwloc_default_binding_policy", "none"),
    ]);
    Ok(command)
}

fn interpret(name: &str, output: &Output) -> Finding {
    if output.failure.is_none() && output.stdout.matches(PROTECTED).count() == 2 {
        return Finding::ok("ranks", format!("two ranks of {name} talked through the provider"));
    }
    let lines = || output.stderr.lines().map(str::trim);
    let mut messages = lines().filter_map(|line| line.strip_prefix("authkey: "));
    let message =
        messages.find(|line| !line.starts_with("job ") && !line.starts_with("to protect"));
    // A site may give users no jobs of their own, outside its scheduler's.
    if let Some(refusal) = message.filter(|line| line.contains(" may not use ")) {
        let detail = format!("no job of {name} could be tried here: {refusal}");
        return Finding::warning("ranks", detail, "try one with `srun authkey doctor`");
    }
    let is_from_mpi =
        |line: &&str| line.contains(char::is_alphabetic) && !line.starts_with("authkey: ");
    let why = match message {
        Some(message) if !message.starts_with("WARNING") => message.into(),
        _ => join(lines().filter(is_from_mpi).take(3), " "),
    };
    let how = output.failure.as_deref().unwrap_or("went around the provider");
    let fix = "run a job with FI_LOG_LEVEL=warn, and check the MPI's own settings";
    Finding::from_error("ranks", format_args!("a job of two ranks of {name} {how}: {why}"), fix)
}
