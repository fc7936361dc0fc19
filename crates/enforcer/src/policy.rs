//! The authority's orders, put together, and read by this machine's clock.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::SystemTime;

use authkey_authority_client::CallError;
use authkey_cluster::wire::{Bindings, FilterPolicy, JobAddresses};
use authkey_net::Interface;
use authkey_proto::JobId;

use crate::lag::Lag;
use crate::post::{Crew, Leave, Post};

/// Whole orders: each job that they name has its crew.
#[derive(Clone, Debug)]
pub(crate) struct ResolvedPolicy {
    pub(crate) orders: FilterPolicy,
    crews: BTreeMap<JobId, Crew>,
}

impl ResolvedPolicy {
    /// Takes the crews that were left out from `last`, the policy before this one on the same link.
    pub(crate) fn new(
        orders: FilterPolicy,
        mut fresh: JobAddresses,
        last: Option<&Self>,
    ) -> Result<Self, CallError> {
        let named: BTreeSet<_> =
            orders.ports.values().flat_map(|duty| duty.peer_access.keys()).collect();
        let crew = |job: &JobId| {
            let fresh = fresh.remove(job).map(|all| Arc::new(BTreeSet::<IpAddr>::from_iter(all)));
            Some((job.clone(), fresh.or_else(|| last?.crews.get(job).cloned())?))
        };
        let crews = named.into_iter().map(crew).collect::<Option<_>>();
        Ok(Self { crews: crews.ok_or(CallError::UnexpectedResponse)?, orders })
    }

    pub(crate) fn bindings(&self) -> Bindings {
        self.orders.ports.iter().map(|(port, duty)| (port.clone(), duty.binding.clone())).collect()
    }

    /// What `port` is to let through now, if it is bound.
    pub(crate) fn post(&self, port: &Interface, lag: Lag, now: SystemTime) -> Option<Post> {
        let duty = self.orders.ports.get(port)?;
        let leaves = duty.peer_access.iter().filter_map(|(job, peer_access)| {
            let end = lag.to_wall(peer_access.until).filter(|end| *end > now)?;
            let (key_id, crew) = (peer_access.key_id.clone(), self.crews.get(job)?.clone());
            Some((job.clone(), Leave { uid: peer_access.uid, key_id, end, crew }))
        });
        Some(Post { binding: duty.binding.clone(), leaves: leaves.collect() })
    }
}
