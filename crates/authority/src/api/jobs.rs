//! How a job starts, is renewed and ends, and what a node asks and reports of its jobs.

use std::collections::BTreeSet;

use authkey_audit::{Event, Record};
use authkey_cluster::wire::{
    JobAttempt, JobRef, NodeReport, NodeUpdate, Peers, Refusal, Response, Revision,
};
use authkey_proto::{Clock, DenyReason, JobId, NodeName};

use super::Api;
use super::access::NodeHandler;
use crate::error::Result;
use crate::model::{Allocation, Change, JobChange, JobRecord, Revocation};
use crate::state::State;
use crate::state::jobs::{Job, JobChanges, allocation_in};

/// A statement by the scheduler or a user that one component of a job has these nodes.
pub struct Placement<'a> {
    pub job: JobId,
    pub uid: u32,
    pub is_user_job: bool,
    pub attempt: JobAttempt,
    pub nodes: &'a BTreeSet<NodeName>,
    /// Whether this begins a new run, even with the same `attempt`.
    pub is_new_run: bool,
}

impl Placement<'_> {
    pub fn continues(&self, old: &JobRecord) -> bool {
        let is_requeued =
            old.runs.get(&self.attempt.id).is_some_and(|run| *run != self.attempt.run);
        old.uid == self.uid && !is_requeued && !self.is_new_run
    }
}

/// The changes that one request of a scheduler's makes.
#[derive(Default)]
pub struct Round {
    pub jobs: JobChanges,
    /// The names that no longer mean the job that they did.
    pub gone: BTreeSet<JobId>,
}

impl Round {
    pub fn change_of(&mut self, name: &JobId, job: &Job) -> &mut JobChange {
        self.jobs.entry(name.clone()).or_insert_with(|| JobChange::new(&job.record))
    }

    pub fn into_changes(self, state: &State) -> Vec<Change> {
        let mut changes = state.records.shared_keys.changes_to_forget(&self.gone);
        changes.extend(state.edit_recent(
            [],
            |old| matches!(old, Revocation::Job(name, ..) if self.gone.contains(name)),
        ));
        changes.extend(state.records.jobs.changes(self.jobs));
        changes
    }
}

impl Api {
    /// Adds the start or the renewal of a job to `changes`. Within one run, a node that has left
    /// does not come back.
    pub(super) fn start_or_renew_job(
        &self,
        state: &State,
        changes: &mut JobChanges,
        placement: Placement<'_>,
    ) -> Result<()> {
        let Placement { attempt, nodes, .. } = placement;
        let now = self.clock.now();
        let job = state.records.jobs.all.get(&placement.job);
        let pending = changes.get(&placement.job).cloned();
        let mut change = match pending.or_else(|| job.map(|job| JobChange::new(&job.record))) {
            Some(change) if placement.continues(&change.record) => change,
            _ => {
                let Placement { job: ref name, uid, is_user_job, .. } = placement;
                let record =
                    Record { job: Some(name.clone()), uid, ..self.record(Event::JobStart) };
                self.audit_or_refuse(record.detailed(format!("{} nodes", nodes.len())))?;
                self.start_run(state, name, JobRecord::new(uid, is_user_job, now))
            }
        };
        change.record.runs.insert(attempt.id, attempt.run);
        for node in nodes {
            allocation_in(&mut change, job, node).components.entry(attempt.id).or_insert(true);
        }
        if let Some(job) = job {
            let departed = job.allocations.keys().filter(|node| !nodes.contains(node));
            job.release(&mut change, attempt.id, departed, now);
        }
        if change.keeps_a_node() {
            change.record.renew(now + self.lease());
        }
        changes.insert(placement.job, change);
        Ok(())
    }

    /// The change that makes `record` the job's present run, with no node yet.
    pub(super) fn start_run(&self, state: &State, name: &JobId, record: JobRecord) -> JobChange {
        let started_at = state.next_stamp().revision.serial;
        let mut change = JobChange::new(&JobRecord { started_at, ..record });
        if let Some(last_run) = state.records.jobs.all.get(name) {
            if !last_run.record.is_end_audited {
                self.audit_job_end(name, last_run);
            }
            // The last run's grants may still be live, so its nodes stay on record as removed.
            for (node, old) in &last_run.allocations {
                let revoked = old.revoked && state.records.nodes.enrolment(node).is_none();
                change
                    .allocations
                    .insert(node.clone(), Allocation { revoked, ..Default::default() });
            }
        }
        change
    }

    pub(super) fn audit_job_end(&self, name: &JobId, job: &Job) {
        let uid = job.record.uid;
        let record = |event| Record { job: Some(name.clone()), uid, ..self.record(event) };
        let nodes = job.allocations.values().filter(|node| !node.components.is_empty()).count();
        self.audit_best_effort(record(Event::JobEnd).detailed(format!("{nodes} nodes")));
        // The nodes judge each step of a scheduler's job by its traffic.
        if job.record.is_user_job && nodes > 1 && !job.record.used {
            self.audit_best_effort(record(Event::Unprotected).detailed(format!("{nodes} nodes")));
        }
    }
}

impl NodeHandler<'_> {
    /// Gives nothing if this connection has been sent the same snapshot already.
    pub fn snapshot_if_changed(&mut self, known: Revision, with_peers: bool) -> Option<Response> {
        let peers = if with_peers {
            self.state.records.ipsec_peers(self.node.name(), self.api.grace(), self.now)
        } else {
            Peers::new()
        };
        let snapshot = self.state.node_snapshot(self.node.name(), self.now);
        let boot_policy = self.state.records.boot_policy;
        if self.is_receipt_current(known)
            && self.connection.exchange.sent_boot_policy == boot_policy
            && self.connection.exchange.sent_peers == peers
            && self.connection.exchange.sent_snapshot.as_ref() == Some(&snapshot)
        {
            return None;
        }
        self.connection.exchange.sent_snapshot = Some(snapshot.clone());
        self.connection.exchange.sent_boot_policy = boot_policy;
        self.connection.exchange.sent_peers = peers.clone();
        let receipt = self.issue_receipt(Some(&snapshot));
        let update = NodeUpdate {
            snapshot,
            receipt,
            lease: self.api.lease(),
            grace: self.api.grace(),
            boot_policy,
            peers,
        };
        Some(Response::NodeUpdate(update.into(), self.now))
    }

    pub fn check_job(self, job: &JobRef) -> Result<Response, Refusal> {
        let jobs = &self.state.records.jobs;
        let found = match job {
            JobRef::Name(name) if !jobs.all.contains_key(name) => {
                let why =
                    format!("the authority has no job {name}; run `authkey scheduler start` first");
                return Err(Refusal::new(DenyReason::NoGrant, why));
            }
            JobRef::Name(name) => jobs.all.get_key_value(name),
            // The node does not say which Slurm it belongs to.
            JobRef::Number(number) => jobs
                .on_node(self.node.name())
                .find(|(_, job)| !job.record.is_user_job && job.record.runs.contains_key(number))
                .or_else(|| jobs.with_component(&JobId::numbered(None, *number))),
        };
        let (name, job) = found.ok_or(DenyReason::NoGrant)?;
        self.connection.subject = Some((Some(name.clone()), job.record.uid));
        job.check_runs_on(self.node.name())?;
        Ok(Response::Done)
    }

    /// A report affects only the jobs that have been on the node, and only its own allocations.
    pub fn apply_report(mut self, report: NodeReport) -> Result<Response> {
        let node = self.node.name();
        let mut changes = JobChanges::new();
        for (name, job) in self.state.records.jobs.on_node(node) {
            let mut change = JobChange::new(&job.record);
            change.record.used |= report.used.contains(name);
            for attempt in job.attempts_on(node).intersection(&report.finished) {
                job.release(&mut change, attempt.id, [node], self.now);
            }
            changes.insert(name.clone(), change);
        }
        let changes = self.state.records.jobs.changes(changes);
        self.state.commit(changes)?;
        self.state.store.unlock();
        if let Some(head) = report.head.filter(|head| head.is_well_formed()) {
            let mut heads = self.state.store.audit_heads(node)?;
            if let Some(discontinuity) = heads.add(head, self.now) {
                let record = self.api.record(Event::AuditGap).detailed(discontinuity);
                self.api.audit_best_effort(self.connection.describe(record));
            }
            self.state.store.set_audit_heads(node, &heads)?;
        }
        Ok(Response::Done)
    }
}
