//! How far this instance has got with a recovery.

use std::time::Instant;

use authkey_cluster::wire::Revision;

pub struct Progress {
    /// The last generation to which this host has added what it knows.
    pub generation: Option<u64>,
    /// When it did so, for as long as other requests wait.
    pub waiting_since: Option<Instant>,
}

impl Progress {
    pub fn new(last_known: Option<Revision>) -> Self {
        Self { generation: last_known.map(|revision| revision.generation), waiting_since: None }
    }
}
