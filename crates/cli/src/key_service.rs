//! Where requests about shared keys go: to an agent, or straight to the state folder.

use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Error, Result, anyhow, ensure};
use authkey_agent::embedded::{Home, KeyManager, PolicyStore};
use authkey_audit::{AuditFile, Origin};
use authkey_io::{AgentError, KeyClient, SITE_AGENT, host};
use authkey_proto::JobId;
use authkey_proto::shared::{KeyRequest, KeyResponse};

use crate::admin::ConfigArg;
use crate::agent;
use crate::input::path_var;
use crate::output::say;

/// Giving a right requires the audit trail. A full disk must not stop a listing or a revocation.
#[derive(Clone, Copy, PartialEq)]
pub enum Audit {
    Required,
    BestEffort,
}

pub enum KeyService {
    Agent(KeyClient),
    Embedded(KeyManager),
}

impl KeyService {
    pub fn open(need: Audit) -> Result<Self> {
        if let Some(socket) = agent::socket_from_environment().or_else(agent::node_socket) {
            return KeyClient::connect(&socket).map(Self::Agent).map_err(add_remedy);
        }
        let home = open_home_unless_in_cluster()?;
        let origin = Origin { job: None, uid: host::uid(), node: host::node_name() };
        let audit = match open_audit(&home, &origin.node) {
            Ok(audit) => Some(Arc::new(audit)),
            Err(error) if need == Audit::Required => return Err(error),
            Err(error) => {
                say!("warning: carrying on without an audit trail: {error}");
                None
            }
        };
        Ok(Self::Embedded(KeyManager { store: PolicyStore::new(&home), origin, audit }))
    }

    /// Whether a job is asking, and so becomes a member of each key that it creates.
    pub fn is_in_job(&self) -> bool {
        matches!(self, Self::Agent(client) if client.job().is_some())
    }

    /// The job that the user means by `name`. On a cluster their own jobs' names have a prefix.
    pub fn full_job_name(&self, name: JobId) -> Result<JobId> {
        if let Self::Agent(client) = self
            && (client.job().is_none() || client.path() == agent::configured_socket())
        {
            return qualify(name, host::uid());
        }
        Ok(name)
    }

    pub fn ask(&self, request: KeyRequest) -> Result<KeyResponse> {
        Ok(match self {
            Self::Embedded(manager) => manager.ask(request, SystemTime::now())?,
            Self::Agent(client) => client.ask(request).map_err(add_remedy)??,
        })
    }
}

/// Adds the prefix `uUID.`, unless `name` has such a prefix or is that of a scheduler's job.
fn qualify(name: JobId, uid: u32) -> Result<JobId> {
    let prefix = name.as_str().strip_prefix('u').and_then(|rest| rest.split_once('.'));
    if name.is_schedulers() || prefix.is_some_and(|(owner, _)| owner.parse::<u32>().is_ok()) {
        return Ok(name);
    }
    Ok(format!("u{uid}.{name}").parse()?)
}

/// Opens the user's state folder, which creates it if it is missing.
pub fn open_home() -> Result<Home> {
    Ok(Home::open(&host::state_folder()?)?)
}

/// Whether this host belongs to a cluster, and the user hasn't chosen a state folder instead.
pub fn is_for_cluster() -> Result<bool> {
    if path_var("AUTHKEY_HOME").is_some() {
        return Ok(false);
    }
    let config = ConfigArg::default().load(&["cluster"])?;
    Ok(config.cluster.authority.is_some() || config.authority.state.exists())
}

/// A change to a private ledger must not pass for one that the cluster acts on.
pub fn open_home_unless_in_cluster() -> Result<Home> {
    ensure!(
        !is_for_cluster()?,
        "this host belongs to a cluster, and has no agent to ask. Run the command in a job or on a \
         node. For the jobs of a state folder instead, set AUTHKEY_HOME to that folder, such as {:?}",
        host::state_folder().unwrap_or_default()
    );
    open_home()
}

fn open_audit(home: &Home, node: &str) -> Result<AuditFile> {
    let path = match path_var("FI_AUTHKEY_AUDIT") {
        Some(path) => path,
        None => home.audit_folder()?.join(format!("{node}.jsonl")),
    };
    AuditFile::open(&path).map_err(|error| {
        anyhow!("cannot use the audit file {path:?}: {error}; name another in FI_AUTHKEY_AUDIT")
    })
}

fn add_remedy(error: AgentError) -> Error {
    let AgentError::Unreachable(socket, _) = &error else { return error.into() };
    if socket.as_os_str() == SITE_AGENT {
        anyhow!("{error}; see `authkey doctor`")
    } else {
        anyhow!("{error}; if its job has ended, unset FI_AUTHKEY_AGENT")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plain_name_is_a_job_of_the_users_own() {
        let qualified = |name: &str| qualify(name.parse().unwrap(), 7).unwrap().to_string();
        assert_eq!(
            ["sim", "up.1", "42", "pbs:1.a", "u8.sim"].map(qualified),
            ["u7.sim", "u7.up.1", "42", "pbs:1.a", "u8.sim"]
        );
    }
}
