//! Decides with which nodes there are IPsec associations, by the rights that decide on connections.

use std::collections::BTreeMap;
use std::time::SystemTime;

use authkey_cluster::ipsec::Plan;
use authkey_cluster::wire::PeerNode;
use authkey_proto::{Identity, Key};

use super::job::Job;
use super::state::State;

pub(super) fn plan(state: &State, now: SystemTime) -> Plan {
    let mut peers = BTreeMap::new();
    for (node, until) in state
        .jobs
        .values()
        .filter_map(|job| peers_of(state, job, now))
        .flatten()
        .filter(|(node, _)| node.has_booted)
    {
        let (_, latest) = peers.entry(&node.name).or_insert((node, until));
        *latest = until.max(*latest);
    }
    Plan {
        addresses: state.cache.addresses(),
        credential: state.ike_credential.clone(),
        peers: peers.into_values().map(|(node, until)| (node.clone(), until)).collect(),
    }
}

/// The other nodes that `job` may reach, and until when. Gives `None` if that is not yet known.
pub(super) fn peers_of<'a>(
    state: &'a State,
    job: &Job,
    now: SystemTime,
) -> Option<Vec<(&'a PeerNode, SystemTime)>> {
    let (us, all) = (&job.shared.identity, &state.cache.update.as_ref()?.peers);
    let grant = state.cache.grant(&us.job).filter(|_| all.contains_key(&us.job))?;
    let policy = job.shared.policy_cache.read().1?;
    let mut peers = Vec::new();
    for (name, other) in all {
        let (keys, granted) = if *name == us.job {
            (vec![Key::Default], job.grace(&state.cache).end_of(grant))
        } else {
            (policy.keys().keys().copied().map(Key::Shared).collect(), grant.expires())
        };
        for node in other.nodes.iter().filter(|node| node.name != us.node) {
            let peer = Identity { job: name.clone(), uid: other.uid, node: node.name.clone() };
            let rights = keys
                .iter()
                .filter_map(|key| policy.authorize((us, granted), key, Some(&peer), now).ok());
            peers.extend(rights.max().map(|until| (node, until)));
        }
    }
    Some(peers)
}
