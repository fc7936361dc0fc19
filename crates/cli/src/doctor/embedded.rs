//! What `authkey run` needs in embedded mode: a state folder and a TPM.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Path};
use std::process::Command;
use std::{env, io};

use anyhow::Result;
use authkey_agent::embedded::{Home, LocalTpm, PolicyStore, TpmChoice, TpmKind};
use authkey_io::host;
use rustix::fs::{Access, access};
use tempfile::TempDir;

use super::finding::Finding;
use super::runner::{Output, Runner};
use crate::output::print;

/// This comes before the reason why the host's TPM is not used.
const INSTEAD: &str = " is used, since ";

pub fn check_state() -> Finding {
    let open = || -> Result<String> {
        let folder = host::state_folder()?;
        writable(&folder).map_err(|why| anyhow::anyhow!("{folder:?} can't be written: {why}"))?;
        // Opening what is missing would create it.
        if !folder.exists() {
            return Ok(format!("{}, which the first job will create", folder.display()));
        }
        let home = Home::open(&folder)?;
        if folder.join("authority").exists() {
            home.authority()?;
        }
        PolicyStore::new(&home).read()?;
        Ok(folder.display().to_string())
    };
    match open() {
        Ok(folder) => Finding::ok("state", folder),
        Err(error) => Finding::from_error("state", error, "set AUTHKEY_HOME to another folder"),
    }
}

/// Whether `path` could be written, or else created along with its missing folders.
pub fn writable(path: &Path) -> io::Result<()> {
    let path = path::absolute(path)?;
    let nearest = path.ancestors().find(|step| step.exists()).unwrap_or(&path);
    if nearest != path && !nearest.is_dir() {
        return Err(io::ErrorKind::NotADirectory.into());
    }
    Ok(access(nearest, Access::WRITE_OK)?)
}

/// Runs in a child process, and enrols the TPM that a job would use in a temporary state folder.
pub fn probe(folder: &Path) -> Result<()> {
    let mut node =
        LocalTpm::open(&Home::open(folder)?, host::node_name().parse()?, &TpmChoice::Auto)?;
    node.enrol()?;
    match node.tpm() {
        tpm @ TpmKind::SoftwareInstead(why) => print(&format!("{tpm}{INSTEAD}{why}")),
        tpm => print(&tpm.to_string()),
    }
}

/// Also gives the state folder in which the TPM was enrolled.
pub fn check_tpm(runner: &Runner) -> (Finding, Option<TempDir>) {
    let trial = || -> io::Result<_> {
        let mut builder = tempfile::Builder::new();
        builder.prefix("authkey-doctor-").permissions(Permissions::from_mode(0o700));
        let folder = builder.tempdir().or_else(|_| builder.tempdir_in("/tmp"))?;
        let mut command = Command::new(env::current_exe()?);
        Ok((runner.run(command.args(["doctor", "--probe-tpm"]).arg(folder.path())), folder))
    };
    match trial() {
        Ok((output, folder)) => (interpret(&output), Some(folder)),
        Err(error) => {
            let detail = format!("cannot make a temporary folder: {error}");
            (Finding::problem("tpm", detail, "set TMPDIR to a short, writable path"), None)
        }
    }
}

fn interpret(output: &Output) -> Finding {
    let fix = "install swtpm and swtpm-tools again, or use `authkey run --method key`";
    let tpm = &output.stdout;
    match (&output.failure, output.last_message()) {
        (Some(_), Some(message)) => Finding::from_error("tpm", message, fix),
        (Some(why), None) => Finding::problem("tpm", format_args!("a trial enrolment {why}"), fix),
        (None, _) if tpm.contains(INSTEAD) => {
            Finding::warning("tpm", tpm, "mend that to bind jobs to the hardware, or ignore this")
        }
        (None, _) => Finding::ok("tpm", format_args!("{tpm} passed a trial enrolment")),
    }
}
