//! The cluster's audit store, and what this instance remembers of its use.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{SystemTime, UNIX_EPOCH};

use authkey_audit::{Batches, Position};
use authkey_cluster::config::Config;
use authkey_io::lock;
use authkey_proto::{NodeName, RateLimiter};
use tracing::error;

use crate::error::Result;
use crate::state::State;
use crate::store::AuditStore;

pub struct ClusterAudit {
    pub store: AuditStore,
    /// When this instance last heard each node.
    pub contacts: Mutex<HashMap<NodeName, SystemTime>>,
    /// Why the last write failed.
    pub failure: Mutex<Option<String>>,
    pub instance: NodeName,
    /// The reader of this instance's trail, and the last of its records that is stored.
    pub own_trail: Mutex<(Batches, Option<Position>)>,
    pub shares: Mutex<HashMap<NodeName, RateLimiter>>,
}

impl ClusterAudit {
    pub fn new(config: &Config, state: &State, now: SystemTime) -> Self {
        let begins = if state.records.nodes.all.is_empty() { UNIX_EPOCH } else { now };
        Self {
            store: AuditStore::new(&config.authority, begins),
            contacts: Mutex::default(),
            failure: Mutex::default(),
            instance: state.instances.name.clone(),
            own_trail: (Batches::new(&config.authority.audit), None).into(),
            shares: Mutex::default(),
        }
    }

    /// Keeps and logs the failure of a write, or forgets the last one.
    pub fn note<T>(&self, outcome: Result<T>) -> Result<T> {
        let failure = outcome.as_ref().err().map(ToString::to_string);
        if std::mem::replace(&mut *lock(&self.failure), failure.clone()) != failure
            && let Some(why) = failure
        {
            error!("{why}");
        }
        outcome
    }
}
