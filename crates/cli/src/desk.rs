//! The way to the authority's keys: through an agent, or straight to the state folder.

use std::env;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Error, Result, anyhow};
use authkey_agent::embedded::{Home, KeyManager, PolicyStore};
use authkey_audit::{AuditFile, Origin};
use authkey_io::{AgentError, KeyClient, SITE_AGENT, host};
use authkey_proto::JobId;
use authkey_proto::shared::{KeyRequest, KeyResponse};

use crate::admin::Site;
use crate::say;

/// What a command does with rights. Only giving one needs the audit trail.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Give,
    ListOrTake,
}

pub enum Authority {
    Agent(KeyClient),
    Embedded(KeyManager),
}

impl Authority {
    pub fn open(purpose: Purpose) -> Result<Self> {
        if let Some(socket) = named_agent().or_else(site_agent) {
            return KeyClient::connect(&socket).map(Self::Agent).map_err(explain);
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
        Ok(Self::Embedded(KeyManager { store: PolicyStore::new(&home), origin, audit }))
    }

    /// Whether a job is asking, and so is on the list of each key that it creates.
    pub fn in_job(&self) -> bool {
        matches!(self, Self::Agent(agent) if agent.job().is_some())
    }

    /// The job that the user means by `name`. On a cluster their own jobs' names have a prefix.
    pub fn job(&self, name: JobId) -> Result<JobId> {
        match self {
            Self::Agent(agent) if agent.job().is_none() || agent.path() == site_socket() => {
                qualify(name, host::uid())
            }
            _ => Ok(name),
        }
    }

    pub fn ask(&self, request: KeyRequest) -> Result<KeyResponse> {
        Ok(match self {
            Self::Embedded(desk) => desk.ask(request, SystemTime::now())?,
            Self::Agent(agent) => agent.ask(request).map_err(explain)??,
        })
    }
}

fn qualify(name: JobId, uid: u32) -> Result<JobId> {
    let owner = name.as_str().strip_prefix('u').and_then(|rest| Some(rest.split_once('.')?.0));
    if [Some(name.as_str()), owner].into_iter().flatten().any(|it| it.parse::<u32>().is_ok()) {
        return Ok(name);
    }
    Ok(format!("u{uid}.{name}").parse()?)
}

pub fn home() -> Result<Home> {
    Ok(Home::open(&host::state_folder()?)?)
}

/// The agent that the environment names.
pub fn named_agent() -> Option<PathBuf> {
    var("FI_AUTHKEY_HOST_AGENT").or_else(|| var("FI_AUTHKEY_AGENT"))
}

/// The node's agent, if this is a cluster's node and the user hasn't chosen a state folder.
pub fn site_agent() -> Option<PathBuf> {
    Some(site_socket()).filter(|socket| var("AUTHKEY_HOME").is_none() && socket.exists())
}

/// Where a node's agent would listen.
pub fn site_socket() -> PathBuf {
    Site::default().agent_socket()
}

fn var(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn open_audit(home: &Home, node: &str) -> Result<AuditFile> {
    let path = match var("FI_AUTHKEY_AUDIT") {
        Some(path) => path,
        None => home.audit_folder()?.join(format!("{node}.jsonl")),
    };
    AuditFile::open(&path).map_err(|error| {
        anyhow!("cannot use the audit file {path:?}: {error}; name another in FI_AUTHKEY_AUDIT")
    })
}

fn explain(error: AgentError) -> Error {
    match error {
        AgentError::Unreachable(ref socket, _) if socket.as_os_str() == SITE_AGENT => {
            anyhow!("{error}; see `authkey doctor`")
        }
        AgentError::Unreachable(..) => {
            anyhow!("{error}; if its job has ended, unset FI_AUTHKEY_AGENT")
        }
        refused => refused.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plain_name_is_a_job_of_the_users_own() {
        let qualified = |name: &str| qualify(name.parse().unwrap(), 7).unwrap().to_string();
        assert_eq!(
            ["sim", "up.1", "42", "u8.sim"].map(qualified),
            ["u7.sim", "u7.up.1", "42", "u8.sim"]
        );
    }
}
