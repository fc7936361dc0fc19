//! For how long an authorization holds.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::{Attempt, Identity};

/// Names one state of an agent's knowledge. Only equality means anything, and a restarted agent
/// doesn't repeat its predecessor's.
pub type Epoch = u64;

/// An agent's word that a right to a key stands. Whoever relies on it must renew it in time and
/// whenever the epoch changes, or else cut what it allowed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    /// The earliest expiry among the grants, the key and the list entries behind it, by this
    /// host's wall clock as it was set when the agent answered.
    pub until: SystemTime,
    /// What the agent knew when it decided.
    pub epoch: Epoch,
}

/// What the last proof of a connection established.
#[derive(Clone, Debug)]
pub struct Proved {
    /// The ends, the key and the method.
    pub attempt: Attempt,
    /// Who the peer is and for how long it may stay, under `tpm`.
    pub peer: Option<(Identity, Lease)>,
}
