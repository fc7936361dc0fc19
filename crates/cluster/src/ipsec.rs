//! Between a node's agent and its IPsec service. Each sends its message whenever that changes.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};
use std::time::SystemTime;

use authkey_proto::NodeName;
use authkey_trust::ike::Credential;
use serde::{Deserialize, Serialize};

use crate::wire::PeerNode;

/// Only root and the agent can reach it.
pub const SOCKET: &str = "/run/authkey-ipsec/agent.sock";

/// The associations that the agent wants. It is sent together with the time on the agent's clock.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    /// The node's enrolled addresses.
    pub addresses: Vec<IpAddr>,
    /// Without one, the service keeps the last.
    pub credential: Option<Credential>,
    /// Each comes with the time at which its associations end.
    pub peers: Vec<(PeerNode, SystemTime)>,
}

/// The two ends of an association.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Ends {
    pub local: Ipv4Addr,
    pub remote: Ipv4Addr,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// Whether all the associations with each peer are up. A peer with no protected address needs none.
    pub peers: BTreeMap<NodeName, bool>,
    /// How many associations are up.
    pub associations: u64,
    /// The ends between which whatever passes is encrypted.
    pub encrypted: BTreeSet<Ends>,
    /// Why the node can't protect jobs, with the remedy.
    pub problem: Option<String>,
}
