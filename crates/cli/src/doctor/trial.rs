//! A real job of two ranks, which talk through the provider.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, anyhow};
use authkey_io::{host, listener_label, rank};

use super::bounded::Output;
use super::fabric::library_path;
use super::{Bounds, Finding, Setting};
use crate::environment::mpi::pins;
use crate::print;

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

/// A rank's part.
pub fn run_rank(library: &Path) -> Result<()> {
    rank::own().ok_or_else(|| anyhow!("the launcher gave this process no rank"))?;
    authkey_probe::run_rank(library).map_err(|why| anyhow!(why))?;
    let links = std::fs::read_dir("/proc/self/fd")?.flatten().flat_map(|fd| fd.path().read_link());
    let mut labels = links.filter_map(|link| listener_label::port(link.to_str()?));
    if labels.any(|port| port == listener_label::IN_USE) {
        print(&format!("{PROTECTED}\n"))?;
    }
    Ok(())
}

/// `home` is a temporary state folder, unless a node's agent is to serve the job.
pub fn run(mpi: &Mpi, setting: Setting, home: Option<&Path>, bounds: &Bounds) -> Finding {
    match command(mpi, setting, home) {
        Ok(mut command) => judge(&mpi.name, &bounds.run(&mut command)),
        Err(error) => Finding::from_error("ranks", error, "install authkey again"),
    }
}

fn command(mpi: &Mpi, setting: Setting, home: Option<&Path>) -> Result<Command> {
    let authkey = env::current_exe()?;
    let mut command = match setting {
        Setting::Job => Command::new(&mpi.launcher),
        Setting::Shell => {
            let mut command = Command::new(&authkey);
            command.arg("run");
            if let Some(home) = home {
                command.arg("--audit").arg(home.join("trial.jsonl"));
                // The user's own folder is tried if jobs have used it here, and is never created.
                let nodes = host::state_folder()?.join("nodes");
                if !nodes.join(host::node_name()).exists() {
                    command.env("AUTHKEY_HOME", home);
                }
            }
            command.arg("--").arg(&mpi.launcher);
            command
        }
    };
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
    command
        .env("AUTHKEY_SHM", "0")
        .envs(pins(false).filter(|pin| !pins(true).any(|it| it == *pin)));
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

fn judge(name: &str, output: &Output) -> Finding {
    if output.ending.is_ok() && output.stdout.matches(PROTECTED).count() == 2 {
        return Finding::ok(
            "ranks",
            format_args!("two ranks of {name} talked through the provider"),
        );
    }
    let lines = || output.stderr.lines().map(str::trim);
    let is_routine = |line: &&str| line.starts_with("job ") || line.starts_with("to protect");
    let ours = lines().filter_map(|line| line.strip_prefix("authkey: ")).find(|it| !is_routine(it));
    // A site may give users no jobs of their own, outside its scheduler's.
    if let Some(refusal) = ours.filter(|line| line.contains(" may not use ")) {
        let detail = format!("no job of {name} could be tried here: {refusal}");
        return Finding::warning("ranks", detail, "try one with `srun authkey doctor`");
    }
    let is_words =
        |line: &&str| line.contains(char::is_alphabetic) && !line.starts_with("authkey: ");
    let theirs = || lines().filter(is_words).take(3).collect::<Vec<_>>().join(" ");
    let said = ours.filter(|line| !line.starts_with("WARNING")).map_or_else(theirs, Into::into);
    let how = match &output.ending {
        Ok(()) => "went around the provider".into(),
        Err(failure) => failure.to_string(),
    };
    let fix = "run a job with FI_LOG_LEVEL=warn, and check the MPI's own settings";
    Finding::from_error("ranks", format_args!("a job of two ranks of {name} {how}: {said}"), fix)
}
