//! Between an enforcer and the authority, and what an administrator says of enforcers.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::SystemTime;

use authkey_net::{Interface, MacAddress, Port, Vlan};
use authkey_proto::{JobId, NodeName};
use authkey_trust::Roots;
use serde::{Deserialize, Serialize};

use super::NodeState;

/// What an enforcer asks. It is enrolled as a node is, and reports its trail's head as one does.
#[derive(Debug, Serialize, Deserialize)]
pub enum EnforcerRequest {
    /// Gives `FilterPolicy` at once on a new link, and after that when they differ. Meanwhile it gives
    /// empty `NodeSnapshot` now and then.
    Watch,
    /// Gives `FilterPolicy` at once and whole. The caller doesn't count as listening.
    Fetch,
    /// Says what keeps it from carrying out its orders, if anything. Gives `Done`.
    ReportError(Option<String>),
}

/// All that an enforcer needs to know.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FilterPolicy {
    /// The roots to trust.
    pub roots: Roots,
    /// The ports that are bound.
    pub ports: BTreeMap<Interface, PortPolicy>,
}

/// The addresses of jobs' hosts, in order. [`FilterPolicy`] come with those of the jobs that they name,
/// but for what is the same as in the last orders on that link.
pub type JobAddresses = BTreeMap<JobId, Vec<IpAddr>>;

/// The orders for one port.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PortPolicy {
    /// Who is behind it.
    pub binding: Binding,
    /// The jobs whose hosts that one may reach.
    pub peer_access: BTreeMap<JobId, PeerAccess>,
}

/// A host's leave to exchange fabric traffic with the hosts of one job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PeerAccess {
    /// That job's user.
    pub uid: u32,
    /// When it ends unless it is renewed, by the authority's clock.
    pub until: SystemTime,
    /// The name in audit records of the shared key that gives it, if the host is not in that job.
    pub key_id: Option<String>,
}

/// An administrator's word on who is behind a port. The authority and the enforcer store it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Binding {
    /// The node.
    pub host: NodeName,
    /// Its MAC addresses on this port.
    pub macs: BTreeSet<MacAddress>,
    /// Its IP addresses on this port.
    pub addresses: BTreeSet<IpAddr>,
    /// The VLANs that it may use.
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

/// An enforcer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EnforcerInfo {
    /// Its name.
    pub name: NodeName,
    /// Where it stands.
    pub state: NodeState,
    /// What it last said keeps it from carrying out its orders.
    pub last_error: Option<String>,
    /// Its ports.
    pub ports: Bindings,
}
