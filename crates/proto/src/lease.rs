//! Who has a right to a key, and for how long.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::{JobId, NodeName};

/// One user's job on one node: what an agent speaks for.
#[derive(Clone, Debug, Eq, PartialEq, Ord, PartialOrd, Hash, Serialize, Deserialize)]
pub struct Identity {
    pub job: JobId,
    pub uid: u32,
    pub node: NodeName,
}

impl Identity {
    /// Whether both are the same job of the same user, on whichever nodes.
    pub fn same_job(&self, other: &Self) -> bool {
        self.job == other.job && self.uid == other.uid
    }
}

/// Changes whenever a lease may have ended early. Only equality means anything, and a restarted
/// agent doesn't repeat its predecessor's epochs.
pub type Epoch = u64;

/// An agent's time-limited permission to use a key. The holder must renew it in time and whenever
/// the epoch changes, or else cut the connections that it allowed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    /// The earliest expiry among the grants, the key and the memberships behind it, by this
    /// host's wall clock as it was set when the agent answered.
    pub until: SystemTime,
    pub epoch: Epoch,
}
