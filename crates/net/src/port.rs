use std::collections::BTreeSet;
use std::net::IpAddr;

use crate::error::{Error, at_most};
use crate::{Interface, MacAddress, Vlan};

/// The most ports that a filter guards.
pub const MAX_PORTS: usize = 256;
const MAX_MACS: usize = 8;
const MAX_ADDRESSES: usize = 32;
const MAX_VLANS: usize = 16;

/// A guarded port, and the addresses that its host may use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    /// The bridge's port, or the representor, that leads to the host.
    pub interface: Interface,
    /// The host's MAC addresses. With none, nothing passes.
    pub macs: BTreeSet<MacAddress>,
    /// The host's IP addresses. The link-local ones that its MACs give need not be listed.
    pub addresses: BTreeSet<IpAddr>,
    /// The VLANs that it may use, besides untagged and priority-tagged frames.
    pub vlans: BTreeSet<Vlan>,
}

impl Port {
    /// A port that is bound to no host, and lets nothing through.
    pub fn closed(interface: Interface) -> Self {
        Self { interface, macs: [].into(), addresses: [].into(), vlans: [].into() }
    }

    /// Refuses a port that is over a limit, or has an address that no host can have.
    pub fn check(&self) -> Result<(), Error> {
        let name = &self.interface;
        at_most(MAX_MACS, self.macs.len(), &format!("MAC addresses on {name}"))?;
        at_most(MAX_ADDRESSES, self.addresses.len(), &format!("IP addresses on {name}"))?;
        at_most(MAX_VLANS, self.vlans.len(), &format!("VLANs on {name}"))?;
        match self.addresses.iter().find(|address| !is_unicast(**address)) {
            Some(address) => Err(Error(format!(
                "{address} can't be the address of the host on {name}; give a unicast address"
            ))),
            None => Ok(()),
        }
    }
}

/// Whether one host can have `address`.
pub fn is_unicast(address: IpAddr) -> bool {
    let special = match address {
        IpAddr::V4(address) => address.is_broadcast(),
        IpAddr::V6(address) => address.to_ipv4_mapped().is_some(),
    };
    !(special || address.is_unspecified() || address.is_multicast() || address.is_loopback())
}
