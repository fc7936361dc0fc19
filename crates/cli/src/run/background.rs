//! The process that keeps a job's rights alive: its agent, or on a cluster the renewal of its grants.
//!
//! Ctrl-Z stops `authkey run`, but neither MPICH's ranks nor those on other hosts. So this runs in a
//! session of its own, until `authkey run` closes its standard input.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Result, anyhow};
use authkey_agent::embedded::{EmbeddedAgent, Options};
use authkey_audit::AuditFile;
use authkey_cluster::control::{self, Request, Response};
use authkey_proto::JobId;
use authkey_proto::shared::SharedKey;
use rustix::process::{self, Pid, Resource, Rlimit};
use serde::{Deserialize, Serialize};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::{Ending, Supervisor, Tpm};
use crate::desk::home;
use crate::{print, status};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Deserialize, Serialize)]
pub enum Task {
    Agent(Agent),
    Hold(Hold),
}

/// Serves the job, and answers with the TPM that it uses.
#[derive(Deserialize, Serialize)]
pub struct Agent {
    pub(super) job: JobId,
    pub(super) socket: OsString,
    pub(super) audit: OsString,
    pub(super) tpm: Option<Tpm>,
    pub(super) grant_lifetime: Option<Duration>,
    pub(super) key: Option<SharedKey>,
}

/// Has the node's agent keep a user's own job going, and answers with the job's full name.
#[derive(Deserialize, Serialize)]
pub struct Hold {
    pub(super) socket: OsString,
    pub(super) name: JobId,
    pub(super) run_id: u32,
    pub(super) nodes: String,
}

/// Dropping it ends the process, and waits for that.
pub struct Background {
    child: Child,
    pub answer: String,
}

impl Background {
    /// Waits for the task to be under way, unless a signal comes first.
    pub fn start(task: &Task, supervisor: &mut Supervisor) -> Result<Result<Self, Ending>> {
        let mut command = Command::new(env::current_exe()?);
        command.arg("run-background").stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().map_err(|error| {
            anyhow!("cannot start the job's agent: {error}; check `ulimit -n` and `ulimit -u`")
        })?;
        supervisor.spare(Pid::from_child(&child));
        let (input, output) = (child.stdin.as_ref(), child.stdout.take());
        let (input, output) = input.zip(output).expect("both are piped");
        serde_json::to_writer(input, task)?;
        let mut background = Self { child, answer: String::new() };

        let read = move || BufReader::new(output).lines().next().and_then(Result::ok);
        let line = match supervisor.unless_signalled(read) {
            Ok(line) => line.ok_or_else(|| anyhow!("the job's agent died as it started"))?,
            Err(ending) => return Ok(Err(ending)),
        };
        let answer: Result<String, String> = serde_json::from_str(&line)?;
        background.answer = answer.map_err(|why| anyhow!(why))?;
        Ok(Ok(background))
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        // This closes its input first. It fails if the supervisor has reaped the process already.
        let _ = self.child.wait();
    }
}

/// The process's own part.
pub fn serve() -> Result<()> {
    process::setsid()?;
    // A scheduler signals every process of a job, and the ranks need their agent until they have gone.
    for signal in [SIGHUP, SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, Arc::default())?;
    }
    // The agent takes descriptors for each rank. The job keeps the limit that it was given.
    let maximum = process::getrlimit(Resource::Nofile).maximum;
    let _ = process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });

    let task = Task::deserialize(&mut serde_json::Deserializer::from_reader(io::stdin()))?;
    let (keep, kept) = mpsc::channel();
    // A start may wait long for a lock. If the input closes meanwhile, the start is abandoned.
    thread::Builder::new().spawn(move || {
        let started = match task {
            Task::Agent(agent) => agent.start().map(|(answer, agent)| {
                let _ = keep.send(agent);
                answer
            }),
            Task::Hold(hold) => hold.start(),
        };
        let answer = serde_json::json!(started.map_err(|error| error.to_string()));
        let _ = print(&format!("{answer}\n"));
    })?;
    let _ = io::stdin().read_to_end(&mut Vec::new());
    drop(kept.try_recv());
    Ok(())
}

impl Agent {
    fn start(self) -> Result<(String, EmbeddedAgent)> {
        let audit = Arc::new(AuditFile::open(Path::new(&self.audit))?);
        let defaults = Options::new(self.job, self.socket.into(), audit);
        let options = Options {
            tpm: self.tpm.map(Into::into).unwrap_or_default(),
            grant_lifetime: self.grant_lifetime.unwrap_or(defaults.grant_lifetime),
            key: self.key,
            ..defaults
        };
        let agent = EmbeddedAgent::start(&home()?, options)?;
        let enrolled = if agent.newly_enrolled() { ", enrolled just now" } else { "" };
        Ok((format!("{}{enrolled}", agent.tpm()), agent))
    }
}

impl Hold {
    fn start(self) -> Result<String> {
        let (job, lease) = self.renew()?;
        thread::Builder::new().spawn(move || {
            let mut pause = lease / 8;
            loop {
                thread::sleep(pause);
                // If this keeps failing the grants run out, and the job is told.
                pause = self.renew().map_or(RETRY_INTERVAL.min(pause), |(_, lease)| lease / 8);
            }
        })?;
        Ok(job.to_string())
    }

    fn renew(&self) -> Result<(JobId, Duration)> {
        let (name, run_id, nodes) = (self.name.clone(), self.run_id, self.nodes.clone());
        match control::ask(
            Path::new(&self.socket),
            &Request::RegisterUserJob { name, run_id, nodes },
        )? {
            Response::UserJobRegistered(job, lease) => Ok((job, lease)),
            _ => Err(status::confused()),
        }
    }
}
