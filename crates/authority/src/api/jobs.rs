//! How a job starts, is renewed and ends, and what a node asks and reports of its jobs.

use std::collections::{BTreeMap, BTreeSet};

use authkey_audit::{Event, Record};
use authkey_cluster::wire::{JobAttempt, NodeReport, Response};
use authkey_proto::{Clock, DenyReason, JobId, NodeName};

use super::Api;
use super::access::NodeHandler;
use crate::error::Result;
use crate::state::jobs::{Allocation, Job, JobChange, JobChanges, JobRecord};
use crate::state::{AuditHeads, State};
use crate::store::Batch;

/// A statement by the scheduler or a user that one component of a job has these nodes.
pub struct Placement<'a> {
    pub job: JobId,
    pub uid: u32,
    pub is_user_job: bool,
    pub attempt: JobAttempt,
    pub nodes: &'a BTreeSet<NodeName>,
    /// Whether this begins a new run if the job has ended, even with the same `attempt`.
    pub is_start: bool,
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
        let Placement { uid, attempt, nodes, is_start, .. } = placement;
        let now = self.clock.now();
        let job = state.jobs.all.get(&placement.job);
        let is_same_run = |old: &JobRecord| {
            let is_requeued = old.runs.get(&attempt.id).is_some_and(|run| *run != attempt.run);
            old.uid == uid && !is_requeued && !(is_start && old.ended.is_some())
        };
        let pending = changes.get(&placement.job).cloned();
        let mut change = match pending.or_else(|| job.map(|job| JobChange::new(&job.record))) {
            Some(change) if is_same_run(&change.record) => change,
            _ => self.start_run(state, &placement)?,
        };
        change.record.runs.insert(attempt.id, attempt.run);
        for node in nodes {
            change.allocation(job, node).components.entry(attempt.id).or_insert(true);
        }
        if let Some(job) = job {
            let departed = job.allocations.keys().filter(|node| !nodes.contains(node));
            change.release(job, attempt.id, departed, now);
        }
        // This also revives a job that ended only because its renewal came late.
        if change.keeps_a_node() {
            change.record.until = now + self.lease();
            change.record.ended = None;
            change.record.is_end_audited = false;
        }
        changes.insert(placement.job, change);
        Ok(())
    }

    fn start_run(&self, state: &State, placement: &Placement<'_>) -> Result<JobChange> {
        let Placement { job: ref name, uid, is_user_job, nodes, .. } = *placement;
        let record = Record { job: Some(name.clone()), uid, ..self.record(Event::JobStart) };
        self.audit_or_refuse(record.detailed(format!("{} nodes", nodes.len())))?;
        let now = self.clock.now();
        let mut change = JobChange::new(&JobRecord {
            uid,
            is_user_job,
            runs: BTreeMap::new(),
            since: now,
            until: now,
            ended: None,
            used: false,
            is_end_audited: false,
        });
        if let Some(last_run) = state.jobs.all.get(name) {
            if !last_run.record.is_end_audited {
                self.audit_job_end(name, last_run);
            }
            // The last run's grants may still be live, so its nodes stay on record as removed.
            for (node, old) in &last_run.allocations {
                let revoked = old.revoked && state.nodes.enrolment(node).is_none();
                change
                    .allocations
                    .insert(node.clone(), Allocation { revoked, ..Default::default() });
            }
        }
        Ok(change)
    }

    pub(super) fn audit_job_end(&self, name: &JobId, job: &Job) {
        let uid = job.record.uid;
        let record = |event| Record { job: Some(name.clone()), uid, ..self.record(event) };
        self.audit_best_effort(record(Event::JobEnd));
        let nodes = job.allocations.values().filter(|node| !node.components.is_empty()).count();
        if nodes > 1 && !job.record.used {
            self.audit_best_effort(record(Event::Unprotected).detailed(format!("{nodes} nodes")));
        }
    }
}

impl NodeHandler<'_> {
    /// Gives nothing if this connection has been sent the same snapshot already.
    pub fn snapshot_if_changed(&mut self) -> Option<Response> {
        let snapshot = self.state.node_snapshot(self.node.name(), self.now);
        let sent = &mut self.connection.exchange.sent_snapshot;
        if sent.as_ref() == Some(&snapshot) {
            return None;
        }
        *sent = Some(snapshot.clone());
        self.state.watchers.revision.serial += 1;
        Some(Response::NodeSnapshot(Some((self.state.watchers.revision, snapshot)), self.now))
    }

    pub fn check_job(self, number: u32) -> Result<Response, DenyReason> {
        let (name, job) = self.state.jobs.with_number(number).ok_or(DenyReason::NoGrant)?;
        self.connection.subject = Some((Some(name.clone()), job.record.uid));
        job.check_runs_on(self.node.name())?;
        Ok(Response::Done)
    }

    /// A report affects only the jobs that have been on the node, and only its own allocations.
    pub fn apply_report(mut self, report: NodeReport) -> Result<Response> {
        let node = self.node.name();
        let mut changes = JobChanges::new();
        for (name, job) in self.state.jobs.on_node(node) {
            let mut change = JobChange::new(&job.record);
            change.record.used |= report.used.contains(name);
            for attempt in job.attempts_on(node).intersection(&report.finished) {
                change.release(job, attempt.id, [node], self.now);
            }
            changes.insert(name.clone(), change);
        }
        let mut batch = Batch::default();
        if let Some(head) = report.head.filter(|head| head.is_well_formed()) {
            let mut heads = AuditHeads::load(&*self.state.store, node)?;
            if let Some(discontinuity) = heads.add(head, self.now) {
                let record = self.api.record(Event::AuditGap).detailed(discontinuity);
                self.api.audit_best_effort(self.connection.describe(record));
            }
            batch.put(node, &heads);
        }
        self.state.set_jobs(changes, batch)?;
        Ok(Response::Done)
    }
}
