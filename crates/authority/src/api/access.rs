//! Who a client is, and which requests it may make.
//!
//! Nodes and administrators are served by a [`NodeHandler`] and an [`AdminHandler`]. Making one
//! checks the client against the state again, so a revocation also affects connections that are open.

use std::fmt::Display;
use std::net::SocketAddr;
use std::time::{Instant, SystemTime};

use authkey_audit::{Event, Record};
use authkey_cluster::wire::{ClientRole, IdentityInfo, Refusal};
use authkey_io::lock;
use authkey_proto::{Clock, DenyReason, JobPrefix, Label, NodeName};
use authkey_trust::Fingerprint;
use authkey_trust::enrol::Enrolment;
use authkey_trust::mtls::Claim;
use tokio::sync::watch;

use super::connection::{Client, Connection};
use super::{Api, Locked};
use crate::error::{Error, Result};

/// Serves one request of an enrolled node.
pub struct NodeHandler<'a> {
    pub api: &'a Api,
    /// The lock is held from the check of the enrolment, so that a revoked node is given nothing.
    pub state: Locked<'a>,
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

/// Serves one request of a scheduler.
pub struct SchedulerHandler<'a> {
    pub api: &'a Api,
    /// No job is touched that does not have this.
    pub prefix: Option<JobPrefix>,
}

impl Api {
    /// A client may have just made a change at another instance, so this first catches up with all
    /// that was stored before it `arrived`.
    pub fn authenticate(
        &self,
        claim: Claim,
        from: SocketAddr,
        arrived: Instant,
    ) -> Result<Connection> {
        let mut state = self.state();
        self.availability.check().map_err(Error::Unavailable)?;
        if !self.availability.is_current_as_of(arrived) {
            state.catch_up()?;
        }
        let client = match claim {
            Claim::ClientIdentity(key) if state.records.identities.contains_key(&key) => {
                Client::Identity(key)
            }
            Claim::Anonymous | Claim::ClientIdentity(_) => Client::Anonymous,
            Claim::Node(claim) => {
                // The enrolment is copied so that the signature is checked outside the lock.
                let enrolment = state.records.nodes.enrolment(claim.name()).cloned();
                drop(state);
                match enrolment {
                    Some(node) if claim.is_certified_by(&node) => Client::Node(node, claim.key()),
                    _ => Client::UnprovenNode(claim),
                }
            }
        };
        Ok(Connection { client, from, exchange: Default::default(), subject: None })
    }

    /// A request that `may_change` something keeps other instances from writing meanwhile.
    pub(super) fn require_node<'a>(
        &'a self,
        connection: &'a mut Connection,
        may_change: bool,
    ) -> Result<NodeHandler<'a>> {
        let name = connection.client.node_name().ok_or(DenyReason::NotPermitted)?;
        let is_proven = matches!(connection.client, Client::Node(..));
        let state = if may_change && is_proven { self.state_for_change()? } else { self.state() };
        let nodes = &state.records.nodes;
        if nodes.all.get(name).is_some_and(|node| node.revoked) {
            return Err(DenyReason::NodeRevoked.into());
        }
        let node = nodes.enrolment(name).ok_or(DenyReason::NotAdmitted)?.clone();
        match connection.client {
            Client::Node(ref proved, agent_key) if *proved == node => {
                let now = self.clock.now();
                lock(&self.cluster_audit.contacts).insert(node.name().clone(), self.clock.wall());
                Ok(NodeHandler { api: self, state, connection, node, agent_key, now })
            }
            _ => Err(DenyReason::WrongTpm.into()),
        }
    }

    pub(super) fn require_role(
        &self,
        client: &Client,
        role: ClientRole,
    ) -> Result<IdentityInfo, Refusal> {
        if let Client::Identity(key) = client
            && let Some(identity) = self.state().records.identities.get(key)
            && identity.role == role
        {
            return Ok(identity.clone());
        }
        let whose = match role {
            ClientRole::Admin => "an administrator's",
            ClientRole::Scheduler => "the scheduler's",
        };
        let why = format!("that needs {whose} identity; see `authkey authority identity list`");
        Err(Refusal::new(DenyReason::NotPermitted, why))
    }
}

impl NodeHandler<'_> {
    /// Gives a receiver of the changes that concern the node from now on.
    pub fn subscribe(&mut self) -> watch::Receiver<()> {
        let changed = self.state.watchers.subscribe(self.node.name());
        self.connection.exchange.subscription.insert(changed).clone()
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
