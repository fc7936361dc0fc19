//! One change to what the authority stores. `None` removes a record.

use std::collections::BTreeMap;
use std::time::SystemTime;

use authkey_cluster::wire::{Bindings, BootState, IdentityInfo, QuoteChallenge, Revision};
use authkey_policy::KeyEntry;
use authkey_proto::shared::SharedKey;
use authkey_proto::{JobId, JobPrefix, Label, NodeName};
use authkey_trust::Fingerprint;
use authkey_trust::boot::PcrValues;
use serde::{Deserialize, Serialize};

use super::job::{JobChange, KeyUseRecord, Revoker};
use super::node::Node;
use super::revocation::{RecentRevocations, Revocation};
use crate::keyring::StoredKeys;

/// Instances tell each other of changes in this encoding, so it is part of the database's format.
#[derive(Clone, Serialize, Deserialize)]
pub enum Change {
    SigningKeys(Box<StoredKeys>),
    /// These change together, because nodes may swap TPMs or addresses.
    Nodes(BTreeMap<NodeName, Option<Node>>),
    BootCheck(NodeName, BootCheck),
    Quote(NodeName, Option<QuoteRequest>),
    BootState(Label, Option<BootState>),
    Identity(Label, Option<IdentityInfo>),
    /// All the ports of each enforcer that changes. A node with no port stops being an enforcer.
    Bindings(BTreeMap<NodeName, Bindings>),
    Job(JobId, Option<JobChange>),
    KeyUses(JobId, NodeName, KeyUseRecord),
    SharedKey(SharedKey, Option<KeyEntry>),
    /// The revocation lasts until this time, and then until the job ends.
    JobRevocation(JobId, Revoker, Option<SystemTime>),
    RecentRevocations(RecentRevocations),
    Scheduler(Option<JobPrefix>, SchedulerStatus),
    /// Nodes may hand back what they know, once each.
    Recovery(Recovery),
    /// This node has done so, or has been changed since, so that its receipts no longer count.
    Recovered(NodeName),
    /// The recovery has had these. It applies each only once, so that a lifted one stays lifted.
    RecoveredRevocations(Vec<Revocation>),
}

/// An administrator's request for a node's boot state. The two may be connected to different
/// instances.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct QuoteRequest {
    pub challenge: QuoteChallenge,
    pub answer: Option<PcrValues>,
}

/// The verdict on a node's boot state.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct BootCheck {
    /// The key of the agent that gave the quote. Only that agent may renew grants without another,
    /// because a grant on disk survives a reboot and an agent's key does not.
    pub agent: Fingerprint,
    /// The state was allowed for the jobs that had started by this time, or else was refused.
    pub passed: Option<SystemTime>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SchedulerStatus {
    /// When it last listed its jobs, and by when it should have done so again.
    pub heard: Option<(SystemTime, SystemTime)>,
    pub failure: Option<String>,
}

/// The last time that the database went back to an earlier state.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Recovery {
    /// What happened, for the audit trail.
    pub cause: String,
    /// The last change that the database still had.
    pub kept: Stamp,
    /// When an instance first served after it.
    pub began: Option<SystemTime>,
}

/// The revision of the database's last change, and when that was made.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    pub revision: Revision,
    /// The time by the cluster's steady clock.
    pub time: SystemTime,
    pub wall: SystemTime,
}

impl Stamp {
    /// The first revision after the database has gone back to this state. `lost` is the latest
    /// revision that it is known to have had. Others may have been later still, so the generation is
    /// also taken from the `wall` clock.
    pub fn next_generation(&self, lost: Revision, wall: SystemTime) -> Revision {
        let known = lost.generation.max(self.revision.generation);
        let generation = (known + 1).max(authkey_proto::since_epoch(wall).as_secs());
        Revision { generation, serial: self.revision.serial.max(lost.serial) + 1 }
    }
}
