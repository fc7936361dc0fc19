//! Takes the jobs, keys and revocations in a snapshot that a node has handed back.

use std::collections::BTreeMap;
use std::time::SystemTime;

use authkey_audit::{Event, Record};
use authkey_cluster::wire::{JobAssignment, NodeSnapshot, Revision};
use authkey_policy::{AclEntry, KeyEntry, Policy};
use authkey_proto::shared::{Member, SharedKey};
use authkey_proto::{Clock, DenyReason, NodeName};

use crate::api::Api;
use crate::api::user_jobs::RECOVERED_RUN;
use crate::model::{Change, JobChange, JobRecord, Revocation, Revoker};
use crate::state::State;
use crate::state::jobs::{JobChanges, allocation_in};
use crate::state::revocations::revoke_key;

/// The revoked jobs in `snapshot`. It doesn't say who revoked them, so they count as their owners'
/// revocations, unless an administrator's is known.
pub(super) fn job_revocations(state: &State, snapshot: &NodeSnapshot) -> Vec<Revocation> {
    let mut all = Vec::new();
    for assignment in &snapshot.jobs {
        for ((uid, job), until) in Policy::from(assignment.job_policy.clone()).revoked_jobs() {
            let by_admin = Revocation::Job(job.clone(), Revoker::Admin, *until).normalized();
            if !state.records.shared_keys.is_revoked(*uid, job)
                && !state.records.recovered_revocations.contains(&by_admin)
            {
                all.push(Revocation::Job(job.clone(), Revoker::Owner(*uid), *until));
            }
        }
    }
    all
}

impl Api {
    pub(super) fn changes_from_snapshot(
        &self,
        state: &State,
        node: &NodeName,
        snapshot: &NodeSnapshot,
    ) -> Vec<Change> {
        let (records, now) = (&state.records, self.clock.now());
        let Some(recovery) = &records.recovery else { return Vec::new() };
        let kept = recovery.kept.revision;
        // A job or a member that has ended since the restore is forgotten after a lease, so a
        // snapshot that comes later than that could bring it back.
        let may_add = recovery.began.is_none_or(|began| now < began + self.lease());
        let mut changes = Vec::new();
        let mut jobs = JobChanges::new();
        let mut keys = BTreeMap::new();
        for assignment in &snapshot.jobs {
            let job = self.recover_job(state, node, assignment, kept, may_add);
            jobs.extend(job.map(|job| (assignment.job.clone(), job)));
            keys.extend(Policy::from(assignment.job_policy.clone()).keys().clone());
        }
        for (key, mut theirs) in keys {
            let old = records.shared_keys.all.get(&key);
            if !may_add {
                let is_listed =
                    |member: &Member| old.is_some_and(|old| old.acl.contains_key(member));
                theirs.acl.retain(|member, entry| *entry == AclEntry::Denied || is_listed(member));
            }
            let mut entry = old.unwrap_or(&theirs).clone();
            entry.merge(&theirs);
            if old.is_none() {
                apply_revocations(state, &key, &mut entry, now);
            }
            // It is then remembered for as long as receipts count.
            if entry.revoked && old.is_none_or(|old| old.is_live(now)) {
                entry.revoke(now);
            }
            if old != Some(&entry) && old.is_none_or(|old| old.is_live(now)) {
                changes.push(Change::SharedKey(key, Some(entry)));
                self.audit_kept(node, format!("the state of {}", key.id()));
            }
        }
        // The node has left those of the backup's jobs that its snapshot lacks.
        for (name, job) in records.jobs.on_node(node) {
            if job.is_running()
                && job.record.started_at <= kept.serial
                && !snapshot.jobs.iter().any(|theirs| theirs.job == *name)
            {
                let mut change = JobChange::new(&job.record);
                for id in job.record.runs.keys() {
                    job.release(&mut change, *id, [node], now);
                }
                jobs.insert(name.clone(), change);
            }
        }
        changes.extend(records.jobs.changes(jobs));
        changes
    }

    /// Gives `None` if the authority knows of a later run, or that this one has ended.
    fn recover_job(
        &self,
        state: &State,
        node: &NodeName,
        assignment: &JobAssignment,
        kept: Revision,
        may_add: bool,
    ) -> Option<JobChange> {
        let JobAssignment { job: ref name, uid, since, ref attempts, .. } = *assignment;
        let known = state.records.jobs.all.get(name);
        let mut change = match known.filter(|job| since <= job.record.since) {
            Some(job) => {
                let record = &job.record;
                let agrees = attempts.iter().all(|attempt| {
                    record.runs.get(&attempt.id).is_none_or(|run| *run == attempt.run)
                });
                // The scheduler's list may have started the job anew before its nodes came back.
                let is_same_run = since == record.since
                    || (kept.serial < record.started_at
                        && agrees
                        && (may_add || !record.is_user_job));
                if !is_same_run || record.uid != uid || !job.is_running() {
                    return None;
                }
                JobChange::new(&JobRecord { since, ..record.clone() })
            }
            None if !may_add => return None,
            None => {
                self.audit_kept(node, format!("job {name}"));
                self.start_run(state, name, JobRecord::new(uid, attempts.is_empty(), since))
            }
        };
        change.record.runs.extend(attempts.iter().map(|attempt| (attempt.id, attempt.run)));
        let mut ids = Vec::from_iter(attempts.iter().map(|attempt| attempt.id));
        let has_node = change.allocations.is_empty()
            && known.is_some_and(|job| job.check_runs_on(node).is_ok());
        if ids.is_empty() && !has_node {
            change.record.runs.insert(RECOVERED_RUN, 0);
            ids.push(RECOVERED_RUN);
        }
        let removed =
            assignment.job_policy.active_jobs().0.get(&(uid, name.clone())).into_iter().flatten();
        for (other, reason) in
            removed.map(|(other, reason)| (other, Some(*reason))).chain([(node, None)])
        {
            let runs = change.record.runs.clone();
            let allocation = allocation_in(&mut change, known, other);
            if reason.is_some() {
                allocation.components.extend(runs.into_keys().map(|id| (id, false)));
                allocation.revoked |= reason == Some(DenyReason::NodeRevoked);
            } else {
                for id in &ids {
                    allocation.components.entry(*id).or_insert(true);
                }
            }
        }
        // Whoever renews the job gets one lease in which to come back.
        if change.record.until < self.clock.now() + self.lease() / 2 {
            change.record.renew(self.clock.now() + self.lease());
        }
        Some(change)
    }

    fn audit_kept(&self, node: &NodeName, what: impl std::fmt::Display) {
        let record = Record { peer_node: Some(node.to_string()), ..self.record(Event::Restore) };
        self.audit_best_effort(record.detailed(format!("kept {what}, from node {node}")));
    }
}

/// Applies what the recovery has heard of `key` before it knew that key.
fn apply_revocations(state: &State, key: &SharedKey, entry: &mut KeyEntry, now: SystemTime) {
    let id = key.id();
    for revocation in state.records.recovered_revocations.range(Revocation::Key(id.clone(), None)..)
    {
        match revocation {
            Revocation::Key(of, member) if *of == id => revoke_key(entry, member.as_ref(), now),
            _ => break,
        }
    }
}
