//! Enforcers' requests, and how an administrator binds their ports.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;

use authkey_audit::Event;
use authkey_cluster::wire::{Binding, JobAddresses, Response};
use authkey_net::Interface;
use authkey_proto::NodeName;
use authkey_proto::text::one_line;

use super::access::{AdminHandler, NodeHandler};
use crate::error::{Error, Result, ensure};
use crate::state::enforcers::BindingChanges;
use crate::store::Batch;

const MAX_ERROR_CHARS: usize = 512;

impl NodeHandler<'_> {
    /// A node that is not an enforcer gets a policy with no ports.
    pub fn whole_filter_policy(&mut self) -> Response {
        let policy = self.state.filter_policy(self.node.name(), self.now);
        let mut addresses = JobAddresses::new();
        for job in policy.ports.values().flat_map(|port| port.peer_access.keys()) {
            addresses.entry(job.clone()).or_insert_with(|| self.state.job_addresses(job).to_vec());
        }
        Response::FilterPolicy(policy, addresses, self.now)
    }

    /// Leaves out the addresses that this connection has been sent already.
    pub fn filter_policy_if_changed(&mut self) -> Option<Response> {
        let policy = self.state.filter_policy(self.node.name(), self.now);
        let exchange = &mut self.connection.exchange;
        let sent_before = mem::take(&mut exchange.sent_addresses);
        let mut changed = JobAddresses::new();
        let jobs: BTreeSet<_> =
            policy.ports.values().flat_map(|port| port.peer_access.keys()).collect();
        for job in jobs {
            let new = self.state.job_addresses(job);
            if !sent_before.get(job).is_some_and(|old| Arc::ptr_eq(old, &new) || *old == new) {
                changed.insert(job.clone(), new.to_vec());
            }
            exchange.sent_addresses.insert(job.clone(), new);
        }
        if changed.is_empty() && exchange.sent_policy.as_ref() == Some(&policy) {
            return None;
        }
        exchange.sent_policy = Some(policy.clone());
        Some(Response::FilterPolicy(policy, changed, self.now))
    }

    pub fn set_enforcer_error(&mut self, error: Option<String>) -> Response {
        let name = self.node.name();
        let enforcers = &mut self.state.enforcers;
        if let Some(error) = error.filter(|_| enforcers.contains(name)) {
            let start: String = error.chars().take(MAX_ERROR_CHARS).collect();
            enforcers.last_errors.insert(name.clone(), one_line(start));
        } else {
            enforcers.last_errors.remove(name);
        }
        Response::Done
    }
}

impl AdminHandler<'_> {
    pub fn bind_ports(&self, ports: Vec<(NodeName, Interface, Binding)>) -> Result<Response> {
        let mut state = self.api.state();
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
                |name: &_| state.enforcers.bindings.get(name).cloned().unwrap_or_default();
            changes.entry(name).or_insert_with_key(present).insert(port, binding);
        }
        state.enforcers.check(&changes, &state.nodes)?;
        for ((name, _), action) in actions {
            self.api.audit_or_refuse(self.record_about(&name, Event::Admin, action))?;
        }
        state.set_bindings(changes, Batch::default())?;
        Ok(Response::Done)
    }

    pub fn unbind_port(&self, name: NodeName, port: &Interface) -> Result<Response> {
        let mut state = self.api.state();
        let mut ports = state.enforcers.bindings.get(&name).cloned().unwrap_or_default();
        let Binding { host, .. } = ports.remove(port).ok_or_else(|| {
            Error::Invalid(format!("{port} of {name} is not bound; see `authkey enforcer list`"))
        })?;
        state.set_bindings([(name.clone(), ports)].into(), Batch::default())?;
        let action = format!("unbound {port} from {host}");
        self.api.audit_best_effort(self.record_about(&name, Event::Admin, action));
        Ok(Response::Done)
    }
}

fn join(items: &BTreeSet<impl ToString>) -> String {
    let items: Vec<_> = items.iter().map(ToString::to_string).collect();
    if items.is_empty() { "none".into() } else { items.join(" ") }
}
