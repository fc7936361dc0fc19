//! What every run does, whichever agent serves it: set up the environment, and run the command.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, io};

use anyhow::{Result, anyhow};
use authkey_proto::JobId;
use tempfile::TempDir;

use super::args::Args;
use super::observer::Observer;
use super::report::{self, HostReport, Outcome};
use super::ssh;
use super::supervisor::{Exit, Supervisor};
use crate::environment::{Credentials, Environment, Transports};
use crate::output::say;
use crate::plugin;

/// The longest path of the private folder's parent. A socket's path has at most 107 bytes.
const MAX_PARENT_LEN: usize = 64;

pub struct JobRun {
    pub args: Args,
    pub transports: Transports,
    pub supervisor: Supervisor,
    plugin_folder: PathBuf,
    /// It holds the job's socket or key, and the reports of its other hosts.
    pub private_folder: TempDir,
}

impl JobRun {
    pub fn new(mut args: Args) -> Result<Self> {
        let mut transports = Transports::from_environment()?;
        transports.shm &= !args.no_shm;
        if args.joining.is_some() {
            ssh::skip_startup_file(&mut args.command);
        }
        let supervisor = Supervisor::new()?;
        let plugin_folder = plugin::folder()?;
        Ok(Self { args, transports, supervisor, plugin_folder, private_folder: private_folder()? })
    }

    /// Only the job's first host prints messages about the job, and gives the verdict.
    pub fn is_first_host(&self) -> bool {
        self.args.joining.is_none()
    }

    pub fn environment(&self, job: &JobId, credentials: &Credentials) -> Result<Environment> {
        let mut environment = Environment::new(credentials, &self.transports);
        environment.set_job(job);
        environment.add_plugin(&self.plugin_folder)?;
        if let Some(core) = &self.args.core {
            environment.set("FI_AUTHKEY_CORE", Some(core));
        }
        // A key that an outer job was given must not open this one to other jobs unasked.
        environment.set("FI_AUTHKEY_DEFAULT_KEY", self.args.key.map(|key| key.to_string()));
        if self.is_first_host() {
            if let Some(notice) = environment.replacement_notice() {
                say!("{notice}");
            }
        } else if let Credentials::Agent(socket) = credentials {
            environment.set("FI_AUTHKEY_HOST_AGENT", Some(socket));
        }
        Ok(environment)
    }

    /// The options with which another host joins `job`, whose authority is `authority`.
    pub fn joining_options(&self, job: &JobId, authority: &str) -> Vec<String> {
        let Args { core, key, tpm, grant_lifetime, .. } = &self.args;
        let mut options = vec![format!("--joining={authority}"), format!("--job={job}")];
        options.extend(core.as_ref().map(|core| format!("--core={core}")));
        options.extend(key.map(|key| format!("--key={key}")));
        options.extend(tpm.as_ref().map(|tpm| format!("--tpm={tpm}")));
        options
            .extend(grant_lifetime.map(|time| format!("--grant-lifetime={}ms", time.as_millis())));
        options.extend((!self.transports.shm).then(|| "--no-shm".into()));
        options
    }

    /// Runs the command to its end. If it can't be started, the error is how to exit.
    pub fn execute(&mut self, environment: Environment) -> Result<Outcome, Exit> {
        let program = &self.args.command[0];
        let mut command = Command::new(program);
        environment.with_apptainer().apply(command.args(&self.args.command[1..]));
        let observer = Observer::start();
        let exit = self.supervisor.run(&mut command).map_err(|error| {
            say!("cannot run {program:?}: {error}");
            Exit::Status(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
        })?;
        report::wait_for_all(self.private_folder.path(), exit);
        let mut hosts = vec![HostReport::of_this_host(observer.finish())];
        self.supervisor.end_descendants();
        hosts.extend(report::read_all(self.private_folder.path()));
        Ok(Outcome { exit, hosts })
    }
}

fn private_folder() -> Result<TempDir> {
    let mut builder = tempfile::Builder::new();
    builder.prefix("authkey-").permissions(Permissions::from_mode(0o700));
    // XDG_RUNTIME_DIR is not used, since it is removed at logout while a job may still be running.
    let parents = env::var_os("TMPDIR").into_iter().chain(["/tmp".into()]);
    parents
        .filter(|parent| parent.len() <= MAX_PARENT_LEN && Path::new(parent).is_absolute())
        .find_map(|parent| builder.tempdir_in(parent).ok())
        .ok_or(anyhow!("cannot make a temporary folder; set TMPDIR to a short, writable path"))
}
