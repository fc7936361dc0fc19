//! Runs the hooks.

use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::time::Duration;

use authkey_process::{Limits, Outcome};
use rustix::process::{chroot, fchdir};

use crate::slurm::{self, Task};

/// This is far longer than the task's hook waits for the agent.
const TASK_LIMITS: Limits = Limits { total: Duration::from_secs(300), idle: None, output: 1 << 20 };

/// The prolog leaves a file here under each job's number.
const JOB_FILES: &str = "/run/authkey-jobs";

/// The root folder that the task had before any plugin could move it. It is closed when the task starts.
static HOST_ROOT: OnceLock<File> = OnceLock::new();

/// The hook has the environment that Slurm has made for this call, and takes as long as its job waits.
pub fn run_for_job(name: &str) -> io::Result<()> {
    let hook = hook(name)?;
    // It deals with its own failures, so that no node is drained.
    Command::new(&hook).status().map(drop).map_err(|why| cannot_run(&hook, why))
}

pub fn prepare_task(task: &Task) -> io::Result<()> {
    let _ = HOST_ROOT.set(File::open("/")?);
    // The job may have started before the plugin was installed.
    let number = task.job_number()?.to_string();
    if !Path::new(JOB_FILES).join(&number).exists() {
        let hook = hook("prolog")?;
        let mut command = Command::new(&hook);
        command.arg("--late").env_clear().env("SLURM_JOB_ID", number).current_dir("/");
        authkey_process::run(&mut command, b"", TASK_LIMITS, || false)
            .map_err(|why| cannot_run(&hook, why))?;
    }
    Ok(())
}

/// Runs the task's hook, and acts on its output as Slurm would on a `TaskProlog`'s.
pub fn run_for_task(task: &mut Task) -> io::Result<()> {
    let hook = hook("task-prolog")?;
    let mut command = Command::new(&hook);
    // These name libraries for the task's program, perhaps in its image.
    let is_for_loader = |name: &[u8]| name.starts_with(b"LD_");
    command
        .env_clear()
        .envs(task.environment()?.into_iter().filter(|(name, _)| !is_for_loader(name.as_bytes())));
    // SAFETY: The closure makes two system calls, and allocates nothing.
    unsafe { command.pre_exec(return_to_host) };
    let output = authkey_process::run(&mut command, b"", TASK_LIMITS, || false)
        .map_err(|why| cannot_run(&hook, why))?;
    let mut message = None;
    for (verb, rest) in output.stdout.lines().filter_map(|line| line.split_once(' ')) {
        match (verb, rest.split_once('=')) {
            ("export", Some((name, value))) => task.set(name, Some(value))?,
            ("unset", _) => task.set(rest, None)?,
            ("print", _) => message = rest.strip_prefix("authkey: "),
            _ => {}
        }
    }
    match output.outcome {
        Outcome::Exited(status) if status.success() => Ok(()),
        outcome => Err(message.map_or_else(
            || cannot_run(&hook, io::Error::other(format!("{outcome:?}"))),
            io::Error::other,
        )),
    }
}

/// The hook is not in a container's image. A plugin such as pyxis enters a user namespace to set the
/// container up, which leaves this process the right to change its root. Any other task lacks that
/// right, and has the host's root already.
fn return_to_host() -> io::Result<()> {
    if let Some(root) = HOST_ROOT.get() {
        fchdir(root)?;
        let _ = chroot(c".");
    }
    Ok(())
}

fn hook(name: &str) -> io::Result<PathBuf> {
    Ok(slurm::plugin_path()?.with_file_name(name))
}

fn cannot_run(hook: &Path, why: io::Error) -> io::Error {
    io::Error::other(format!(
        "cannot run {hook:?}: {why}; have the administrator check authkey's installation on this node"
    ))
}
