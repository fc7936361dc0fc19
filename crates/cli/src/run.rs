//! `authkey run`: one job, from its credentials to the count of its connections.

mod cluster;
mod supervisor;
mod tally;

use std::ffi::OsString;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use std::{env, io};

use anyhow::{Result, anyhow, ensure};
use authkey_agent::embedded::{Embedded, Options, TpmChoice};
use authkey_io::{AuditLog, host, key_file, site};
use authkey_proto::JobId;
use authkey_proto::shared::SharedKey;
use clap::ValueEnum;
use tempfile::TempDir;

pub use self::supervisor::Ending;
use self::supervisor::Supervisor;
use self::tally::Trail;
use crate::desk::{home, site_agent};
use crate::environment::{Environment, Secret};
use crate::{parse, plugin, say};

/// The command succeeded, but nothing in it used the provider.
const UNPROTECTED: u8 = 123;
/// The job could not be set up.
pub const FAILED: u8 = 125;

#[derive(clap::Args)]
#[command(after_help = "Exits with COMMAND's status; 123 if it succeeded without using the \
                        provider, 125 if the job could not be set up, 126 or 127 if COMMAND \
                        could not be started.\n\nOn a cluster's node the node's agent serves the \
                        job, unless AUTHKEY_HOME, --method key, --audit, --tpm or \
                        --grant-lifetime asks for an agent of its own.")]
pub struct Args {
    /// How the job's processes prove themselves to each other
    #[arg(long, value_enum, default_value_t = Method::Tpm)]
    method: Method,

    /// The provider that carries the data [default: verbs if it has a device, else tcp]
    #[arg(long, value_name = "NAME")]
    core: Option<String>,

    /// The file that the audit trail is appended to [default: a new one in AUTHKEY_HOME/audit]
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
    #[arg(long, value_name = "WHICH", value_parser = parse_tpm)]
    tpm: Option<TpmChoice>,

    /// Don't fail if no process uses the provider
    #[arg(long)]
    allow_unused: bool,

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

fn parse_tpm(which: &str) -> Result<TpmChoice, &'static str> {
    match which {
        "auto" => Ok(TpmChoice::Auto),
        "software" => Ok(TpmChoice::Software),
        path if path.starts_with('/') => Ok(TpmChoice::Device(path.into())),
        _ => Err("say auto, software, or an absolute path such as /dev/tpmrm0"),
    }
}

pub fn run(args: Args) -> Result<Ending> {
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
    let mut supervisor = Supervisor::new()?;
    let plugin = plugin::folder()?;
    let name = unique_name()?;
    let job = args.job.clone().map_or_else(|| name.parse(), Ok)?;
    let is_private = args.method == Method::Key
        || args.tpm.is_some()
        || args.audit.is_some()
        || args.grant_lifetime.is_some();
    if args.hosts.is_some() || (!is_private && site_agent().is_some()) {
        return cluster::run(&args, job, &plugin, supervisor);
    }
    let (trail, log) = open_audit(args.audit.clone(), &name)?;
    let private = private_folder()?;

    let (method, folder, owned_job) = (args.method, private.path().to_owned(), job.clone());
    let (tpm, grant_lifetime, key) = (args.tpm.clone(), args.grant_lifetime, args.key);
    let prepare = move || match method {
        Method::Tpm => {
            let defaults = Options::new(owned_job, folder.join("agent.sock"), log);
            start_agent(Options {
                tpm: tpm.unwrap_or_default(),
                grant_lifetime: grant_lifetime.unwrap_or(defaults.grant_lifetime),
                key,
                ..defaults
            })
        }
        Method::Key => make_key(&owned_job, &folder),
    };
    let (secret, agent) = match supervisor.unless_signalled(prepare) {
        Ok(prepared) => prepared?,
        Err(ending) => return Ok(ending),
    };

    let mut environment = args.environment(&job, &plugin, &secret)?;
    environment.set("FI_AUTHKEY_AUDIT", Some(trail.path()));
    let ending = match args.launch(&environment, &mut supervisor) {
        Ok(ending) => ending,
        Err(ending) => return Ok(ending),
    };
    // The agent writes its last records as it stops.
    drop(agent);

    Ok(verdict(ending, report(&job, &trail, args.allow_unused)))
}

impl Args {
    fn environment(&self, job: &JobId, plugin: &Path, secret: &Secret) -> Result<Environment> {
        let mut environment = Environment::new(secret);
        environment.name_job(job);
        environment.add_plugin(plugin)?;
        self.core.iter().for_each(|core| environment.set("FI_AUTHKEY_CORE", Some(core)));
        // A key that an outer job was given must not open this one to other jobs unasked.
        environment.set("FI_AUTHKEY_DEFAULT_KEY", self.key.map(|key| key.to_string()));
        Ok(environment)
    }

    /// Runs the command. If it can't be started, the error is how to end.
    fn launch(
        &self,
        environment: &Environment,
        supervisor: &mut Supervisor,
    ) -> Result<Ending, Ending> {
        let mut command = Command::new(&self.command[0]);
        environment.apply(command.args(&self.command[1..]));
        supervisor.run(&mut command).map_err(|error| {
            say(format_args!("cannot run {:?}: {error}", self.command[0]));
            Ending::Status(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
        })
    }
}

fn verdict(ending: Ending, protected: bool) -> Ending {
    if ending == Ending::Status(0) && !protected { Ending::Status(UNPROTECTED) } else { ending }
}

fn warn_unused() {
    say("WARNING: NO PROCESS OF THIS JOB USED AUTHKEY, so none of its traffic was protected. \
         Check that its MPI was built with libfabric (OFI), and that no option picks another \
         transport. If this is expected, pass --allow-unused.");
}

fn start_agent(options: Options) -> Result<(Secret, Option<Embedded>)> {
    let job = options.job.clone();
    let agent = Embedded::start(&home()?, options)?;
    let enrolled = if agent.newly_enrolled() { ", enrolled just now" } else { "" };
    say(format_args!("job {job} uses {}{enrolled}", agent.tpm()));
    Ok((Secret::Agent(agent.socket().to_owned()), Some(agent)))
}

fn make_key(job: &JobId, folder: &Path) -> Result<(Secret, Option<Embedded>)> {
    let path = folder.join("key");
    key_file::create(&path)
        .map_err(|error| anyhow!("cannot write the job's key: {error}; set TMPDIR"))?;
    say(format_args!("job {job} uses a fresh key"));
    Ok((Secret::KeyFile(path), None))
}

/// Says what the audit trail shows, and whether that is good enough.
fn report(job: &JobId, trail: &Trail, allow_unused: bool) -> bool {
    let tally = match trail.tally(job) {
        Ok(tally) => tally,
        Err(error) => {
            say(format_args!(
                "cannot read back {:?} to see if the job was protected: {error}",
                trail.path()
            ));
            return allow_unused;
        }
    };
    if !tally.used && !allow_unused {
        warn_unused();
    }
    say(format_args!("job {job}: {tally}; audit trail in {}", trail.path().display()));
    tally.used || allow_unused
}

/// A name that sorts by time, and that no other run has.
fn unique_name() -> Result<String> {
    let time =
        humantime::format_rfc3339_seconds(SystemTime::now()).to_string().replace([':', '-'], "");
    Ok(format!("{time}-{}", hex::encode(host::random::<6>()?)))
}

fn open_audit(path: Option<PathBuf>, run: &str) -> Result<(Trail, Arc<AuditLog>)> {
    let path = match path {
        Some(path) => path,
        None => home()?.audit_folder()?.join(format!("{run}.jsonl")),
    };
    // The job's processes may change folder.
    let open = || {
        let path = path::absolute(&path)?;
        let log = AuditLog::open(&path)?;
        io::Result::Ok((Trail::start(path)?, Arc::new(log)))
    };
    open().map_err(|error| {
        anyhow!("cannot use the audit file {path:?}: {error}; name another with --audit")
    })
}

/// A folder for the job's socket or key, which is removed when dropped.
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
