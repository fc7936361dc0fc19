//! Everything in a database, as it is read at a start and copied by a backup.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use authkey_cluster::wire::{Bindings, BootState, IdentityInfo};
use authkey_policy::KeyEntry;
use authkey_proto::shared::SharedKey;
use authkey_proto::{JobId, JobPrefix, Label, NodeName};

use super::audit_heads::AuditHeads;
use super::change::{BootCheck, Change, QuoteRequest, Recovery, SchedulerStatus, Stamp};
use super::job::{JobChange, KeyUseRecord, Revoker};
use super::node::Node;
use super::revocation::{RecentRevocations, Revocation};
use crate::keyring::StoredKeys;

pub struct Contents {
    pub stamp: Stamp,
    pub signing_keys: StoredKeys,
    pub nodes: BTreeMap<NodeName, Node>,
    pub boot_checks: BTreeMap<NodeName, BootCheck>,
    pub quotes: BTreeMap<NodeName, QuoteRequest>,
    pub boot_states: BTreeMap<Label, BootState>,
    pub identities: BTreeMap<Label, IdentityInfo>,
    pub bindings: BTreeMap<NodeName, Bindings>,
    pub jobs: BTreeMap<JobId, JobChange>,
    pub key_uses: BTreeMap<(JobId, NodeName), KeyUseRecord>,
    pub shared_keys: BTreeMap<SharedKey, KeyEntry>,
    pub job_revocations: BTreeMap<(JobId, Revoker), SystemTime>,
    pub recent_revocations: RecentRevocations,
    pub schedulers: BTreeMap<Option<JobPrefix>, SchedulerStatus>,
    pub recovery: Option<Recovery>,
    pub recovered: BTreeSet<NodeName>,
    pub recovered_revocations: Vec<Revocation>,
    /// A running authority keeps none of these in memory, and so does not load them.
    pub audit_heads: BTreeMap<NodeName, AuditHeads>,
    /// A backup has the file of its host's steady clock.
    pub clock: Option<Vec<u8>>,
}

impl Contents {
    pub fn new(stamp: Stamp, signing_keys: StoredKeys) -> Self {
        Self {
            stamp,
            signing_keys,
            nodes: BTreeMap::new(),
            boot_checks: BTreeMap::new(),
            quotes: BTreeMap::new(),
            boot_states: BTreeMap::new(),
            identities: BTreeMap::new(),
            bindings: BTreeMap::new(),
            jobs: BTreeMap::new(),
            key_uses: BTreeMap::new(),
            shared_keys: BTreeMap::new(),
            job_revocations: BTreeMap::new(),
            recent_revocations: Vec::new(),
            schedulers: BTreeMap::new(),
            recovery: None,
            recovered: BTreeSet::new(),
            recovered_revocations: Vec::new(),
            audit_heads: BTreeMap::new(),
            clock: None,
        }
    }

    /// Drops the records that concern a node or a job which is not there.
    pub fn remove_orphans(&mut self) {
        let is_node = |name: &NodeName| self.nodes.contains_key(name);
        self.boot_checks.retain(|name, _| is_node(name));
        self.quotes.retain(|name, _| is_node(name));
        self.audit_heads.retain(|name, _| is_node(name));
        self.bindings.retain(|name, ports| {
            ports.retain(|_, binding| is_node(&binding.host));
            is_node(name) && !ports.is_empty()
        });
        self.key_uses.retain(|(job, _), _| self.jobs.contains_key(job));
    }

    /// The changes that give an empty authority these contents, apart from the heads and the clock.
    pub fn into_changes(self) -> Vec<Change> {
        let nodes = self.nodes.into_iter().map(|(name, node)| (name, Some(node)));
        let mut changes = vec![
            Change::SigningKeys(self.signing_keys.into()),
            Change::Nodes(nodes.collect()),
            Change::Bindings(self.bindings),
            Change::RecentRevocations(self.recent_revocations),
        ];
        for (prefix, status) in self.schedulers {
            changes.push(Change::Scheduler(prefix, status));
        }
        for (name, check) in self.boot_checks {
            changes.push(Change::BootCheck(name, check));
        }
        for (name, request) in self.quotes {
            changes.push(Change::Quote(name, Some(request)));
        }
        for (name, state) in self.boot_states {
            changes.push(Change::BootState(name, Some(state)));
        }
        for (name, identity) in self.identities {
            changes.push(Change::Identity(name, Some(identity)));
        }
        for (name, job) in self.jobs {
            changes.push(Change::Job(name, Some(job)));
        }
        for ((job, node), uses) in self.key_uses {
            changes.push(Change::KeyUses(job, node, uses));
        }
        for (key, entry) in self.shared_keys {
            changes.push(Change::SharedKey(key, Some(entry)));
        }
        for ((job, revoker), until) in self.job_revocations {
            changes.push(Change::JobRevocation(job, revoker, Some(until)));
        }
        changes.extend(self.recovery.map(Change::Recovery));
        changes.extend(self.recovered.into_iter().map(Change::Recovered));
        changes.push(Change::RecoveredRevocations(self.recovered_revocations));
        changes
    }
}
