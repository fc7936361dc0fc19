//! A cluster's running jobs.

use std::collections::BTreeMap;

use authkey_proto::{DenyReason, Identity, JobId, NodeName};
use serde::{Deserialize, Serialize};

/// The nodes that a job has lost, and why. Their grants may not have expired yet.
pub type RemovedNodes = BTreeMap<NodeName, DenyReason>;

/// Running jobs, by user and name. Only removed nodes are listed, so a large job takes no more room
/// than a small one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ActiveJobs(pub BTreeMap<(u32, JobId), RemovedNodes>);

impl ActiveJobs {
    pub(super) fn check(&self, who: &Identity) -> Result<(), DenyReason> {
        let removed = self.0.get(&(who.uid, who.job.clone())).ok_or(DenyReason::JobEnded)?;
        removed.get(&who.node).map_or(Ok(()), |reason| Err(*reason))
    }

    pub(super) fn has(&self, uid: u32, job: &JobId) -> bool {
        self.0.contains_key(&(uid, job.clone()))
    }

    /// Whether a job or a node of `older` may be missing.
    pub(super) fn lacks(&self, older: &Self) -> bool {
        older.0.iter().any(|(job, removed)| self.0.get(job) != Some(removed))
    }
}
