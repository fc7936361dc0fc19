//! The shared keys that jobs have used. Enforcers open a path for a key only once it is used.
//!
//! A use counts only while a node that reported it is still in the job.

use std::collections::{BTreeMap, BTreeSet};

use authkey_proto::shared::SharedKey;
use authkey_proto::{JobId, NodeName};

use super::jobs::Job;
use super::multi_map::MultiMap;

#[derive(Default)]
pub struct KeyUses {
    /// The nodes that have reported each use, in each job's present run.
    reporters: BTreeMap<JobId, BTreeMap<SharedKey, BTreeSet<NodeName>>>,
    pub(super) jobs_by_key: MultiMap<SharedKey, JobId>,
}

impl KeyUses {
    /// Whether a node that is still in `job` has reported that it uses `key`.
    pub fn is_reported(&self, name: &JobId, job: &Job, key: &SharedKey) -> bool {
        let reporters = self.reporters.get(name).and_then(|keys| keys.get(key));
        reporters.into_iter().flatten().any(|node| job.check_runs_on(node).is_ok())
    }

    pub(super) fn keys_of(&self, name: &JobId) -> impl Iterator<Item = &SharedKey> {
        self.reporters.get(name).into_iter().flat_map(BTreeMap::keys)
    }

    pub fn keys_reported_by(&self, name: &JobId, node: &NodeName) -> Vec<SharedKey> {
        let uses = self.reporters.get(name).into_iter().flatten();
        uses.filter(|(_, nodes)| nodes.contains(node)).map(|(key, _)| *key).collect()
    }

    /// Makes `keys` those that `node` has reported, and gives whether one is new to the job.
    pub(super) fn set(
        &mut self,
        name: &JobId,
        job: &Job,
        node: &NodeName,
        keys: &[SharedKey],
    ) -> bool {
        let has_new_key = keys.iter().any(|key| !self.is_reported(name, job, key));
        let uses = self.reporters.entry(name.clone()).or_default();
        uses.retain(|key, nodes| {
            nodes.remove(node);
            if nodes.is_empty() {
                self.jobs_by_key.remove(key, name);
            }
            !nodes.is_empty()
        });
        for key in keys {
            uses.entry(*key).or_default().insert(node.clone());
            self.jobs_by_key.insert(*key, name.clone());
        }
        has_new_key
    }

    pub(super) fn forget(&mut self, name: &JobId) {
        for key in self.reporters.remove(name).unwrap_or_default().keys() {
            self.jobs_by_key.remove(key, name);
        }
    }
}
