//! Whom a host may reach, and until when. Its enforcer is told this, and so is its own IPsec.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use authkey_cluster::wire::{FilterPolicy, PeerAccess, Peers, PortPolicy};
use authkey_proto::shared::SharedKey;
use authkey_proto::{Identity, JobId, NodeName};

use super::jobs::Job;
use super::{Records, State};

impl State {
    pub fn filter_policy(
        &self,
        enforcer: &NodeName,
        grace: Duration,
        now: SystemTime,
    ) -> FilterPolicy {
        let mut ports = BTreeMap::new();
        for (interface, binding) in
            self.records.enforcers.bindings.get(enforcer).into_iter().flatten()
        {
            let peer_access = self.records.peer_access(&binding.host, grace, now, |job| {
                self.records.has_booted_for(&binding.host, job)
            });
            ports.insert(interface.clone(), PortPolicy { binding: binding.clone(), peer_access });
        }
        FilterPolicy { roots: self.keyring.roots.clone(), ports }
    }
}

impl Records {
    /// The node's own agent decides which of these it makes associations with, and for how long.
    pub fn ipsec_peers(&mut self, node: &NodeName, grace: Duration, now: SystemTime) -> Peers {
        let access = self.peer_access(node, grace, now, |_| true);
        access
            .into_iter()
            .map(|(job, access)| (job.clone(), self.job_nodes(&job, access.uid)))
            .collect()
    }

    /// The jobs whose hosts `host` may reach: its own, and those that use a shared key with them.
    fn peer_access(
        &self,
        host: &NodeName,
        grace: Duration,
        now: SystemTime,
        counts: impl Fn(&Job) -> bool,
    ) -> BTreeMap<JobId, PeerAccess> {
        let mut access = BTreeMap::new();
        let mut key_expiries = BTreeMap::new();
        for (name, job) in self.jobs.on_node(host).filter(|(_, job)| counts(job)) {
            let runs_here = job.check_runs_on(host).is_ok() && self.nodes.enrolment(host).is_some();
            // A job that is finishing has no work left for a grace to save.
            let until = job.record.until
                + if job.record.finishing.is_some() { Duration::ZERO } else { grace };
            if !runs_here || !self.has_rights(name, job) || until <= now {
                continue;
            }
            access.insert(name.clone(), PeerAccess { uid: job.record.uid, until, key_id: None });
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

    fn has_rights(&self, name: &JobId, job: &Job) -> bool {
        job.is_running() && !self.shared_keys.is_revoked(job.record.uid, name)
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
        if !self.has_rights(name, job)
            || job.record.until <= now
            || !self.key_uses.is_reported(name, job, key)
        {
            return None;
        }
        let who = Identity { job: name.clone(), uid: job.record.uid, node: node.clone() };
        let until =
            self.shared_keys.all.get(key)?.listed_until(&who, now).ok()?.min(job.record.until);
        Some(PeerAccess { uid: who.uid, until, key_id: Some(key.id()) })
    }
}
