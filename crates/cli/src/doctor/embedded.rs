//! What `authkey run` needs where there is no site agent: a state folder and a TPM.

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

use super::bounded::Output;
use super::{Bounds, Finding};
use crate::print;

const DEVICE: &str = "/dev/tpmrm0";

pub fn state() -> Finding {
    let look = || -> Result<String> {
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
    match look() {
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

/// The child's part: enrols the TPM that a job would use, in a state folder that is thrown away.
pub fn probe(folder: &Path) -> Result<()> {
    let mut node =
        LocalTpm::open(&Home::open(folder)?, host::node_name().parse()?, &TpmChoice::Auto)?;
    node.enrol()?;
    print(&node.tpm().to_string())
}

/// Also gives the state folder in which it was enrolled.
pub fn tpm(bounds: &Bounds) -> (Finding, Option<TempDir>) {
    let trial = || -> io::Result<_> {
        let mut builder = tempfile::Builder::new();
        builder.prefix("authkey-doctor-").permissions(Permissions::from_mode(0o700));
        let folder = builder.tempdir().or_else(|_| builder.tempdir_in("/tmp"))?;
        let mut command = Command::new(env::current_exe()?);
        Ok((bounds.run(command.args(["doctor", "--probe-tpm"]).arg(folder.path())), folder))
    };
    match trial() {
        Ok((output, folder)) => (judge_tpm(&output), Some(folder)),
        Err(error) => {
            let detail = format!("cannot make a temporary folder: {error}");
            (Finding::problem("tpm", detail, "set TMPDIR to a short, writable path"), None)
        }
    }
}

fn judge_tpm(output: &Output) -> Finding {
    let fix = "install swtpm and swtpm-tools again, or use `authkey run --method key`";
    match (&output.ending, output.complaint()) {
        (Err(_), Some(complaint)) => Finding::from_error("tpm", complaint, fix),
        (Err(why), None) => Finding::problem("tpm", format_args!("a trial enrolment {why}"), fix),
        (Ok(()), _)
            if output.stdout == TpmKind::Software.to_string() && Path::new(DEVICE).exists() =>
        {
            Finding::warning(
                "tpm",
                format_args!("{} is used, since {DEVICE} does not open", output.stdout),
                "to bind jobs to the hardware, join that device's group, usually tss",
            )
        }
        (Ok(()), _) => {
            Finding::ok("tpm", format_args!("{} passed a trial enrolment", output.stdout))
        }
    }
}
