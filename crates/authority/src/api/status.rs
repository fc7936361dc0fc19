//! The lists and metrics that describe the authority.

use std::sync::atomic::Ordering;

use authkey_cluster::wire::{ClientRole, EnforcerInfo, JobInfo, NodeState, Overview};
use authkey_io::lock;
use authkey_proto::text::one_line;
use authkey_proto::{Clock, NodeName, since_epoch};
use authkey_telemetry::Metrics;

use super::{Api, Locked};
use crate::state::State;

const MAX_ERROR_CHARS: usize = 512;

/// A client's account of its own failure, as it may be stored and shown.
pub(super) fn bounded_line(error: &str) -> String {
    one_line(error.chars().take(MAX_ERROR_CHARS).collect::<String>())
}

impl Api {
    /// If the other instances' reports can't be read, the last ones serve.
    pub(super) fn state_with_reports(&self) -> Locked<'_> {
        let mut state = self.state();
        if self.availability.check().is_ok() {
            let _ = state.read_reports();
        }
        state
    }

    fn scheduler_failure(&self, state: &State) -> Option<String> {
        state.records.schedulers.iter().find_map(|(prefix, status)| {
            // After an outage of its own, the authority gives the scheduler time to come back.
            let is_overdue = status.heard.is_some_and(|(heard, due)| {
                heard.max(state.writable_since) + due.duration_since(heard).unwrap_or_default()
                    < self.clock.now()
            });
            let overdue = "the scheduler's list of jobs is overdue; see `systemctl status authkey-slurm`, \
                           and check that squeue answers";
            let failure = status.failure.clone().or(is_overdue.then(|| overdue.into()))?;
            let mut identities = state.records.identities.values();
            identities.find(|id| id.role == ClientRole::Scheduler && id.prefix == *prefix)?;
            Some(prefix.as_ref().map_or(failure.clone(), |prefix| format!("{prefix}: {failure}")))
        })
    }

    pub(super) fn overview(&self) -> Overview {
        let state = self.state_with_reports();
        let to_wall = |time| self.clock.to_wall(time);
        let enrolled = state.records.nodes.all.iter().filter(|(_, node)| node.enrolment.is_some());
        let own_name = state.store.is_shared().then_some(&state.instances.name);
        Overview {
            key: state.keyring.signer.root().fingerprint(),
            key_in_tpm: state.keyring.is_in_tpm(),
            rotation: state.keyring.rotation().map(|(signs, ends)| (to_wall(signs), to_wall(ends))),
            lease: self.lease(),
            grace: self.grace(),
            instances: own_name.into_iter().chain(state.instances.others.keys()).cloned().collect(),
            enrolled: enrolled.clone().count() as u64,
            online: enrolled.filter(|(name, _)| state.is_online(name)).count() as u64,
            pending_nodes: state.pending(self.clock.now()).len() as u64,
            jobs: state.records.jobs.running().count() as u64,
            lapsed_jobs: state
                .records
                .jobs
                .running()
                .filter(|(_, job)| job.record.until <= self.clock.now())
                .count() as u64,
            reconciled: state
                .records
                .schedulers
                .values()
                .filter_map(|status| status.heard)
                .max()
                .map(|(heard, _)| to_wall(heard)),
            scheduler_failure: self.scheduler_failure(&state),
            database_failure: self
                .availability
                .check()
                .err()
                .or(state.write_failure.clone())
                .or(state.reserve_failure.clone()),
            audit_failure: self.trail.health().failing,
            cluster_audit_failure: lock(&self.cluster_audit.failure).clone(),
        }
    }

    pub fn metrics(&self) -> String {
        let overview = self.overview();
        let reconciled = overview.reconciled.map_or(0, |time| since_epoch(time).as_secs());
        let unhealthy =
            self.list_nodes().iter().filter(|node| node.problem.is_some()).count() as u64;
        let state = self.state();
        let names = state.records.enforcers.bindings.keys();
        let enforcers = names.len() as u64;
        let online =
            names.clone().filter(|name| node_state(&state, name) == NodeState::Online).count()
                as u64;
        let failing = names.filter_map(|name| state.enforcer_error(name)).count() as u64;
        drop(state);
        Metrics::new(&self.trail)
            .gauge("nodes_enrolled", "Nodes that are enrolled", overview.enrolled)
            .gauge("nodes_online", "Nodes whose agents are connected", overview.online)
            .gauge("nodes_pending", "TPMs that wait to be admitted", overview.pending_nodes)
            .gauge("nodes_unhealthy", "Nodes that can't serve jobs", unhealthy)
            .flag(
                "cluster_audit_up",
                "Whether nodes' records can be stored",
                overview.cluster_audit_failure.is_none(),
            )
            .gauge("jobs", "Jobs that run", overview.jobs)
            .gauge("jobs_lapsed", "Those of them that are in their grace", overview.lapsed_jobs)
            .flag(
                "database_up",
                "Whether changes can be stored",
                overview.database_failure.is_none(),
            )
            .flag(
                "scheduler_up",
                "Whether the scheduler's jobs are renewed, under the right settings",
                overview.scheduler_failure.is_none(),
            )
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

    pub(super) fn list_jobs(&self) -> Vec<JobInfo> {
        let state = self.state();
        let jobs = state.records.jobs.running().map(|(name, job)| JobInfo {
            job: name.clone(),
            uid: job.record.uid,
            nodes: job.nodes().cloned().collect(),
            until: self.clock.to_wall(job.record.until),
            is_revoked: state.records.shared_keys.is_revoked(job.record.uid, name),
            used: job.record.used,
        });
        jobs.collect()
    }

    pub(super) fn list_enforcers(&self) -> Vec<EnforcerInfo> {
        let state = self.state_with_reports();
        let enforcers = state.records.enforcers.bindings.iter().map(|(name, ports)| EnforcerInfo {
            name: name.clone(),
            state: node_state(&state, name),
            last_error: state.enforcer_error(name).cloned(),
            ports: ports.clone(),
        });
        enforcers.collect()
    }
}

pub(super) fn node_state(state: &State, name: &NodeName) -> NodeState {
    match state.records.nodes.all.get(name).filter(|node| !node.revoked) {
        None => NodeState::Revoked,
        Some(node) if node.enrolment.is_none() => NodeState::Admitted,
        Some(_) if state.is_online(name) => NodeState::Online,
        Some(_) => NodeState::Offline,
    }
}
