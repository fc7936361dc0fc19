//! The part of a cluster's policy that one job needs.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use authkey_proto::shared::Member;
use authkey_proto::{DenyReason, Identity, JobId};
use serde::{Deserialize, Serialize};

use crate::{ActiveJobs, Policy, RemovedNodes};

/// All that bears on one job's rights.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobPolicy {
    policy: Policy,
    active_jobs: ActiveJobs,
}

impl JobPolicy {
    /// A policy that refuses everything to `us` for `reason`, because its node has left the job.
    pub fn without(us: &Identity, reason: DenyReason) -> Self {
        let removed = RemovedNodes::from([(us.node.clone(), reason)]);
        let active_jobs = ActiveJobs([((us.uid, us.job.clone()), removed)].into());
        Self { policy: Policy::default(), active_jobs }
    }
}

impl From<JobPolicy> for Policy {
    fn from(JobPolicy { policy, active_jobs }: JobPolicy) -> Self {
        policy.with_active_jobs(active_jobs)
    }
}

impl Policy {
    /// On a cluster, `active_jobs` says which jobs run.
    pub fn with_active_jobs(self, active_jobs: ActiveJobs) -> Self {
        Self { active_jobs: Some(active_jobs), ..self }
    }

    /// That job, and all who are on a list with it or its user.
    pub fn related_members(&self, uid: u32, job: &JobId) -> BTreeSet<Member> {
        let lists = self.keys.values().filter(|entry| entry.mentions(uid, job));
        let listed = lists.flat_map(|entry| entry.acl.keys().cloned());
        listed.chain([Member::Job(job.clone())]).collect()
    }

    /// The members whose [`JobPolicy`] may differ from what it was under `older`.
    pub fn affected_members(&self, older: &Self) -> BTreeSet<Member> {
        let mut all = BTreeSet::new();
        for (one, other) in [(self, older), (older, self)] {
            let keys = one.keys.iter().filter(|(key, entry)| other.keys.get(key) != Some(entry));
            all.extend(keys.flat_map(|(_, entry)| entry.acl.keys().cloned()));
            let jobs = one.revoked.iter().filter(|(job, end)| other.revoked.get(job) != Some(end));
            all.extend(jobs.flat_map(|((uid, job), _)| self.related_members(*uid, job)));
        }
        all
    }

    /// The part that the `job` of `uid` needs. `running` gives the active jobs that some members
    /// cover.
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
        let listed = live.flat_map(|entry| entry.acl.keys().cloned());
        let active_jobs = running(listed.chain([Member::Job(job.clone())]).collect());
        let revoked =
            active_jobs.0.keys().filter_map(|job| Some((job.clone(), *self.revoked.get(job)?)));
        let policy = Self { keys, revoked: revoked.collect(), ..Self::default() };
        JobPolicy { policy, active_jobs }
    }
}
