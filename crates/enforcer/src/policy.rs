//! The authority's policy, and what it lets each port reach.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::SystemTime;

use authkey_authority_client::CallError;
use authkey_cluster::wire::{Binding, Bindings, FilterPolicy, JobAddresses};
use authkey_filter::{Layout, Path, Paths};
use authkey_net::Interface;
use authkey_proto::JobId;

use crate::clock_offset::ClockOffset;

/// The addresses of a job's hosts. Two handles on the same set compare equal at no cost.
type Hosts = Arc<BTreeSet<IpAddr>>;

/// A policy together with the hosts of every job that it names.
#[derive(Clone, Debug)]
pub(crate) struct ResolvedPolicy {
    pub(crate) policy: FilterPolicy,
    hosts: BTreeMap<JobId, Hosts>,
}

/// What one bound port may reach at one moment.
#[derive(PartialEq)]
pub(crate) struct PortAccess {
    binding: Binding,
    pub(crate) jobs: BTreeMap<JobId, JobAccess>,
}

#[derive(PartialEq)]
pub(crate) struct JobAccess {
    pub(crate) uid: u32,
    pub(crate) key_id: Option<String>,
    /// This is a time by this machine's wall clock.
    pub(crate) end: SystemTime,
    pub(crate) hosts: Hosts,
}

impl ResolvedPolicy {
    /// The authority leaves out addresses that are as in the `previous` policy on the connection.
    pub(crate) fn new(
        policy: FilterPolicy,
        mut sent: JobAddresses,
        previous: Option<&Self>,
    ) -> Result<Self, CallError> {
        let jobs: BTreeSet<_> =
            policy.ports.values().flat_map(|port| port.peer_access.keys()).collect();
        let mut hosts = BTreeMap::new();
        for job in jobs {
            let addresses = match sent.remove(job) {
                Some(addresses) => Some(Arc::new(BTreeSet::from_iter(addresses))),
                None => previous.and_then(|previous| previous.hosts.get(job).cloned()),
            };
            hosts.insert(job.clone(), addresses.ok_or(CallError::UnexpectedResponse)?);
        }
        Ok(Self { policy, hosts })
    }

    pub(crate) fn bindings(&self) -> Bindings {
        self.policy.ports.iter().map(|(name, port)| (name.clone(), port.binding.clone())).collect()
    }

    /// Gives `None` if `port` is not bound.
    pub(crate) fn access(
        &self,
        port: &Interface,
        offset: ClockOffset,
        now: SystemTime,
    ) -> Option<PortAccess> {
        let port = self.policy.ports.get(port)?;
        let jobs = port.peer_access.iter().filter_map(|(job, access)| {
            let end = offset.to_wall(access.until).filter(|end| *end > now)?;
            let hosts = self.hosts.get(job)?.clone();
            Some((
                job.clone(),
                JobAccess { uid: access.uid, key_id: access.key_id.clone(), end, hosts },
            ))
        });
        Some(PortAccess { binding: port.binding.clone(), jobs: jobs.collect() })
    }
}

impl PortAccess {
    /// Each path lasts as long as the last job that needs it.
    pub(crate) fn paths(&self, port: &Interface, layout: &Layout) -> Paths {
        let mut paths = Paths::new();
        for job in self.jobs.values() {
            for path in job.hosts.iter().filter_map(|peer| path_to(port, *peer, layout)) {
                let end = paths.entry(path).or_insert(job.end);
                *end = job.end.max(*end);
            }
        }
        paths
    }
}

/// The path from `port` to `peer`, unless that is the port's own host or is not on the fabric.
pub(crate) fn path_to(port: &Interface, peer: IpAddr, layout: &Layout) -> Option<Path> {
    let path = Path { port: port.clone(), peer };
    (!layout.port(port)?.addresses.contains(&peer) && layout.admits(&path)).then_some(path)
}
