//! The shared keys that jobs have used. Being on a key's list alone opens no path.
//!
//! A use is one node's word, and counts only while that node is in the job.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use authkey_proto::shared::SharedKey;
use authkey_proto::{Identity, JobId, NodeName};
use serde::{Deserialize, Serialize};

use super::Books;
use super::jobs::{Job, Jobs, SeatName, seat_name};
use crate::Error;
use crate::store::{Batch, Store, Stored};

/// The keys that one run of a job has used on one node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Word {
    since: SystemTime,
    keys: Vec<SharedKey>,
}

impl Stored for Word {
    const SHELF: &str = "key uses";
}

#[derive(Debug, Default)]
pub(crate) struct Uses {
    /// The nodes that have said so, in each job's present run.
    witnesses: BTreeMap<JobId, BTreeMap<SharedKey, BTreeSet<NodeName>>>,
    users: BTreeMap<SharedKey, BTreeSet<JobId>>,
}

impl Uses {
    pub(super) fn load(store: &dyn Store, jobs: &Jobs) -> Result<Self, Error> {
        let mut uses = Self::default();
        for (SeatName(name, node), Word { since, keys }) in store.all()? {
            if jobs.all.get(&name).is_some_and(|job| job.facts.since == since) {
                keys.into_iter().for_each(|key| uses.add(&name, &node, key));
            }
        }
        Ok(uses)
    }

    /// Whether a node that is still in `job` has said that it uses `key`.
    pub(crate) fn is_vouched(&self, name: &JobId, job: &Job, key: &SharedKey) -> bool {
        let witnesses = self.witnesses.get(name).and_then(|keys| keys.get(key));
        witnesses.into_iter().flatten().any(|node| job.check(node).is_ok())
    }

    pub(super) fn keys_of(&self, name: &JobId) -> impl Iterator<Item = &SharedKey> {
        self.witnesses.get(name).into_iter().flat_map(BTreeMap::keys)
    }

    pub(super) fn users_of(&self, key: &SharedKey) -> impl Iterator<Item = &JobId> {
        self.users.get(key).into_iter().flatten()
    }

    fn add(&mut self, name: &JobId, node: &NodeName, key: SharedKey) {
        let keys = self.witnesses.entry(name.clone()).or_default();
        keys.entry(key).or_default().insert(node.clone());
        self.users.entry(key).or_default().insert(name.clone());
    }

    /// Forgets that a job has used the keys for which `is_over` holds.
    pub(super) fn forget(&mut self, name: &JobId, is_over: impl Fn(&SharedKey) -> bool) {
        let Some(keys) = self.witnesses.get_mut(name) else { return };
        for key in keys.keys().filter(|key| is_over(key)) {
            if self.users.get_mut(key).is_some_and(|jobs| jobs.remove(name) && jobs.is_empty()) {
                self.users.remove(key);
            }
        }
        keys.retain(|key, _| !is_over(key));
        if keys.is_empty() {
            self.witnesses.remove(name);
        }
    }
}

impl Books {
    /// Notes the word of `who`, whose job runs and is on the list of `key`, that it uses it.
    pub(crate) fn add_use(
        &mut self,
        who: &Identity,
        since: SystemTime,
        key: SharedKey,
        now: SystemTime,
    ) -> Result<(), Error> {
        // So the ledger's limit on live keys bounds these.
        self.uses.forget(&who.job, |key| !self.policy.is_live(key, now));
        let known = self.uses.witnesses.get(&who.job).into_iter().flatten();
        let known = known.filter(|(_, nodes)| nodes.contains(&who.node)).map(|(key, _)| *key);
        let mut keys: Vec<_> = known.collect();
        if !keys.contains(&key) {
            keys.push(key);
            let name = seat_name(&who.job, &who.node);
            self.store.commit(Batch::default().put(name, &Word { since, keys }))?;
            self.uses.add(&who.job, &who.node, key);
        }
        Ok(())
    }
}
