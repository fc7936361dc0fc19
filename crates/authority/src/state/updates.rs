//! Applies changes to memory, and notifies the agents and enforcers that they concern.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Instant;

use authkey_cluster::wire::Bindings;
use authkey_io::lock;
use authkey_proto::shared::Member;
use authkey_proto::{Clock, DenyReason, JobId, NodeName};

use super::State;
use super::enforcers::BindingChanges;
use super::snapshot::tag;
use crate::error::Result;
use crate::keyring::Keyring;
use crate::model::{BootCheck, Change, JobChange, JobRecord, Node, Revoker, Stamp};

impl State {
    pub(super) fn apply(&mut self, changes: Vec<Change>, stamp: Stamp) -> Result<()> {
        self.is_incomplete = true;
        let mut affected = BTreeSet::new();
        for change in changes {
            self.apply_one(change, &mut affected)?;
        }
        self.notify_members(&affected);
        self.stamp = stamp;
        self.is_incomplete = false;
        Ok(())
    }

    /// Adds to `affected` the members whose nodes must be told.
    fn apply_one(&mut self, change: Change, affected: &mut BTreeSet<Member>) -> Result<()> {
        let records = &mut self.records;
        match change {
            Change::SigningKeys(keys) => {
                self.keyring = Keyring::load(*keys, self.clock.now())?.into();
                *lock(&self.tls_config) = self.keyring.tls_config.clone();
                self.watchers.notify_all();
            }
            Change::Nodes(changes) => self.apply_nodes(changes),
            Change::BootCheck(node, check) => self.apply_boot_check(node, check),
            Change::Quote(node, request) => {
                self.watchers.notify(&node);
                if let Some(request) = &request {
                    self.watchers.deliver_quote(&node, request);
                }
                set(&mut records.quotes, node, request);
            }
            Change::BootState(name, boot) => {
                if records.boot_states.is_empty() {
                    records.boot_policy_began = Some(self.clock.now());
                }
                records.job_hosts.clear();
                records.boot_states.remove(&name);
                records.boot_states.extend(boot.map(|boot| (name, boot)));
                records.boot_policy =
                    if records.boot_states.is_empty() { 0 } else { tag(&records.boot_states) };
                self.watchers.notify_all();
            }
            Change::Identity(name, new) => {
                records.identities.retain(|_, old| old.name != name);
                records.identities.extend(new.map(|new| (new.key, new)));
            }
            Change::Bindings(changes) => self.apply_bindings(changes),
            Change::Job(name, Some(change)) => self.apply_job(name, change, affected),
            Change::Job(name, None) => {
                records.jobs.remove(&name);
                records.key_uses.forget(&name);
                records.job_hosts.remove(&name);
            }
            Change::KeyUses(name, node, uses) => {
                if let Some(job) = records.jobs.all.get(&name)
                    && job.record.since == uses.since
                    && records.key_uses.set(&name, job, &node, &uses.keys)
                {
                    affected.extend(records.shared_keys.related_members(job.record.uid, &name));
                }
            }
            Change::SharedKey(key, entry) => affected.extend(records.shared_keys.set(key, entry)),
            Change::JobRevocation(name, revoker, until) => {
                let owner = match revoker {
                    Revoker::Owner(uid) => Some(uid),
                    Revoker::Admin => records.jobs.all.get(&name).map(|job| job.record.uid),
                };
                affected.extend(
                    owner
                        .into_iter()
                        .flat_map(|uid| records.shared_keys.related_members(uid, &name)),
                );
                records.shared_keys.set_revocation(name, revoker, until);
            }
            Change::RecentRevocations(recent) => {
                records.recent_revocations = recent.into();
                self.watchers.notify_all();
            }
            Change::Scheduler(prefix, status) => drop(records.schedulers.insert(prefix, status)),
            Change::Recovery(recovery) => {
                records.recovery = Some(recovery);
                records.recovered.clear();
                records.recovered_revocations.clear();
                self.recovered_enrolments.clear();
                self.watchers.notify_all();
            }
            Change::RecoveredRevocations(all) => records.recovered_revocations.extend(all),
            Change::Recovered(node) => {
                records.recovered.insert(node);
                self.last_recovered = Some(Instant::now());
            }
        }
        Ok(())
    }

    fn apply_nodes(&mut self, changes: BTreeMap<NodeName, Option<Node>>) {
        for (name, node) in &changes {
            if let Some(ek) = node.as_ref().and_then(|node| node.ek) {
                self.pending_nodes.remove(name, ek);
            }
            if node.is_none() {
                self.records.boot_checks.remove(name);
                self.records.quotes.remove(name);
            }
            self.watchers.notify(name);
            self.invalidate_addresses(name);
        }
        self.records.nodes.apply(changes);
    }

    fn apply_boot_check(&mut self, node: NodeName, check: BootCheck) {
        self.records.boot_checks.insert(node.clone(), check);
        self.invalidate_addresses(&node);
        for enforcer in self.records.enforcers.of_host(&node) {
            self.watchers.notify(enforcer);
        }
    }

    fn apply_bindings(&mut self, changes: BindingChanges) {
        let mut readdressed = BTreeSet::new();
        for (name, ports) in &changes {
            let old =
                self.records.enforcers.bindings.get(name).into_iter().flat_map(Bindings::values);
            for binding in old.chain(ports.values()) {
                let claimants =
                    binding.addresses.iter().filter_map(|ip| self.records.nodes.owner_of(*ip));
                readdressed.extend(claimants.chain([&binding.host]).cloned());
            }
            if ports.is_empty() {
                self.enforcer_errors.remove(name);
            }
            self.watchers.notify(name);
        }
        self.records.enforcers.apply(changes);
        for host in &readdressed {
            self.invalidate_addresses(host);
        }
    }

    fn apply_job(&mut self, name: JobId, change: JobChange, affected: &mut BTreeSet<Member>) {
        let records = &mut self.records;
        let old = records.jobs.all.get(&name).map(|job| &job.record);
        if old.is_some_and(|old| old.since != change.record.since) {
            records.key_uses.forget(&name);
        }
        let lifecycle =
            |job: &JobRecord| (job.since, job.ended.is_some(), job.is_lapsed, job.runs.clone());
        let mut allocations = change.allocations.values();
        if old.map(lifecycle) != Some(lifecycle(&change.record))
            || allocations.any(|allocation| allocation.check() != Err(DenyReason::NotInGrant))
        {
            records.job_hosts.remove(&name);
            affected.extend(records.shared_keys.related_members(change.record.uid, &name));
        } else if !change.allocations.is_empty() {
            // Nodes have only left the job. When a large job ends, telling every node of each
            // departure at once would take a number of messages that grows as its size squared.
            records.job_hosts.remove(&name);
            self.watchers.postponed.insert(name.clone());
        }
        records.jobs.apply(name, change);
    }

    /// Notifies the nodes of the postponed jobs, and those of any job that they may share a key with.
    pub fn notify_postponed(&mut self) {
        let mut affected = BTreeSet::new();
        for name in std::mem::take(&mut self.watchers.postponed) {
            if let Some(job) = self.records.jobs.all.get(&name) {
                affected.extend(self.records.shared_keys.related_members(job.record.uid, &name));
            }
        }
        self.notify_members(&affected);
    }

    /// Notifies the nodes of the jobs that `members` cover, and the enforcers of those nodes.
    fn notify_members(&self, members: &BTreeSet<Member>) {
        for (_, job) in self.records.jobs.of_members(members) {
            for node in job.allocations.keys() {
                for watcher in self.records.enforcers.of_host(node).chain([node]) {
                    self.watchers.notify(watcher);
                }
            }
        }
    }

    /// Makes the enforcers and the nodes of `host`'s jobs look at its addresses again, by the next sweep.
    fn invalidate_addresses(&mut self, host: &NodeName) {
        for (name, _) in self.records.jobs.on_node(host) {
            self.records.job_hosts.remove(name);
            self.watchers.postponed.insert(name.clone());
        }
    }
}

fn set<T>(map: &mut HashMap<NodeName, T>, node: NodeName, value: Option<T>) {
    map.remove(&node);
    map.extend(value.map(|value| (node, value)));
}
