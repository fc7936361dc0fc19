//! Who a client is, and which requests it may make.
//!
//! Nodes and administrators are served by a [`NodeHandler`] and an [`AdminHandler`]. Making one
//! checks the client against the state again, so a revocation also affects connections that are open.

use std::fmt::Display;
use std::net::SocketAddr;
use std::sync::MutexGuard;
use std::time::SystemTime;

use authkey_audit::{Event, Record};
use authkey_cluster::wire::{ClientRole, Refusal};
use authkey_proto::{Clock, DenyReason, Label, NodeName};
use authkey_trust::Fingerprint;
use authkey_trust::enrol::Enrolment;
use authkey_trust::mtls::Claim;

use super::Api;
use super::connection::{Client, Connection};
use crate::state::State;

/// Serves one request of an enrolled node.
pub struct NodeHandler<'a> {
    pub api: &'a Api,
    /// The lock is held from the check of the enrolment, so that a revoked node is given nothing.
    pub state: MutexGuard<'a, State>,
    pub connection: &'a mut Connection,
    pub node: Enrolment,
    pub agent_key: Fingerprint,
    pub now: SystemTime,
}

/// Serves one request of an administrator.
pub struct AdminHandler<'a> {
    pub api: &'a Api,
    pub name: Label,
    pub from: SocketAddr,
}

impl Api {
    pub fn authenticate(&self, claim: Claim, from: SocketAddr) -> Connection {
        let client = match claim {
            Claim::ClientIdentity(key) if self.state().identities.contains_key(&key) => {
                Client::Identity(key)
            }
            Claim::Anonymous | Claim::ClientIdentity(_) => Client::Anonymous,
            Claim::Node(claim) => {
                // The enrolment is copied so that the signature is checked outside the lock.
                let enrolment = self.state().nodes.enrolment(claim.name()).cloned();
                match enrolment {
                    Some(node) if claim.is_certified_by(&node) => Client::Node(node, claim.key()),
                    _ => Client::UnprovenNode(claim.name().clone()),
                }
            }
        };
        Connection { client, from, exchange: Default::default(), subject: None }
    }

    pub(super) fn require_node<'a>(
        &'a self,
        connection: &'a mut Connection,
    ) -> Result<NodeHandler<'a>, DenyReason> {
        let name = match &connection.client {
            Client::Node(node, _) => node.name(),
            Client::UnprovenNode(name) => name,
            Client::Anonymous | Client::Identity(_) => return Err(DenyReason::NotPermitted),
        };
        let state = self.state();
        if state.nodes.all.get(name).is_some_and(|node| node.revoked) {
            return Err(DenyReason::NodeRevoked);
        }
        let node = state.nodes.enrolment(name).ok_or(DenyReason::NotAdmitted)?.clone();
        match connection.client {
            Client::Node(ref proved, agent_key) if *proved == node => {
                let now = self.clock.now();
                Ok(NodeHandler { api: self, state, connection, node, agent_key, now })
            }
            _ => Err(DenyReason::WrongTpm),
        }
    }

    /// Gives the name of the client's identity.
    pub(super) fn require_role(&self, client: &Client, role: ClientRole) -> Result<Label, Refusal> {
        if let Client::Identity(key) = client
            && let Some(identity) = self.state().identities.get(key)
            && identity.role == role
        {
            return Ok(identity.name.clone());
        }
        let whose = match role {
            ClientRole::Admin => "an administrator's",
            ClientRole::Scheduler => "the scheduler's",
        };
        let why = format!("that needs {whose} identity; see `authkey authority identity list`");
        Err(Refusal::new(DenyReason::NotPermitted, why))
    }
}

impl AdminHandler<'_> {
    pub fn record(&self, event: Event, action: impl Display) -> Record {
        let record = Record { peer: Some(self.from), ..self.api.record(event) };
        record.detailed(format_args!("{}: {action}", self.name))
    }

    pub fn record_about(&self, node: &NodeName, event: Event, action: impl Display) -> Record {
        Record { peer_node: Some(node.to_string()), ..self.record(event, action) }
    }
}
