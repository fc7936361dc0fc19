//! The process that keeps a job's rights alive: its agent, or on a cluster the renewal of its grants.
//!
//! Ctrl-Z stops `authkey run`, but neither MPICH's ranks nor those on other hosts. So this runs in a
//! session of its own, until `authkey run` closes its standard input.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Result, anyhow, bail};
use authkey_agent::embedded::{EmbeddedAgent, Options, TpmChoice, TpmKind};
use authkey_audit::AuditFile;
use authkey_authority_client::Backoff;
use authkey_cluster::control::{self, Request, Response};
use authkey_proto::JobId;
use authkey_proto::shared::SharedKey;
use rustix::process::{self, Pid};
use serde::{Deserialize, Serialize};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::supervisor::Supervisor;
use crate::key_service::open_home;
use crate::output::{print_line, say};
use crate::{agent, service};

const RETRY_BACKOFF: Duration = Duration::from_secs(1);

/// Paths are `OsString`s, since serde refuses a `PathBuf` that is not UTF-8.
#[derive(Deserialize, Serialize)]
pub enum Task {
    /// Serves the job, and answers with the TPM that it uses.
    Agent {
        job: JobId,
        socket: OsString,
        audit: OsString,
        tpm: Option<String>,
        grant_lifetime: Option<Duration>,
        key: Option<SharedKey>,
    },
    /// Keeps sending this registration to the node's agent, and answers with the job's full name.
    Register { socket: OsString, request: Request },
}

/// Dropping it ends the process, and waits for that.
pub struct Background {
    child: Child,
    pub answer: String,
}

impl Background {
    /// Waits until the task has started. If a signal comes first, the error is how to exit.
    pub fn start(task: &Task, supervisor: &mut Supervisor) -> Result<Self> {
        let mut command = Command::new(env::current_exe()?);
        command.arg("run-background").stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().map_err(|error| {
            anyhow!("cannot start the job's agent: {error}; check `ulimit -n` and `ulimit -u`")
        })?;
        supervisor.exclude(Pid::from_child(&child));
        serde_json::to_writer(child.stdin.as_ref().expect("it is piped"), task)?;
        let output = BufReader::new(child.stdout.take().expect("it is piped"));
        let mut background = Self { child, answer: String::new() };

        let Some(Ok(line)) = supervisor.unless_signalled(move || output.lines().next())? else {
            bail!("the job's agent died as it started");
        };
        let answer: Result<String, String> = serde_json::from_str(&line)?;
        background.answer = answer.map_err(|why| anyhow!(why))?;
        Ok(background)
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        // This closes its input first. It fails if the supervisor has reaped the process already.
        let _ = self.child.wait();
    }
}

/// The main function of the background process.
pub fn serve() -> Result<()> {
    process::setsid()?;
    // A scheduler signals every process of a job, and the ranks need their agent until they have gone.
    for signal in [SIGHUP, SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, Arc::default())?;
    }
    // The agent takes descriptors for each rank. The job keeps the limit that it was given.
    service::raise_descriptor_limit();

    let task = Task::deserialize(&mut serde_json::Deserializer::from_reader(io::stdin()))?;
    let (sender, started_agent) = mpsc::channel();
    // A start may wait long for a lock. If the input closes meanwhile, the start is abandoned.
    thread::Builder::new().spawn(move || {
        let answer = start(task, &sender).map_err(|error| error.to_string());
        let _ = print_line(serde_json::json!(answer));
    })?;
    let _ = io::stdin().read_to_end(&mut Vec::new());
    if let Ok((agent, audit)) = started_agent.try_recv() {
        drop(agent);
        if let Err(error) = audit.flush() {
            say!("warning: the job's audit file and summary are incomplete: {error}; make room");
        }
    }
    Ok(())
}

/// Gives the task's answer. An agent is sent to `owner`, which stops it by dropping it.
fn start(task: Task, owner: &mpsc::Sender<(EmbeddedAgent, Arc<AuditFile>)>) -> Result<String> {
    match task {
        Task::Agent { job, socket, audit, tpm, grant_lifetime, key } => {
            let audit = Arc::new(AuditFile::open(audit.as_ref())?);
            let defaults = Options::new(job, socket.into(), audit.clone());
            let tpm = match tpm.as_deref() {
                None | Some("auto") => TpmChoice::Auto,
                Some("software") => TpmChoice::Software,
                Some(device) => TpmChoice::Device(device.into()),
            };
            let grant_lifetime = grant_lifetime.unwrap_or(defaults.grant_lifetime);
            let options = Options { tpm, grant_lifetime, key, ..defaults };
            let agent = EmbeddedAgent::start(&open_home()?, options)?;
            let enrolled = if agent.newly_enrolled() { ", enrolled just now" } else { "" };
            let mut answer = format!("{}{enrolled}", agent.tpm());
            if let (TpmKind::SoftwareInstead(why), true) = (agent.tpm(), agent.newly_enrolled()) {
                answer += &format!(", because {why}");
            }
            let _ = owner.send((agent, audit));
            Ok(answer)
        }
        Task::Register { socket, request } => keep_registered(socket, request),
    }
}

fn keep_registered(socket: OsString, request: Request) -> Result<String> {
    let register = move || match control::ask(socket.as_ref(), &request)? {
        Response::UserJobRegistered(job, lifetime) => Ok((job, lifetime / 8)),
        _ => bail!(agent::UNEXPECTED_RESPONSE),
    };
    let (job, mut pause) = register()?;
    let mut backoff = Backoff::new(RETRY_BACKOFF, RETRY_BACKOFF);
    let mut interval = pause;
    thread::Builder::new().spawn(move || {
        loop {
            thread::sleep(pause);
            // If this keeps failing the grants run out, and the job is told.
            if let Ok((_, next)) = register() {
                interval = next;
                pause = next;
            } else {
                pause = backoff.next_delay().min(interval);
            }
        }
    })?;
    Ok(job.to_string())
}
