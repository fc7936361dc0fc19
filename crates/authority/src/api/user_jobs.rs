//! The jobs that users start outside the scheduler, with `authkey run`.

use authkey_cluster::NodeList;
use authkey_cluster::wire::{JobAttempt, Response};
use authkey_proto::DenyReason::{JobRevoked, NoGrant};
use authkey_proto::{JobId, NodeName};

use super::access::NodeHandler;
use super::jobs::Placement;
use crate::error::{Error, Result, ensure};
use crate::model::JobChange;
use crate::state::jobs::{Job, JobChanges, Jobs};

/// The component of a job that a restored authority has from its nodes, who know no run's id.
pub(super) const RECOVERED_RUN: u32 = 0;
const MAX_RUNNING_PER_USER: usize = 64;
const MAX_REMEMBERED_PER_USER: usize = 4096;
const MAX_RUNS_PER_JOB: usize = 256;
/// A list may repeat names, so it may be this much longer than the list of all nodes.
const MAX_REPEATED_NAMES: usize = 1024;

impl NodeHandler<'_> {
    /// Starts or renews a job on this node and `others`.
    pub fn register_user_job(
        mut self,
        uid: u32,
        name: &JobId,
        run_id: u32,
        others: &str,
    ) -> Result<Response> {
        // The prefix keeps a user from taking the name of a job that is a member of some key.
        let name: JobId = format!("u{uid}.{name}").parse().map_err(|_| {
            Error::Invalid(format!(
                "with `u{uid}.` in front the job's name is too long; shorten it"
            ))
        })?;
        self.connection.subject = Some((Some(name.clone()), uid));
        let state = &mut self.state;
        let records = &state.records;
        let job = records.jobs.all.get(&name);
        // A run keeps the nodes that it has, whatever the configuration says now.
        let has_node = |node: &NodeName| {
            let allocation =
                job.filter(|job| job.is_running()).and_then(|job| job.allocations.get(node));
            allocation.is_some_and(|allocation| allocation.components.contains_key(&run_id))
        };
        if !has_node(self.node.name()) {
            state.users.check(uid, self.node.name())?;
            if records.shared_keys.is_revoked(uid, &name) {
                return Err(JobRevoked.into());
            }
        }
        // A user writes this list and it is expanded under the lock, so its length is bounded.
        let max_names = records.nodes.all.len() + MAX_REPEATED_NAMES;
        let list = NodeList::within(&format!("{},{others}", self.node.name()), max_names)?;
        let nodes = list.names();
        for node in nodes.iter().filter(|node| !has_node(node)) {
            state.users.check(uid, node)?;
            ensure!(
                records.nodes.enrolment(node).is_some(),
                "{node} is not an enrolled node; name hosts as `authkey node list` does"
            );
        }
        ensure!(
            has_room(&records.jobs, uid, &name, run_id),
            "you have too many jobs of your own, or runs of this one; let some end"
        );
        let attempt = JobAttempt { id: run_id, run: 0 };
        let is_new_run = job.is_some_and(|job| !job.is_running());
        let placement =
            Placement { job: name.clone(), uid, is_user_job: true, attempt, nodes, is_new_run };
        let mut changes = JobChanges::new();
        self.api.start_or_renew_job(state, &mut changes, placement)?;
        let changes = state.records.jobs.changes(changes);
        state.commit(changes)?;
        Ok(Response::UserJobRegistered(name, self.api.lease()))
    }

    pub fn release_user_job(mut self, uid: u32, name: JobId, run_id: u32) -> Result<Response> {
        self.connection.subject = Some((Some(name.clone()), uid));
        let job = self.state.records.jobs.all.get(&name).ok_or(NoGrant)?;
        if !is_user_job_of(job, uid) || !job.allocations.contains_key(self.node.name()) {
            return Err(NoGrant.into());
        }
        let used = job.record.used;
        let mut change = JobChange::new(&job.record);
        for id in [run_id, RECOVERED_RUN] {
            job.release(&mut change, id, job.allocations.keys(), self.now);
        }
        let changes = self.state.records.jobs.changes([(name, change)].into());
        self.state.commit(changes)?;
        Ok(Response::Used(used))
    }
}

fn has_room(jobs: &Jobs, uid: u32, name: &JobId, run_id: u32) -> bool {
    if let Some(job) = jobs.all.get(name).filter(|job| job.is_running()) {
        return job.record.runs.len() < MAX_RUNS_PER_JOB || job.record.runs.contains_key(&run_id);
    }
    let own = || jobs.of_user(uid).filter(|(_, job)| job.record.is_user_job);
    own().count() < MAX_REMEMBERED_PER_USER
        && own().filter(|(_, job)| job.is_running()).count() < MAX_RUNNING_PER_USER
}

fn is_user_job_of(job: &Job, uid: u32) -> bool {
    job.record.is_user_job && job.record.uid == uid
}
