//! What an enforcer is told: whom its hosts may reach, and until when.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::SystemTime;

use authkey_cluster::wire::{FilterPolicy, PeerAccess, PortPolicy};
use authkey_proto::shared::SharedKey;
use authkey_proto::{Identity, JobId, NodeName};

use super::State;
use super::jobs::Job;

impl State {
    pub fn filter_policy(&self, enforcer: &NodeName, now: SystemTime) -> FilterPolicy {
        let mut ports = BTreeMap::new();
        for (interface, binding) in self.enforcers.bindings.get(enforcer).into_iter().flatten() {
            let peer_access = self.peer_access(&binding.host, now);
            ports.insert(interface.clone(), PortPolicy { binding: binding.clone(), peer_access });
        }
        FilterPolicy { roots: self.keyring.roots.clone(), ports }
    }

    /// The addresses of a job's hosts, in order.
    pub fn job_addresses(&mut self, name: &JobId) -> Arc<[IpAddr]> {
        if let Some(cached) = self.job_address_cache.get(name) {
            return cached.clone();
        }
        let mut addresses = BTreeSet::new();
        if let Some(job) = self.jobs.all.get(name) {
            for host in job.nodes().filter(|host| self.may_host(host, job)) {
                addresses
                    .extend(self.enforcers.addresses_of(host, &self.nodes.all[host].addresses));
            }
        }
        self.job_address_cache.entry(name.clone()).or_insert(Arc::from_iter(addresses)).clone()
    }

    /// The jobs whose hosts `host` may reach: its own, and those that use a shared key with them.
    fn peer_access(&self, host: &NodeName, now: SystemTime) -> BTreeMap<JobId, PeerAccess> {
        let mut access = BTreeMap::new();
        let mut key_expiries = BTreeMap::new();
        for (name, job) in self.jobs.on_node(host) {
            let runs_here = job.check_runs_on(host).is_ok() && self.may_host(host, job);
            if !runs_here || !self.is_live(name, job, now) {
                continue;
            }
            let own = PeerAccess { uid: job.record.uid, until: job.record.until, key_id: None };
            access.insert(name.clone(), own);
            for key in self.key_uses.keys_of(name) {
                if let Some(PeerAccess { until, .. }) = self.key_access(name, key, host, now) {
                    let latest = key_expiries.entry(key).or_insert(until);
                    *latest = until.max(*latest);
                }
            }
        }
        // A key opens a path in both directions, until the first of the two rights to it ends.
        for (key, our_expiry) in key_expiries {
            for name in self.key_uses.jobs_by_key.get(key) {
                let Some(mut shared) = self.key_access(name, key, host, now) else { continue };
                shared.until = shared.until.min(our_expiry);
                if access.get(name).is_none_or(|known| known.until < shared.until) {
                    access.insert(name.clone(), shared);
                }
            }
        }
        access
    }

    /// A host must be enrolled, and a user job goes on only where the configuration still allows it.
    fn may_host(&self, host: &NodeName, job: &Job) -> bool {
        self.nodes.enrolment(host).is_some()
            && (!job.record.is_user_job || self.users.check(job.record.uid, host).is_ok())
    }

    fn is_live(&self, name: &JobId, job: &Job, now: SystemTime) -> bool {
        let is_revoked = self.policy.is_revoked(job.record.uid, name, now);
        job.is_running() && now < job.record.until && !is_revoked
    }

    /// A job's right to `key`, if it has used the key and still may. A key's members are jobs and
    /// users, so the answer is the same for every `node`.
    fn key_access(
        &self,
        name: &JobId,
        key: &SharedKey,
        node: &NodeName,
        now: SystemTime,
    ) -> Option<PeerAccess> {
        let job = self.jobs.all.get(name)?;
        if !self.is_live(name, job, now) || !self.key_uses.is_reported(name, job, key) {
            return None;
        }
        let who = Identity { job: name.clone(), uid: job.record.uid, node: node.clone() };
        let until = self.policy.listed_until(key, &who, now).ok()?.min(job.record.until);
        Some(PeerAccess { uid: who.uid, until, key_id: Some(key.id()) })
    }
}
