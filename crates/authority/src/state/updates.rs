//! Changes to the state. Each one commits to the store, then updates memory, and then notifies the
//! agents and enforcers that it concerns.

use std::collections::BTreeSet;
use std::time::SystemTime;

use authkey_cluster::wire::{Bindings, IdentityInfo};
use authkey_policy::Policy;
use authkey_proto::shared::{Member, SharedKey};
use authkey_proto::{DenyReason, Identity, JobId, Label, NodeName};
use authkey_trust::enrol::Enrolment;

use super::enforcers::BindingChanges;
use super::jobs::{Allocation, AllocationName, JobChange, JobChanges, JobRecord};
use super::key_uses::KeyUseRecord;
use super::nodes::{AttestedAgent, Node, NodeChanges};
use super::{AuditHeads, SINGLETON, State, StoredPolicy};
use crate::error::Result;
use crate::keyring::Keyring;
use crate::store::Batch;

impl State {
    pub fn set_keyring(&mut self, keyring: Keyring) -> Result<()> {
        self.store.commit(Batch::default().put(SINGLETON, &keyring.keys))?;
        self.keyring = keyring.into();
        self.watchers.notify_all();
        Ok(())
    }

    pub fn set_policy(&mut self, policy: Policy) -> Result<()> {
        self.store.commit(Batch::default().put(SINGLETON, &StoredPolicy(policy.to_bytes()?)))?;
        let affected = policy.affected_members(&self.policy);
        self.policy = policy;
        self.notify_members(&affected);
        Ok(())
    }

    /// Replaces the identity called `name` with `new`, or removes it.
    pub fn set_identity(&mut self, name: &Label, new: Option<IdentityInfo>) -> Result<()> {
        let mut batch = Batch::default();
        for old in self.identities.values().filter(|old| old.name == *name) {
            batch.remove::<IdentityInfo>(old.key);
        }
        if let Some(new) = &new {
            batch.put(new.key, new);
        }
        self.store.commit(&batch)?;
        self.identities.retain(|_, old| old.name != *name);
        self.identities.extend(new.map(|new| (new.key, new)));
        Ok(())
    }

    /// A node that loses its enrolment, or changes its TPM, also loses its jobs for good.
    pub fn set_nodes(&mut self, changes: NodeChanges) -> Result<()> {
        let mut batch = Batch::default();
        let mut job_changes = JobChanges::new();
        for (name, node) in &changes {
            batch.put(name, node);
            let new_ek = node.enrolment.as_ref().map(Enrolment::ek);
            if self.nodes.enrolment(name).is_some_and(|old| new_ek != Some(old.ek())) {
                for (job_name, job) in self.jobs.on_node(name) {
                    let change = job_changes.entry(job_name.clone());
                    let change = change.or_insert_with(|| JobChange::new(&job.record));
                    change.allocation(Some(job), name).revoked = true;
                }
            }
        }
        self.set_jobs(job_changes, batch)?;
        for (name, node) in &changes {
            if let Some(ek) = node.ek {
                self.pending_nodes.remove(name, ek);
            }
            self.watchers.notify(name);
            self.invalidate_addresses(name);
        }
        self.nodes.apply(changes);
        Ok(())
    }

    /// Forgetting an enforcer also removes its bindings.
    pub fn forget_nodes(&mut self, names: &BTreeSet<NodeName>) -> Result<()> {
        let mut batch = Batch::default();
        let mut unbound = BindingChanges::new();
        for name in names {
            batch.remove::<Node>(name).remove::<AuditHeads>(name).remove::<AttestedAgent>(name);
            if self.enforcers.contains(name) {
                unbound.insert(name.clone(), Bindings::new());
            }
        }
        self.set_bindings(unbound, batch)?;
        for name in names {
            self.nodes.remove(name);
        }
        Ok(())
    }

    /// Commits `changes` together with `batch`.
    pub fn set_bindings(&mut self, changes: BindingChanges, mut batch: Batch) -> Result<()> {
        let mut readdressed = BTreeSet::new();
        for (name, ports) in &changes {
            if ports.is_empty() {
                batch.remove::<Bindings>(name);
            } else {
                batch.put(name, ports);
            }
            let old = self.enforcers.bindings.get(name).into_iter().flat_map(Bindings::values);
            for binding in old.chain(ports.values()) {
                let claimants = binding.addresses.iter().filter_map(|ip| self.nodes.owner_of(*ip));
                readdressed.extend(claimants.chain([&binding.host]).cloned());
            }
        }
        self.store.commit(&batch)?;
        for name in changes.keys() {
            self.watchers.notify(name);
        }
        self.enforcers.apply(changes);
        for host in &readdressed {
            self.invalidate_addresses(host);
        }
        Ok(())
    }

    /// Commits `changes` together with `batch`.
    pub fn set_jobs(&mut self, mut changes: JobChanges, mut batch: Batch) -> Result<()> {
        for (name, change) in &mut changes {
            let old = self.jobs.all.get(name);
            if old.is_none_or(|old| old.record != change.record) {
                batch.put(name, &change.record);
            }
            if let Some(old) = old {
                change.allocations.retain(|node, new| old.allocations.get(node) != Some(new));
            }
            for (node, allocation) in &change.allocations {
                batch.put(AllocationName::format(name, node), allocation);
            }
        }
        self.store.commit(&batch)?;

        let mut urgent = Vec::new();
        for (name, change) in changes {
            let old = self.jobs.all.get(&name).map(|job| &job.record);
            if old.is_some_and(|old| old.since != change.record.since) {
                self.key_uses.forget(&name, |_| true);
            }
            let lifecycle = |job: &JobRecord| (job.since, job.ended.is_some(), job.runs.clone());
            let mut allocations = change.allocations.values();
            if old.map(lifecycle) != Some(lifecycle(&change.record))
                || allocations.any(|allocation| allocation.check() != Err(DenyReason::NotInGrant))
            {
                self.job_address_cache.remove(&name);
                urgent.push(name.clone());
            } else if !change.allocations.is_empty() {
                // Nodes have only left the job. When a large job ends, telling every node of each
                // departure at once would take a number of messages that grows as its size squared.
                self.job_address_cache.remove(&name);
                self.watchers.postponed.insert(name.clone());
            }
            self.jobs.apply(name, change);
        }
        for name in &urgent {
            self.notify_job(name);
        }
        Ok(())
    }

    pub fn forget_jobs(&mut self, names: &[JobId]) -> Result<()> {
        let mut batch = Batch::default();
        for (name, job) in names.iter().filter_map(|name| self.jobs.all.get_key_value(name)) {
            batch.remove::<JobRecord>(name);
            for node in job.allocations.keys() {
                let allocation = AllocationName::format(name, node);
                batch.remove::<Allocation>(&allocation).remove::<KeyUseRecord>(allocation);
            }
        }
        self.store.commit(&batch)?;
        for name in names {
            self.jobs.remove(name);
            self.key_uses.forget(name, |_| true);
            self.job_address_cache.remove(name);
        }
        Ok(())
    }

    /// Records that the run of `who` that began at `since` uses `key`. It must have the right to.
    pub fn add_key_use(
        &mut self,
        who: &Identity,
        since: SystemTime,
        key: SharedKey,
        now: SystemTime,
    ) -> Result<()> {
        // Dropping the ended keys makes the policy's limit on live keys a limit on uses too.
        self.key_uses.forget(&who.job, |key| !self.policy.is_live(key, now));
        let mut keys = self.key_uses.keys_reported_by(&who.job, &who.node);
        if !keys.contains(&key) {
            keys.push(key);
            let name = AllocationName::format(&who.job, &who.node);
            self.store.commit(Batch::default().put(name, &KeyUseRecord { since, keys }))?;
            self.key_uses.add(&who.job, &who.node, key);
        }
        Ok(())
    }

    /// Notifies the nodes of a job, and those of any job that it may share a key with.
    pub fn notify_job(&self, name: &JobId) {
        if let Some(job) = self.jobs.all.get(name) {
            self.notify_members(&self.policy.related_members(job.record.uid, name));
        }
    }

    /// Notifies the nodes of the jobs that `members` cover, and the enforcers of those nodes.
    fn notify_members(&self, members: &BTreeSet<Member>) {
        for (_, job) in self.jobs.of_members(members) {
            for node in job.allocations.keys() {
                for watcher in self.enforcers.of_host(node).chain([node]) {
                    self.watchers.notify(watcher);
                }
            }
        }
    }

    /// Makes the enforcers of `host`'s jobs look at its addresses again, by the next sweep.
    fn invalidate_addresses(&mut self, host: &NodeName) {
        for (name, _) in self.jobs.on_node(host) {
            self.job_address_cache.remove(name);
            self.watchers.postponed.insert(name.clone());
        }
    }
}
