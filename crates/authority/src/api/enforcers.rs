//! Enforcers' requests, and how an administrator binds their ports.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;

use authkey_audit::Event;
use authkey_cluster::wire::{Binding, JobAddresses, Response, Revision};
use authkey_net::Interface;
use authkey_proto::NodeName;

use super::access::{AdminHandler, NodeHandler};
use super::status::bounded_line;
use crate::error::{Result, ensure};
use crate::model::{Change, Revocation};
use crate::state::enforcers::BindingChanges;
use crate::trail;

impl NodeHandler<'_> {
    /// A node that is not an enforcer gets a policy with no ports.
    pub fn whole_filter_policy(&mut self) -> Response {
        let policy = self.state.filter_policy(self.node.name(), self.api.grace(), self.now);
        let mut addresses = JobAddresses::new();
        for job in policy.ports.values().flat_map(|port| port.peer_access.keys()) {
            addresses
                .entry(job.clone())
                .or_insert_with(|| self.state.records.job_addresses(job).to_vec());
        }
        Response::FilterPolicy(policy, addresses, self.issue_receipt(None), self.now)
    }

    /// Leaves out the addresses that this connection has been sent already.
    pub fn filter_policy_if_changed(&mut self, known: Revision) -> Option<Response> {
        let is_receipt_current = self.is_receipt_current(known);
        let policy = self.state.filter_policy(self.node.name(), self.api.grace(), self.now);
        let exchange = &mut self.connection.exchange;
        let sent_before = mem::take(&mut exchange.sent_addresses);
        let mut changed = JobAddresses::new();
        let jobs: BTreeSet<_> =
            policy.ports.values().flat_map(|port| port.peer_access.keys()).collect();
        for job in jobs {
            let new = self.state.records.job_addresses(job);
            if !sent_before.get(job).is_some_and(|old| Arc::ptr_eq(old, &new) || *old == new) {
                changed.insert(job.clone(), new.to_vec());
            }
            exchange.sent_addresses.insert(job.clone(), new);
        }
        if is_receipt_current
            && changed.is_empty()
            && exchange.sent_policy.as_ref() == Some(&policy)
        {
            return None;
        }
        exchange.sent_policy = Some(policy.clone());
        Some(Response::FilterPolicy(policy, changed, self.issue_receipt(None), self.now))
    }

    pub fn set_enforcer_error(&mut self, error: Option<String>) -> Response {
        let name = self.node.name();
        if let Some(error) = error.filter(|_| self.state.records.enforcers.contains(name)) {
            self.state.enforcer_errors.insert(name.clone(), bounded_line(&error));
        } else {
            self.state.enforcer_errors.remove(name);
        }
        Response::Done
    }
}

impl AdminHandler<'_> {
    pub fn bind_ports(&self, ports: Vec<(NodeName, Interface, Binding)>) -> Result<Response> {
        let mut state = self.api.state_for_change()?;
        let mut changes = BindingChanges::new();
        let mut actions = BTreeMap::new();
        for (name, port, binding) in ports {
            let action = format!(
                "bound {port} to {}; MACs {}; addresses {}; VLANs {}",
                binding.host,
                join(&binding.macs),
                join(&binding.addresses),
                join(&binding.vlans)
            );
            ensure!(
                actions.insert((name.clone(), port.clone()), action).is_none(),
                "{port} of {name} is listed twice; give all its addresses at once"
            );
            let present =
                |name: &_| state.records.enforcers.bindings.get(name).cloned().unwrap_or_default();
            changes.entry(name).or_insert_with_key(present).insert(port, binding);
        }
        let bound = &state.records.enforcers.bindings;
        actions.retain(|(name, port), _| {
            bound.get(name).and_then(|ports| ports.get(port)) != changes[name].get(port)
        });
        if actions.is_empty() {
            return Ok(Response::NoChange);
        }
        state.records.enforcers.check(&changes, &state.records.nodes)?;
        for ((name, _), action) in &actions {
            self.api.audit_or_refuse(self.record_about(name, Event::Admin, action))?;
        }
        state.commit(vec![Change::Bindings(changes)])?;
        Ok(Response::Done)
    }

    pub fn unbind_port(&self, name: NodeName, port: &Interface) -> Result<Response> {
        let mut state = self.api.state_for_change()?;
        let ports = state.records.enforcers.bindings.get(&name);
        let Some(Binding { host, .. }) = ports.and_then(|ports| ports.get(port)) else {
            return state.check_stored().map(|()| Response::NoChange);
        };
        let action = format!("{}{port} from {host}", trail::UNBOUND);
        let record = self.record_about(&name, Event::Admin, action);
        self.api.revoke_and_remember(&mut state, Revocation::Port(name, port.clone()), record)?;
        Ok(Response::Done)
    }
}

fn join(items: &BTreeSet<impl ToString>) -> String {
    let items: Vec<_> = items.iter().map(ToString::to_string).collect();
    if items.is_empty() { "none".into() } else { items.join(" ") }
}
