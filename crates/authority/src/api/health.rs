//! The nodes' health, as they report it and as the authority sees it.

use std::time::Duration;

use authkey_cluster::wire::{NodeHealth, NodeInfo, NodeState, Response};
use authkey_io::lock;
use authkey_proto::{Clock, NodeName};

use super::Api;
use super::status::{bounded_line, node_state};
use crate::error::Result;
use crate::store::StoredHealth;

/// A node that has been silent for longer has no say in whose clock is wrong.
const VOTE_TIMEOUT: Duration = Duration::from_secs(10 * 60);
const MAX_VERSION_CHARS: usize = 32;

impl Api {
    pub(super) fn store_health(&self, node: &NodeName, health: NodeHealth) -> Result<Response> {
        let NodeHealth { version, skew, problem } = health;
        let is_wrong = NodeHealth::is_skewed(skew) && self.is_outvoted(node, skew)?;
        let problem = problem
            .as_deref()
            .map(bounded_line)
            .or(is_wrong.then(|| NodeHealth::clock_problem(skew)));
        let version = bounded_line(&version).chars().take(MAX_VERSION_CHARS).collect();
        self.cluster_audit.store.set_health(
            node,
            &NodeHealth { version, skew, problem },
            self.clock.wall(),
        )?;
        Ok(Response::ClockIsWrong(is_wrong))
    }

    /// Whether at least as many clocks agree with the authority's as with that of `node`. Otherwise one
    /// wrong clock at the authority would have every node drained.
    fn is_outvoted(&self, node: &NodeName, skew: i64) -> Result<bool> {
        let mut others = self.cluster_audit.store.health()?;
        others.retain(|name, other| {
            name != node && self.clock.wall() < other.last_contact + VOTE_TIMEOUT
        });
        let agreeing_with = |clock: i64| {
            let skews = others.values().filter_map(|other| other.skew);
            skews.filter(|other| !NodeHealth::is_skewed(other.saturating_sub(clock))).count()
        };
        Ok(agreeing_with(0) >= agreeing_with(skew))
    }

    /// If the stored health can't be read, the overview says so, and this gives what memory knows.
    pub(super) fn list_nodes(&self) -> Vec<NodeInfo> {
        let is_available = self.availability.check().is_ok();
        let stored = is_available
            .then(|| self.cluster_audit.store.health().ok())
            .flatten()
            .unwrap_or_default();
        let contacts = lock(&self.cluster_audit.contacts).clone();
        let state = self.state_with_reports();
        let known = state.records.nodes.all.iter().map(|(name, node)| {
            let node_state = node_state(&state, name);
            let health = stored.get(name).filter(|_| node_state != NodeState::Admitted);
            NodeInfo {
                name: name.clone(),
                state: node_state,
                ek: node.ek,
                addresses: node.addresses.clone(),
                version: health.and_then(|health| health.version.clone()),
                skew: health.and_then(|health| health.skew),
                last_contact: health
                    .map(|health| health.last_contact)
                    .max(contacts.get(name).copied()),
                problem: problem(node_state, health),
            }
        });
        let pending = state.pending(self.clock.now()).into_iter().map(|node| NodeInfo {
            name: node.name,
            state: if node.certified { NodeState::Pending } else { NodeState::Uncertified },
            ek: Some(node.ek),
            addresses: vec![node.from],
            version: None,
            skew: None,
            last_contact: None,
            problem: None,
        });
        let mut nodes: Vec<_> = known.chain(pending).collect();
        nodes.sort_by(|a, b| a.name.cmp(&b.name));
        nodes
    }
}

fn problem(state: NodeState, health: Option<&StoredHealth>) -> Option<String> {
    match state {
        NodeState::Revoked => Some("it is revoked; reinstate it, or forget it".into()),
        NodeState::Offline => Some("its agent is not connected; run `authkey status` there".into()),
        _ => health?.problem.clone(),
    }
}
