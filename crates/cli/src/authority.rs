//! The way to the authority: through the job's agent, or outside a job straight to the state folder.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use std::{env, io};

use anyhow::{Result, anyhow, bail};
use authkey_agent::embedded::{Desk, Home, Store};
use authkey_io::{AgentError, AuditLog, dial, frame, host};
use authkey_proto::audit::Origin;
use authkey_proto::rpc::{self, Request, Response};
use authkey_proto::shared::{KeyRequest, KeyResponse};
use authkey_proto::{DenyReason, Refusal};

use crate::say;

/// Longer than the agent waits for the ledger's lock and a slow disk.
const TIMEOUT: Duration = Duration::from_secs(30);

/// What a command does with rights. Only giving one needs the audit trail.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Give,
    ListOrTake,
}

pub enum Authority {
    Agent(UnixStream, PathBuf),
    Embedded(Desk),
}

impl Authority {
    pub fn open(purpose: Purpose) -> Result<Self> {
        if let Some(socket) = var("FI_AUTHKEY_AGENT") {
            let stream = dial(&socket, TIMEOUT).map_err(|error| unreachable(&socket, error))?;
            return match exchange(&stream, &socket, &Request::Manage { version: rpc::VERSION })? {
                Response::Welcome(_) => Ok(Self::Agent(stream, socket)),
                _ => bail!(AgentError::Refused(DenyReason::Version)),
            };
        }
        let (home, node) = (home()?, host::node_name());
        let audit = match open_audit(&home, &node) {
            Ok(audit) => Some(Arc::new(audit)),
            Err(error) if purpose == Purpose::Give => return Err(error),
            Err(error) => {
                say(format_args!("warning: carrying on without an audit trail: {error}"));
                None
            }
        };
        let origin = Origin { job: None, uid: host::uid(), node };
        Ok(Self::Embedded(Desk { store: Store::new(&home), origin, audit }))
    }

    /// Whether a job is asking, and so is on the list of each key that it creates.
    pub fn in_job(&self) -> bool {
        matches!(self, Self::Agent(..))
    }

    pub fn ask(&self, request: KeyRequest) -> Result<KeyResponse> {
        Ok(match self {
            Self::Embedded(desk) => desk.ask(request, SystemTime::now())?,
            Self::Agent(stream, socket) => match exchange(stream, socket, &Request::Keys(request))?
            {
                Response::Keys(outcome) => outcome?,
                _ => bail!(AgentError::Refused(DenyReason::Version)),
            },
        })
    }
}

pub fn home() -> Result<Home> {
    Ok(Home::open(&host::state_folder()?)?)
}

fn var(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn open_audit(home: &Home, node: &str) -> Result<AuditLog> {
    let path = match var("FI_AUTHKEY_AUDIT") {
        Some(path) => path,
        None => home.audit_folder()?.join(format!("{node}.jsonl")),
    };
    AuditLog::open(&path).map_err(|error| {
        anyhow!("cannot use the audit file {path:?}: {error}; name another in FI_AUTHKEY_AUDIT")
    })
}

fn exchange(stream: &UnixStream, socket: &Path, request: &Request) -> Result<Response> {
    match frame::send(stream, request).and_then(|()| frame::receive(stream)) {
        Ok(Response::Refused(Refusal::Denied(reason))) => bail!(AgentError::Refused(reason)),
        Ok(response) => Ok(response),
        Err(error) => Err(unreachable(socket, error)),
    }
}

fn unreachable(socket: &Path, error: io::Error) -> anyhow::Error {
    let error = AgentError::Unreachable(socket.into(), error);
    anyhow!("{error}; if its job has ended, unset FI_AUTHKEY_AGENT")
}
