//! What each enforcer is told: whom its hosts may reach, and until when.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::SystemTime;

use authkey_cluster::wire::{Binding, FilterPolicy, PeerAccess, PortPolicy};
use authkey_proto::shared::SharedKey;
use authkey_proto::{Identity, JobId, NodeName};

use super::Books;
use super::jobs::Job;

/// The addresses of a job's hosts. All their enforcers ask for it, so it is worked out once.
pub(crate) type Crew = Arc<[IpAddr]>;

impl Books {
    pub(crate) fn orders(&self, enforcer: &NodeName, now: SystemTime) -> FilterPolicy {
        let duty = |binding: &Binding| PortPolicy {
            binding: binding.clone(),
            peer_access: self.peer_access(&binding.host, now),
        };
        let ports = self.guards.all.get(enforcer).into_iter().flatten();
        FilterPolicy {
            roots: self.keyring.roots.clone(),
            ports: ports.map(|(port, binding)| (port.clone(), duty(binding))).collect(),
        }
    }

    pub(crate) fn crew(&mut self, name: &JobId) -> Crew {
        if let Some(known) = self.crews.get(name) {
            return known.clone();
        }
        let job = self.jobs.all.get(name).into_iter();
        let hosts = job.flat_map(|job| job.nodes().filter(|host| self.admits(job, host)));
        let enrolled = hosts.filter_map(|host| {
            let node = self.nodes.get(host).filter(|node| node.enrolment.is_some())?;
            Some(self.guards.addresses(host, &node.addresses))
        });
        let mut addresses: Vec<_> = enrolled.flatten().collect();
        addresses.sort_unstable();
        addresses.dedup();
        self.crews.entry(name.clone()).or_insert(addresses.into()).clone()
    }

    /// Has the enforcers of `host`'s jobs look again at its addresses, by the next sweep.
    pub(super) fn readdress(&mut self, host: &NodeName) {
        for (name, _) in self.jobs.on(host) {
            self.crews.remove(name);
            self.newsroom.postponed.insert(name.clone());
        }
    }

    fn peer_access(&self, host: &NodeName, now: SystemTime) -> BTreeMap<JobId, PeerAccess> {
        let is_enrolled = self.nodes.get(host).is_some_and(|node| node.enrolment.is_some());
        let is_ours = |(name, job): &(&JobId, &Job)| {
            is_enrolled
                && job.check(host).is_ok()
                && self.admits(job, host)
                && self.stands(name, job, now)
        };
        let ours: Vec<_> = self.jobs.on(host).filter(is_ours).collect();
        let whole =
            |job: &Job| PeerAccess { uid: job.facts.uid, until: job.facts.until, key_id: None };
        let mut all: BTreeMap<_, _> =
            ours.iter().map(|(name, job)| ((*name).clone(), whole(job))).collect();

        // The key goes both ways, for as long as the shorter of the two rights to it.
        let mut keys = BTreeMap::new();
        for (name, _) in ours {
            for key in self.uses.keys_of(name) {
                let longest = keys.entry(key).or_insert(None);
                *longest = self.right(name, key, host, now).map(|it| it.until).max(*longest);
            }
        }
        for (key, ours) in keys.into_iter().filter_map(|(key, until)| Some((key, until?))) {
            for name in self.uses.users_of(key) {
                let Some(mut peer_access) = self.right(name, key, host, now) else { continue };
                peer_access.until = peer_access.until.min(ours);
                if all.get(name).is_none_or(|known| known.until < peer_access.until) {
                    all.insert(name.clone(), peer_access);
                }
            }
        }
        all
    }

    /// A job of a user's own goes on only where the configuration still allows it.
    fn admits(&self, job: &Job, host: &NodeName) -> bool {
        !job.facts.own || self.users.check(job.facts.uid, host).is_ok()
    }

    fn stands(&self, name: &JobId, job: &Job, now: SystemTime) -> bool {
        job.runs() && now < job.facts.until && !self.policy.is_revoked(job.facts.uid, name, now)
    }

    /// A job's right to `key`, if it has used that and may still. A list names no `node`.
    fn right(
        &self,
        name: &JobId,
        key: &SharedKey,
        node: &NodeName,
        now: SystemTime,
    ) -> Option<PeerAccess> {
        let counts =
            |job: &&Job| self.stands(name, job, now) && self.uses.is_vouched(name, job, key);
        let facts = &self.jobs.all.get(name).filter(counts)?.facts;
        let who = Identity { job: name.clone(), uid: facts.uid, node: node.clone() };
        let until = self.policy.listed_until(key, &who, now).ok()?.min(facts.until);
        Some(PeerAccess { uid: facts.uid, until, key_id: Some(key.id()) })
    }
}
