//! The two parts of a policy: the layout and the paths.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::SystemTime;

use authkey_net::{AllowRule, Interface, MAX_PORTS, Port, at_most, is_unicast};
use ipnet::IpNet;

use crate::Error;

const MAX_NETWORKS: usize = 64;
const MAX_ALLOWED: usize = 128;

/// Lets one port's host exchange fabric traffic with one address, in both directions. Two guarded
/// hosts need a path each.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Path {
    pub port: Interface,
    pub peer: IpAddr,
}

/// Paths, each with the time at which it ends.
pub type Paths = BTreeMap<Path, SystemTime>;

/// A path and its new end, which may be sooner or later than the old one. `None` closes it now.
pub type PathChange = (Path, Option<SystemTime>);

/// The part of a policy that seldom changes: ports, fabric networks and the allow-list.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    ports: Vec<Port>,
    fabric: Vec<IpNet>,
    pub(crate) allow: Vec<AllowRule>,
    /// Whether paths also carry the nodes' IKE and ESP.
    pub carries_ipsec: bool,
}

impl Layout {
    /// Checks the parts, each alone and against the others. `fabric` must name a network.
    pub fn new(
        mut ports: Vec<Port>,
        fabric: Vec<IpNet>,
        allow: Vec<AllowRule>,
    ) -> Result<Self, Error> {
        at_most(MAX_PORTS, ports.len(), "guarded ports")?;
        at_most(MAX_NETWORKS, fabric.len(), "fabric networks")?;
        at_most(MAX_ALLOWED, allow.len(), "entries in the allow-list")?;
        if fabric.is_empty() {
            return Err(Error::Invalid(
                "there is no fabric network; name the networks that jobs' traffic uses".into(),
            ));
        }
        ports.sort_by(|a, b| a.interface.cmp(&b.interface));
        if let Some(pair) = ports.windows(2).find(|pair| pair[0].interface == pair[1].interface) {
            let name = &pair[0].interface;
            return Err(Error::Invalid(format!("the port {name} is named twice; name it once")));
        }
        ports.iter().try_for_each(Port::check)?;
        allow.iter().try_for_each(|entry| entry.check(&fabric))?;
        Ok(Self { ports, fabric, allow, carries_ipsec: false })
    }

    /// A layout in which nothing passes any of `ports`.
    pub fn closed(ports: BTreeSet<Interface>) -> Self {
        let ports = ports.into_iter().take(MAX_PORTS).map(Port::closed).collect();
        Self { ports, fabric: Vec::new(), allow: Vec::new(), carries_ipsec: false }
    }

    /// The guarded ports, in order of name.
    pub fn ports(&self) -> &[Port] {
        &self.ports
    }

    pub(crate) fn interfaces(&self) -> impl Iterator<Item = &Interface> {
        self.ports.iter().map(|port| &port.interface)
    }

    pub fn port(&self, interface: &Interface) -> Option<&Port> {
        let index = self.ports.binary_search_by(|port| port.interface.cmp(interface)).ok()?;
        Some(&self.ports[index])
    }

    /// Whether the path leads from a bound port to a unicast address on a fabric network.
    pub fn admits(&self, path: &Path) -> bool {
        self.port(&path.port).is_some_and(|port| !port.macs.is_empty())
            && is_unicast(path.peer)
            && self.fabric.iter().any(|network| network.contains(&path.peer))
    }
}
