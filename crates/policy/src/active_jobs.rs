//! A cluster's running jobs, and the part of its ledger that one of them needs.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use authkey_proto::shared::Member;
use authkey_proto::{DenyReason, Identity, JobId, NodeName};
use serde::{Deserialize, Serialize};

use super::{Entry, Policy};

/// The nodes that a job has lost, and why. Their grants may not have expired yet.
pub type RemovedNodes = BTreeMap<NodeName, DenyReason>;

/// Running jobs, by user and name. It names no node that a job still has, so its size is
/// independent of theirs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ActiveJobs(pub BTreeMap<(u32, JobId), RemovedNodes>);

impl ActiveJobs {
    pub(super) fn check(&self, who: &Identity) -> Result<(), DenyReason> {
        let absent = self.0.get(&(who.uid, who.job.clone())).ok_or(DenyReason::JobEnded)?;
        absent.get(&who.node).map_or(Ok(()), |reason| Err(*reason))
    }

    pub(super) fn has(&self, uid: u32, job: &JobId) -> bool {
        self.0.contains_key(&(uid, job.clone()))
    }

    /// Whether a job or a node of `older` may be missing.
    pub(super) fn lacks(&self, older: &Self) -> bool {
        older.0.iter().any(|(job, absent)| self.0.get(job) != Some(absent))
    }
}

/// All that bears on one job's rights.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobPolicy {
    policy: Policy,
    active_jobs: ActiveJobs,
}

impl JobPolicy {
    /// What is left to the job of `us` when its node has lost it.
    pub fn without(us: &Identity, reason: DenyReason) -> Self {
        let absent = RemovedNodes::from([(us.node.clone(), reason)]);
        Self {
            policy: Policy::default(),
            active_jobs: ActiveJobs([((us.uid, us.job.clone()), absent)].into()),
        }
    }
}

impl From<JobPolicy> for Policy {
    fn from(JobPolicy { policy, active_jobs }: JobPolicy) -> Self {
        policy.with_active_jobs(active_jobs)
    }
}

impl Policy {
    /// This ledger, with `roster` to say which jobs run.
    pub fn with_active_jobs(self, active_jobs: ActiveJobs) -> Self {
        Self { active_jobs: Some(active_jobs), ..self }
    }

    /// That job, and all who are on a list with it or its user.
    pub fn related_members(&self, uid: u32, job: &JobId) -> BTreeSet<Member> {
        let lists = self.keys.values().filter(|entry| entry.mentions(uid, job));
        let listed = lists.flat_map(|entry| entry.list.keys().cloned());
        listed.chain([Member::Job(job.clone())]).collect()
    }

    /// Those whose excerpts may differ from what they were under `older`.
    pub fn affected_members(&self, older: &Self) -> BTreeSet<Member> {
        let mut all = BTreeSet::new();
        for (one, other) in [(self, older), (older, self)] {
            let keys = one.keys.iter().filter(|(key, entry)| other.keys.get(key) != Some(entry));
            all.extend(keys.flat_map(|(_, entry)| entry.list.keys().cloned()));
            let jobs = one.revoked.iter().filter(|(job, end)| other.revoked.get(job) != Some(end));
            all.extend(jobs.flat_map(|((uid, job), _)| self.related_members(*uid, job)));
        }
        all
    }

    /// The part that the `job` of `uid` needs. `running` gives the roster of the jobs that some
    /// members stand for.
    pub fn for_job(
        &self,
        uid: u32,
        job: &JobId,
        running: impl FnOnce(BTreeSet<Member>) -> ActiveJobs,
        now: SystemTime,
    ) -> JobPolicy {
        let keys = self.keys.iter().filter(|(_, entry)| entry.mentions(uid, job));
        let keys: BTreeMap<_, _> = keys.map(|(key, entry)| (*key, entry.clone())).collect();
        let live = keys.values().filter(|entry| entry.is_live(now));
        let listed = live.flat_map(|entry| entry.list.keys().cloned());
        let active_jobs = running(listed.chain([Member::Job(job.clone())]).collect());
        let revoked =
            active_jobs.0.keys().filter_map(|job| Some((job.clone(), *self.revoked.get(job)?)));
        JobPolicy {
            policy: Self { keys, revoked: revoked.collect(), ..Self::default() },
            active_jobs,
        }
    }
}

impl Entry {
    fn mentions(&self, uid: u32, job: &JobId) -> bool {
        self.list.contains_key(&Member::Uid(uid))
            || self.list.contains_key(&Member::Job(job.clone()))
    }
}
