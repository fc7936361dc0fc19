//! The policies under which a peer's address is used only with that peer's keys.
//!
//! strongSwan's own would not do. It moves an association and its policies to whatever address the peer
//! next writes from, even with MOBIKE off (`ike_mobike.c`), and so one peer could take another's place.
//! A moved association keeps its request id, which no policy of ours for the new address asks for.

use std::collections::BTreeSet;

use authkey_cluster::ipsec::Ends;

use crate::associations::Wanted;
use crate::xfrm::{self, PEER_PRIORITY, Policies, Policy, UP_PEER_PRIORITY};

pub(crate) const PRIORITIES: [u32; 2] = [UP_PEER_PRIORITY, PEER_PRIORITY];

/// They are in force before their association is, so that its first packet gets through. Once it is
/// `up`, it also carries what this end sends on the clear ports.
pub(crate) fn policies(wanted: &Wanted, up: &BTreeSet<Ends>) -> Policies {
    let mut all = Policies::new();
    for (ends, connection) in wanted {
        for mut policy in
            Policy::both_ways(ends.local.into(), ends.remote.into(), "", PEER_PRIORITY)
        {
            if !policy.is_inbound && up.contains(ends) {
                policy.priority = UP_PEER_PRIORITY;
            }
            let mut action = xfrm::needs_esp(xfrm::request_id(*ends, policy.is_inbound));
            if let Some(interface) = &connection.adapter {
                action += &format!(" offload packet dev {interface}");
            }
            all.insert(policy, action);
        }
    }
    all
}
