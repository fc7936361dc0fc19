//! The shared keys that jobs have used. Enforcers open a path for a key only once it is used.
//!
//! A use counts only while a node that reported it is still in the job.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use authkey_proto::shared::SharedKey;
use authkey_proto::{JobId, NodeName};
use serde::{Deserialize, Serialize};

use super::jobs::{AllocationName, Job, Jobs};
use super::multi_map::MultiMap;
use crate::error::Result;
use crate::store::{Store, Stored};

/// The keys that one run of a job has used on one node.
#[derive(Serialize, Deserialize)]
pub struct KeyUseRecord {
    pub since: SystemTime,
    pub keys: Vec<SharedKey>,
}

impl Stored for KeyUseRecord {
    const TABLE: &str = "key uses";
}

#[derive(Default)]
pub struct KeyUses {
    /// The nodes that have reported each use, in each job's present run.
    reporters: BTreeMap<JobId, BTreeMap<SharedKey, BTreeSet<NodeName>>>,
    pub(super) jobs_by_key: MultiMap<SharedKey, JobId>,
}

impl KeyUses {
    pub fn load(store: &dyn Store, jobs: &Jobs) -> Result<Self> {
        let records: Vec<(AllocationName, KeyUseRecord)> = store.all()?;
        let mut uses = Self::default();
        for (AllocationName(name, node), record) in records {
            if jobs.all.get(&name).is_some_and(|job| job.record.since == record.since) {
                for key in record.keys {
                    uses.add(&name, &node, key);
                }
            }
        }
        Ok(uses)
    }

    /// Whether a node that is still in `job` has reported that it uses `key`.
    pub fn is_reported(&self, name: &JobId, job: &Job, key: &SharedKey) -> bool {
        let reporters = self.reporters.get(name).and_then(|keys| keys.get(key));
        reporters.into_iter().flatten().any(|node| job.check_runs_on(node).is_ok())
    }

    pub(super) fn keys_of(&self, name: &JobId) -> impl Iterator<Item = &SharedKey> {
        self.reporters.get(name).into_iter().flat_map(BTreeMap::keys)
    }

    pub(super) fn keys_reported_by(&self, name: &JobId, node: &NodeName) -> Vec<SharedKey> {
        let uses = self.reporters.get(name).into_iter().flatten();
        uses.filter(|(_, nodes)| nodes.contains(node)).map(|(key, _)| *key).collect()
    }

    pub(super) fn add(&mut self, name: &JobId, node: &NodeName, key: SharedKey) {
        let keys = self.reporters.entry(name.clone()).or_default();
        keys.entry(key).or_default().insert(node.clone());
        self.jobs_by_key.insert(key, name.clone());
    }

    /// Forgets that a job has used the keys for which `is_over` holds.
    pub(super) fn forget(&mut self, name: &JobId, is_over: impl Fn(&SharedKey) -> bool) {
        for (key, nodes) in self.reporters.remove(name).unwrap_or_default() {
            if is_over(&key) {
                self.jobs_by_key.remove(&key, name);
            } else {
                self.reporters.entry(name.clone()).or_default().insert(key, nodes);
            }
        }
    }
}
