//! `authkey run`: one job, from its credentials to the count of its connections.

mod environment;
mod plugin;
mod supervisor;
mod tally;

use std::ffi::OsString;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::SystemTime;
use std::{env, io};

use anyhow::{Result, anyhow, ensure};
use authkey_agent::embedded::{Embedded, Home, Options, TpmChoice};
use authkey_io::{AuditLog, host, key_file};
use authkey_proto::JobId;
use clap::ValueEnum;
use tempfile::TempDir;

use self::environment::Secret;
use self::supervisor::Supervisor;
use self::tally::Trail;
use crate::say;

/// The command succeeded, but nothing in it used the provider.
const UNPROTECTED: u8 = 123;
/// The job could not be set up.
pub const FAILED: u8 = 125;

#[derive(clap::Args)]
#[command(after_help = "Exits with COMMAND's status; 123 if it succeeded without using the \
                        provider, 125 if the job could not be set up, 126 or 127 if COMMAND \
                        could not be started.")]
pub struct Args {
    /// How the job's processes prove themselves to each other
    #[arg(long, value_enum, default_value_t = Method::Tpm)]
    method: Method,

    /// The provider that carries the data [default: verbs if it has a device, else tcp]
    #[arg(long, value_name = "NAME")]
    core: Option<String>,

    /// The file that the audit trail is appended to [default: one for the job in AUTHKEY_HOME]
    #[arg(long, value_name = "FILE")]
    audit: Option<PathBuf>,

    /// Join the job NAME, with your other runs of that name that share AUTHKEY_HOME, on any host
    #[arg(long, value_name = "NAME")]
    job: Option<JobId>,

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
    /// A fresh secret, which exists only while this job runs
    Key,
}

fn parse_tpm(which: &str) -> Result<TpmChoice, &'static str> {
    match which {
        "auto" => Ok(TpmChoice::Auto),
        "software" => Ok(TpmChoice::Software),
        path if path.starts_with('/') => Ok(TpmChoice::Device(path.into())),
        _ => Err("say auto, software, or an absolute path such as /dev/tpmrm0"),
    }
}

pub fn run(args: Args) -> Result<u8> {
    ensure!(
        args.method == Method::Tpm || (args.job.is_none() && args.tpm.is_none()),
        "--job and --tpm need --method tpm; to share a key between runs, make one with \
         `authkey keygen FILE` and set FI_AUTHKEY_KEY_FILE"
    );
    let mut supervisor = Supervisor::new()?;
    let plugin = plugin::folder()?;
    let job = args.job.map_or_else(new_job, Ok)?;
    // Before the audit file, which may be in it: the home insists on making itself private.
    let home = (args.method == Method::Tpm)
        .then(|| -> Result<_> { Ok(Home::open(&host::state_folder()?)?) })
        .transpose()?;
    let (trail, log) = open_audit(args.audit, &job)?;
    let private = private_folder()?;

    let (secret, agent) = match home {
        Some(home) => {
            let options = Options::new(job.clone(), private.path().join("agent.sock"), log);
            let agent = Embedded::start(
                &home,
                Options { tpm: args.tpm.unwrap_or(TpmChoice::Auto), ..options },
            )?;
            let enrolled = if agent.newly_enrolled() { ", enrolled just now" } else { "" };
            say(format_args!("job {job} uses {}{enrolled}", agent.tpm()));
            (Secret::Agent(agent.socket().to_owned()), Some(agent))
        }
        None => {
            let path = private.path().join("key");
            key_file::create(&path)
                .map_err(|error| anyhow!("cannot write the job's key: {error}; set TMPDIR"))?;
            say(format_args!("job {job} uses a fresh key"));
            (Secret::KeyFile(path), None)
        }
    };

    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]);
    environment::apply(&mut command, &job, &plugin, args.core.as_deref(), &secret, trail.path())?;
    let status = match supervisor.run(&mut command) {
        Ok(status) => status,
        Err(error) => {
            say(format_args!("cannot run {:?}: {error}", args.command[0]));
            return Ok(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 });
        }
    };
    // The agent writes its last records as it stops.
    drop(agent);

    let tally = trail.tally(&job)?;
    let unprotected = !tally.used && !args.allow_unused;
    if unprotected {
        say("WARNING: NO PROCESS OF THIS JOB USED AUTHKEY, so none of its traffic was protected. \
             Check that its MPI was built with libfabric (OFI), and that no option picks another \
             transport. If this is expected, pass --allow-unused.");
    }
    say(format_args!("job {job}: {tally}; audit trail in {}", trail.path().display()));
    Ok(if unprotected && status == 0 { UNPROTECTED } else { status })
}

/// A name that sorts by time, and that no other run has.
fn new_job() -> Result<JobId> {
    let time =
        humantime::format_rfc3339_seconds(SystemTime::now()).to_string().replace([':', '-'], "");
    Ok(format!("{time}-{}", hex::encode(host::random::<6>()?)).parse()?)
}

fn open_audit(path: Option<PathBuf>, job: &JobId) -> Result<(Trail, Arc<AuditLog>)> {
    let path = match path {
        Some(path) => path,
        None => host::state_folder()?.join(format!("audit/{job}.{}.jsonl", host::node_name())),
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
    let parents =
        ["XDG_RUNTIME_DIR", "TMPDIR"].into_iter().filter_map(env::var_os).chain(["/tmp".into()]);
    parents
        .filter(|parent| parent.len() <= MAX_PARENT && Path::new(parent).is_absolute())
        .find_map(|parent| builder.tempdir_in(parent).ok())
        .ok_or_else(|| {
            anyhow!("cannot make a temporary folder; set TMPDIR to a short, writable path")
        })
}
