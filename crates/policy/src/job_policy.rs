//! The part of a cluster's policy that one job needs.

use authkey_proto::{DenyReason, Identity};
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

    pub fn active_jobs(&self) -> &ActiveJobs {
        &self.active_jobs
    }
}

impl From<JobPolicy> for Policy {
    fn from(JobPolicy { policy, active_jobs }: JobPolicy) -> Self {
        Self { active_jobs: Some(active_jobs), ..policy }
    }
}

impl From<Policy> for JobPolicy {
    fn from(mut policy: Policy) -> Self {
        Self { active_jobs: policy.active_jobs.take().unwrap_or_default(), policy }
    }
}
