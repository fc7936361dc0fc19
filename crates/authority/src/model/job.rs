//! A job, and its allocations on nodes.
//!
//! An allocation stays on record after its node has left the job. That way the job's other nodes
//! learn of the departure, and a late list from the scheduler does not bring the node back.

use std::collections::BTreeMap;
use std::time::SystemTime;

use authkey_proto::shared::SharedKey;
use authkey_proto::{DenyReason, NodeName};
use serde::{Deserialize, Serialize};

/// What is stored of a job, apart from its allocations, of which there may be thousands.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct JobRecord {
    pub uid: u32,
    /// Whether a user registered the job, rather than the scheduler.
    pub is_user_job: bool,
    /// The run of each component, by its id. A scheduler's job has a component for each of its job
    /// numbers, and a user job has one for each `authkey run` that registered it.
    pub runs: BTreeMap<u32, u32>,
    pub since: SystemTime,
    /// No grant for the job expires after this.
    pub until: SystemTime,
    /// Whether `until` has passed, so that the job is in its grace.
    pub is_lapsed: bool,
    /// Since when the scheduler has said that all of the job is finishing.
    pub finishing: Option<SystemTime>,
    pub ended: Option<SystemTime>,
    /// The serial of the change that last started it. A listing that was begun before that is out
    /// of date.
    pub started_at: u64,
    /// Whether a node has seen the job use the provider.
    pub used: bool,
    pub is_end_audited: bool,
}

impl JobRecord {
    pub fn new(uid: u32, is_user_job: bool, since: SystemTime) -> Self {
        Self {
            uid,
            is_user_job,
            runs: BTreeMap::new(),
            since,
            until: since,
            is_lapsed: false,
            finishing: None,
            ended: None,
            started_at: 0,
            used: false,
            is_end_audited: false,
        }
    }

    /// This also revives a job that ended only because its grace ran out.
    pub fn renew(&mut self, until: SystemTime) {
        self.until = until;
        self.is_lapsed = false;
        self.ended = None;
        self.is_end_audited = false;
    }
}

/// One node's part in a job.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Allocation {
    /// The components that the node has had in their present runs, and whether it still has each.
    pub components: BTreeMap<u32, bool>,
    /// Whether the node lost its enrolment.
    pub revoked: bool,
}

impl Allocation {
    /// Checks that the node is still in the job.
    pub fn check(&self) -> Result<(), DenyReason> {
        if self.revoked {
            Err(DenyReason::NodeRevoked)
        } else if self.components.values().any(|is_held| *is_held) {
            Ok(())
        } else {
            Err(DenyReason::NotInGrant)
        }
    }
}

/// A job's new record, and those of its allocations that change.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct JobChange {
    pub record: JobRecord,
    pub allocations: BTreeMap<NodeName, Allocation>,
}

impl JobChange {
    pub fn new(record: &JobRecord) -> Self {
        Self { record: record.clone(), allocations: BTreeMap::new() }
    }

    /// Whether any of the nodes that the change concerns will be in the job.
    pub fn keeps_a_node(&self) -> bool {
        self.allocations.values().any(|allocation| allocation.check().is_ok())
    }
}

/// The keys that one run of a job has used on one node.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct KeyUseRecord {
    pub since: SystemTime,
    pub keys: Vec<SharedKey>,
}

/// Who has revoked a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Revoker {
    /// This holds for any user's job of the name, and only an administrator lifts it.
    Admin,
    /// This holds only for that user's own job.
    Owner(u32),
}
