//! The hosts of a job, as enforcers and IPsec need them. A large job's are shared by all who ask.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use authkey_cluster::wire::{JobNodes, PeerNode};
use authkey_proto::{JobId, NodeName};

use super::Records;
use super::jobs::Job;

impl Records {
    /// The addresses by which enforcers know the job's hosts, in order.
    pub fn job_addresses(&mut self, name: &JobId) -> Arc<[IpAddr]> {
        if let Some(cached) = self.job_hosts.get(name).and_then(|hosts| hosts.addresses.clone()) {
            return cached;
        }
        let hosts = self
            .hosts(name)
            .filter(|host| !self.has_failed_boot(&host.name))
            .flat_map(|host| self.enforcers.addresses_of(&host.name, &host.addresses));
        let addresses = Arc::from_iter(BTreeSet::from_iter(hosts));
        self.job_hosts.entry(name.clone()).or_default().addresses.insert(addresses).clone()
    }

    pub fn job_nodes(&mut self, name: &JobId, uid: u32) -> Arc<JobNodes> {
        if let Some(cached) = self.job_hosts.get(name).and_then(|hosts| hosts.nodes.clone()) {
            return cached;
        }
        let nodes = Arc::new(JobNodes { uid, nodes: self.hosts(name).collect() });
        self.job_hosts.entry(name.clone()).or_default().nodes.insert(nodes).clone()
    }

    /// Under a boot policy, a host has no paths or associations for a job until it has given a good quote.
    /// A job that began before the policy keeps them unless the host gives a bad one.
    pub(super) fn has_booted_for(&self, host: &NodeName, job: &Job) -> bool {
        let passed = self.boot_checks.get(host).and_then(|check| check.passed);
        let is_covered =
            Some(job.record.since) <= passed || Some(job.record.since) < self.boot_policy_began;
        self.boot_states.is_empty() || (is_covered && !self.has_failed_boot(host))
    }

    fn has_failed_boot(&self, node: &NodeName) -> bool {
        !self.boot_states.is_empty()
            && self.boot_checks.get(node).is_some_and(|check| check.passed.is_none())
    }

    fn hosts(&self, name: &JobId) -> impl Iterator<Item = PeerNode> {
        let all = self
            .jobs
            .all
            .get(name)
            .into_iter()
            .flat_map(|job| job.nodes().map(move |host| (job, host)));
        all.filter_map(|(job, host)| {
            let key = self.nodes.enrolment(host)?.node_key().clone();
            Some(PeerNode {
                name: host.clone(),
                key,
                addresses: self.nodes.all[host].addresses.clone(),
                has_booted: self.has_booted_for(host, job),
            })
        })
    }
}
