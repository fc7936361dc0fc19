//! `authkey run`: one job, from its credentials to the verdict on its traffic.

pub mod background;
mod cluster;
mod observer;
pub mod ssh;
mod standalone;
mod supervisor;
mod tally;
mod verdict;

use std::ffi::OsString;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};
use std::{env, io};

use anyhow::{Result, anyhow, ensure};
use authkey_agent::embedded::TpmChoice;
use authkey_io::{host, site};
use authkey_proto::JobId;
use authkey_proto::shared::SharedKey;
use clap::ValueEnum;
use tempfile::TempDir;

use self::observer::Observer;
pub use self::supervisor::Ending;
use self::supervisor::Supervisor;
use self::verdict::HostReport;
use crate::desk::site_agent;
use crate::environment::{Choices, Environment, Secret};
use crate::{parse, plugin, say};

/// The job could not be set up.
pub const FAILED: u8 = 125;

#[derive(clap::Args)]
#[command(after_help = "Exits with COMMAND's status; 123 if it succeeded without using the \
                        provider, or moved data around it; 125 if the job could not be set up; 126 \
                        or 127 if COMMAND could not be started.\n\nOn a cluster's node the node's \
                        agent serves the job, unless AUTHKEY_HOME, --method key, --audit, --tpm or \
                        --grant-lifetime asks for an agent of its own.")]
pub struct Args {
    /// How the job's processes prove themselves to each other
    #[arg(long, value_enum, default_value_t = Method::Tpm)]
    method: Method,

    /// The provider that carries the data [default: verbs if it has a device, else tcp]
    #[arg(long, value_name = "NAME")]
    core: Option<String>,

    /// Send everything through the provider, between ranks of one host too; so does AUTHKEY_SHM=0
    #[arg(long)]
    no_shm: bool,

    /// The file that this host's audit trail is appended to [default: a new one in AUTHKEY_HOME/audit]
    #[arg(long, value_name = "FILE")]
    audit: Option<PathBuf>,

    /// Name the job. Your runs of one name are one job, on any host of a cluster or with one AUTHKEY_HOME
    #[arg(long, value_name = "NAME")]
    job: Option<JobId>,

    /// On a cluster, the other nodes that the job may use, such as n[1-4]; mpirun reaches them by ssh
    #[arg(long, value_name = "LIST", value_parser = parse::hosts)]
    #[arg(conflicts_with_all = ["method", "audit", "tpm", "grant_lifetime"])]
    hosts: Option<String>,

    /// Use this shared key wherever the job sets none, so that it can reach the key's other jobs
    #[arg(long, value_name = "KEY")]
    key: Option<SharedKey>,

    /// How long each grant lasts, from 1s to 24h; grants are renewed while the job runs [default: 10m]
    #[arg(long, value_name = "DURATION", value_parser = parse::duration)]
    grant_lifetime: Option<Duration>,

    /// auto, software, or the path of a device [default: /dev/tpmrm0 if it opens, else software]
    #[arg(long, value_name = "WHICH")]
    tpm: Option<Tpm>,

    /// Don't fail if no process uses the provider
    #[arg(long)]
    allow_unused: bool,

    /// Don't fail if data goes around the provider; that is still reported and audited
    #[arg(long)]
    allow_unprotected: bool,

    /// This is a further host of a job, whose first host has this authority. See `ssh`.
    #[arg(long, hide = true, requires = "job", value_name = "AUTHORITY")]
    joining: Option<String>,

    /// The program to run, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Method {
    /// An enrolled TPM and a grant for this job
    Tpm,
    /// A fresh secret, which is removed when the job ends
    Key,
}

impl From<Method> for authkey_proto::Methods {
    fn from(method: Method) -> Self {
        match method {
            Method::Tpm => authkey_proto::Method::Tpm.into(),
            Method::Key => authkey_proto::Method::Key.into(),
        }
    }
}

/// A valid value of `--tpm`, as it was typed.
#[derive(Clone, serde::Deserialize, serde::Serialize)]
struct Tpm(String);

impl std::str::FromStr for Tpm {
    type Err = &'static str;

    fn from_str(which: &str) -> Result<Self, Self::Err> {
        if matches!(which, "auto" | "software") || which.starts_with('/') {
            return Ok(Self(which.into()));
        }
        Err("say auto, software, or an absolute path such as /dev/tpmrm0")
    }
}

impl From<Tpm> for TpmChoice {
    fn from(Tpm(which): Tpm) -> Self {
        match which.as_str() {
            "auto" => Self::Auto,
            "software" => Self::Software,
            _ => Self::Device(which.into()),
        }
    }
}

/// What a run has, whichever agent serves it.
struct Run {
    args: Args,
    choices: Choices,
    plugin: PathBuf,
    /// For the job's socket or key, and the reports of its other hosts.
    private: TempDir,
    supervisor: Supervisor,
}

/// How a command ended, and what was seen of it on each host, this one first.
struct Outcome {
    ending: Ending,
    hosts: Vec<HostReport>,
}

pub fn run(mut args: Args) -> Result<Ending> {
    ensure!(
        args.method == Method::Tpm || (args.job.is_none() && args.tpm.is_none()),
        "--job and --tpm need --method tpm; to share a key between runs, make one with \
         `authkey keygen FILE` and set FI_AUTHKEY_KEY_FILE"
    );
    ensure!(
        args.method == Method::Tpm || (args.key.is_none() && args.grant_lifetime.is_none()),
        "--key and --grant-lifetime need --method tpm, since only an agent can check a key's list \
         or a grant; leave out --method"
    );
    site::Config::load()?.permitted(args.method.into())?;
    let mut choices = Choices::from_environment()?;
    choices.shm &= !args.no_shm;
    let is_private = args.method == Method::Key
        || args.tpm.is_some()
        || args.audit.is_some()
        || args.grant_lifetime.is_some();
    let is_clusters = match &args.joining {
        Some(authority) => authority == cluster::AUTHORITY,
        None => args.hosts.is_some() || (!is_private && site_agent().is_some()),
    };
    if args.joining.is_some() {
        ssh::skip_startup_file(&mut args.command);
    }
    let (supervisor, plugin) = (Supervisor::new()?, plugin::folder()?);
    let run = Run { args, choices, plugin, private: private_folder()?, supervisor };
    let name = unique_name()?;
    let job = run.args.job.clone().map_or_else(|| name.parse(), Ok)?;
    if is_clusters { cluster::run(run, job) } else { standalone::run(run, job, &name) }
}

impl Run {
    /// Whether this is the job's first host, which speaks to the user for all of them.
    fn is_first(&self) -> bool {
        self.args.joining.is_none()
    }

    fn environment(&self, job: &JobId, secret: &Secret) -> Result<Environment> {
        let mut environment = Environment::new(secret, &self.choices);
        environment.name_job(job);
        environment.add_plugin(&self.plugin)?;
        if let Some(core) = &self.args.core {
            environment.set("FI_AUTHKEY_CORE", Some(core));
        }
        // A key that an outer job was given must not open this one to other jobs unasked.
        environment.set("FI_AUTHKEY_DEFAULT_KEY", self.args.key.map(|key| key.to_string()));
        if self.is_first() {
            environment.overrides().into_iter().for_each(say);
        } else if let Secret::Agent(socket) = secret {
            environment.set("FI_AUTHKEY_HOST_AGENT", Some(socket));
        }
        Ok(environment)
    }

    /// The options with which another host joins `job`, whose authority is `authority`.
    fn joining_options(&self, job: &JobId, authority: &str) -> Vec<String> {
        let Args { core, key, tpm, grant_lifetime, .. } = &self.args;
        let values = [
            ("joining", Some(authority.to_owned())),
            ("job", Some(job.to_string())),
            ("core", core.clone()),
            ("key", key.map(|key| key.to_string())),
            ("tpm", tpm.clone().map(|Tpm(which)| which)),
            ("grant-lifetime", grant_lifetime.map(|time| format!("{}ms", time.as_millis()))),
        ];
        let options = values.into_iter().filter_map(|(name, it)| Some(format!("--{name}={}", it?)));
        options.chain((!self.choices.shm).then(|| "--no-shm".into())).collect()
    }

    /// Runs the command. If it can't be started, the error is how to end.
    fn launch(&mut self, environment: &Environment) -> Result<Outcome, Ending> {
        let (program, arguments) = (&self.args.command[0], &self.args.command[1..]);
        let mut command = Command::new(program);
        environment.apply(command.args(arguments));
        let observer = Observer::start();
        let ending = self.supervisor.run(&mut command).map_err(|error| {
            say(format_args!("cannot run {program:?}: {error}"));
            Ending::Status(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
        })?;
        ssh::await_reports(self.private.path(), ending);
        let here = HostReport::here(observer.finish());
        self.supervisor.end_descendants();
        let hosts = [here].into_iter().chain(ssh::reports(self.private.path())).collect();
        Ok(Outcome { ending, hosts })
    }
}

/// A name that sorts by time, and that no other run has.
fn unique_name() -> Result<String> {
    let time =
        humantime::format_rfc3339_seconds(SystemTime::now()).to_string().replace([':', '-'], "");
    Ok(format!("{time}-{}", hex::encode(host::random::<6>()?)))
}

/// A folder that is removed when dropped.
fn private_folder() -> Result<TempDir> {
    /// A socket's path has at most 107 bytes.
    const MAX_PARENT: usize = 64;
    let mut builder = tempfile::Builder::new();
    builder.prefix("authkey-").permissions(Permissions::from_mode(0o700));
    // Not XDG_RUNTIME_DIR, which is removed at logout while a job may still be running.
    let parents = env::var_os("TMPDIR").into_iter().chain(["/tmp".into()]);
    parents
        .filter(|parent| parent.len() <= MAX_PARENT && Path::new(parent).is_absolute())
        .find_map(|parent| builder.tempdir_in(parent).ok())
        .ok_or_else(|| {
            anyhow!("cannot make a temporary folder; set TMPDIR to a short, writable path")
        })
}
