//! Between an enforcer and the authority, and what an administrator says of enforcers.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::SystemTime;

use authkey_net::{Interface, MacAddress, Port, Vlan};
use authkey_proto::{JobId, NodeName};
use authkey_trust::Roots;
use serde::{Deserialize, Serialize};

use super::{NodeState, Revision};

/// What an enforcer asks. It is enrolled as a node is, and reports its trail's head as one does.
#[derive(Debug, Serialize, Deserialize)]
pub enum EnforcerRequest {
    /// Names the latest revision that the enforcer has. Gives `FilterPolicy` at once on a new
    /// connection, and then at each change. It may also give `Unchanged` or `ReceiptWanted`.
    Watch(Revision),
    /// Gives `FilterPolicy` at once and whole. The caller doesn't count as online.
    Fetch,
    /// Reports what keeps the enforcer from applying its policy, if anything. Gives `Done`.
    ReportError(Option<String>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FilterPolicy {
    pub roots: Roots,
    pub ports: BTreeMap<Interface, PortPolicy>,
}

/// The addresses of jobs' hosts, in order. A [`FilterPolicy`] comes with those of the jobs that it
/// names, except those that are unchanged since the last policy on that connection.
pub type JobAddresses = BTreeMap<JobId, Vec<IpAddr>>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PortPolicy {
    pub binding: Binding,
    /// The jobs whose hosts the bound host may reach.
    pub peer_access: BTreeMap<JobId, PeerAccess>,
}

/// A host's permission to exchange fabric traffic with the hosts of one job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PeerAccess {
    pub uid: u32,
    /// When the access ends unless it is renewed, by the authority's clock.
    pub until: SystemTime,
    /// The name in audit records of the shared key that gives it, if the host is not in that job.
    pub key_id: Option<String>,
}

/// The host behind a port, as an administrator has set it. The authority and the enforcer store it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Binding {
    pub host: NodeName,
    pub macs: BTreeSet<MacAddress>,
    pub addresses: BTreeSet<IpAddr>,
    pub vlans: BTreeSet<Vlan>,
}

impl Binding {
    /// The port `interface`, as a filter guards it.
    pub fn on(&self, interface: &Interface) -> Port {
        let Self { macs, addresses, vlans, .. } = self.clone();
        Port { interface: interface.clone(), macs, addresses, vlans }
    }
}

/// One enforcer's bound ports.
pub type Bindings = BTreeMap<Interface, Binding>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EnforcerInfo {
    pub name: NodeName,
    pub state: NodeState,
    /// The last error that kept the enforcer from applying its policy.
    pub last_error: Option<String>,
    pub ports: Bindings,
}
