//! The lists and metrics that describe the authority.

use std::sync::atomic::Ordering;

use authkey_cluster::wire::{EnforcerInfo, JobInfo, NodeInfo, NodeState, Overview};
use authkey_proto::{Clock, NodeName, since_epoch};
use authkey_telemetry::Metrics;

use super::Api;
use crate::state::State;

impl Api {
    pub(super) fn overview(&self) -> Overview {
        let state = self.state();
        let to_wall = |time| self.clock.to_wall(time);
        let enrolled = state.nodes.all.iter().filter(|(_, node)| node.enrolment.is_some());
        Overview {
            key: state.keyring.signer.root().fingerprint(),
            key_in_tpm: state.keyring.is_in_tpm(),
            rotation: state.keyring.rotation().map(|(signs, ends)| (to_wall(signs), to_wall(ends))),
            lease: self.lease(),
            enrolled: enrolled.clone().count() as u64,
            online: enrolled.filter(|(name, _)| state.watchers.is_watching(name)).count() as u64,
            pending_nodes: state.pending_nodes.recent(self.clock.now()).count() as u64,
            jobs: state.jobs.running().count() as u64,
            reconciled: state.reconciled.map(to_wall),
            audit_failure: self.trail.health().failing,
        }
    }

    pub fn metrics(&self) -> String {
        let overview = self.overview();
        let reconciled = overview.reconciled.map_or(0, |time| since_epoch(time).as_secs());
        let state = self.state();
        let names = state.enforcers.bindings.keys();
        let enforcers = names.len() as u64;
        let online =
            names.filter(|name| node_state(&state, name) == NodeState::Online).count() as u64;
        let failing = state.enforcers.last_errors.len() as u64;
        drop(state);
        Metrics::new(&self.trail)
            .gauge("nodes_enrolled", "Nodes that are enrolled", overview.enrolled)
            .gauge("nodes_online", "Nodes whose agents are connected", overview.online)
            .gauge("nodes_pending", "TPMs that wait to be admitted", overview.pending_nodes)
            .gauge("jobs", "Jobs that run", overview.jobs)
            .gauge("enforcers", "Enforcers that have a bound port", enforcers)
            .gauge("enforcers_online", "Those of them that are connected", online)
            .gauge("enforcers_troubled", "Those of them that can't enforce their policy", failing)
            .gauge(
                "survey_timestamp_seconds",
                "When the scheduler last listed its jobs",
                reconciled,
            )
            .counter("grants", "Grants signed", self.grants_signed.load(Ordering::Relaxed))
            .histogram("request_duration_seconds", "Deciding a request", &self.request_latency)
            .encode()
    }

    pub(super) fn list_nodes(&self) -> Vec<NodeInfo> {
        let state = self.state();
        let known = state.nodes.all.iter().map(|(name, node)| NodeInfo {
            name: name.clone(),
            state: node_state(&state, name),
            ek: node.ek,
            addresses: node.addresses.clone(),
        });
        let pending = state.pending_nodes.recent(self.clock.now()).map(|node| NodeInfo {
            name: node.name.clone(),
            state: if node.certified { NodeState::Pending } else { NodeState::Uncertified },
            ek: Some(node.ek),
            addresses: vec![node.from],
        });
        let mut nodes: Vec<_> = known.chain(pending).collect();
        nodes.sort_by(|a, b| a.name.cmp(&b.name));
        nodes
    }

    pub(super) fn list_jobs(&self) -> Vec<JobInfo> {
        let state = self.state();
        let jobs = state.jobs.running().map(|(name, job)| JobInfo {
            job: name.clone(),
            uid: job.record.uid,
            nodes: job.nodes().cloned().collect(),
            until: self.clock.to_wall(job.record.until),
            used: job.record.used,
        });
        jobs.collect()
    }

    pub(super) fn list_enforcers(&self) -> Vec<EnforcerInfo> {
        let state = self.state();
        let enforcers = state.enforcers.bindings.iter().map(|(name, ports)| EnforcerInfo {
            name: name.clone(),
            state: node_state(&state, name),
            last_error: state.enforcers.last_errors.get(name).cloned(),
            ports: ports.clone(),
        });
        enforcers.collect()
    }
}

fn node_state(state: &State, name: &NodeName) -> NodeState {
    match state.nodes.all.get(name).filter(|node| !node.revoked) {
        None => NodeState::Revoked,
        Some(node) if node.enrolment.is_none() => NodeState::Admitted,
        Some(_) if state.watchers.is_watching(name) => NodeState::Online,
        Some(_) => NodeState::Offline,
    }
}
