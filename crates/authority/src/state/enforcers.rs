//! Enforcers, and the hosts that their ports are bound to.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::net::IpAddr;

use authkey_cluster::wire::{Binding, Bindings};
use authkey_net::{Interface, MAX_PORTS, MacAddress};
use authkey_proto::NodeName;

use super::multi_map::MultiMap;
use super::nodes::Nodes;
use crate::error::{Error, Result, ensure};

const MAX_PORTS_OF_HOST: usize = 256;

/// All the ports of each enforcer that changes. A node with no port stops being an enforcer.
pub type BindingChanges = BTreeMap<NodeName, Bindings>;

/// An enforcer and one of its interfaces.
type PortId = (NodeName, Interface);

#[derive(Default)]
pub struct Enforcers {
    pub bindings: BTreeMap<NodeName, Bindings>,
    ports_by_host: MultiMap<NodeName, PortId>,
    ports_by_address: MultiMap<HostAddress, PortId>,
}

/// Filters tell hosts apart by these, so only one host may have each.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum HostAddress {
    Mac(MacAddress),
    Ip(IpAddr),
}

impl fmt::Display for HostAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mac(mac) => mac.fmt(f),
            Self::Ip(ip) => ip.fmt(f),
        }
    }
}

fn host_addresses(binding: &Binding) -> impl Iterator<Item = HostAddress> {
    let macs = binding.macs.iter().copied().map(HostAddress::Mac);
    macs.chain(binding.addresses.iter().copied().map(HostAddress::Ip))
}

impl Enforcers {
    pub fn contains(&self, name: &NodeName) -> bool {
        self.bindings.contains_key(name)
    }

    /// The enforcers in front of `host`, once for each port.
    pub fn of_host(&self, host: &NodeName) -> impl Iterator<Item = &NodeName> {
        self.ports_by_host.get(host).map(|(enforcer, _)| enforcer)
    }

    /// The addresses by which enforcers know `host`. A node chooses the addresses that it is
    /// `enrolled` with, so the administrator's bindings take precedence over those.
    pub fn addresses_of(&self, host: &NodeName, enrolled: &[IpAddr]) -> Vec<IpAddr> {
        if self.of_host(host).next().is_some() {
            let ports = self.ports_by_host.get(host);
            return ports.flat_map(|port| &self.binding(port).addresses).copied().collect();
        }
        let is_free = |ip: &IpAddr| self.ports_by_address.get(&HostAddress::Ip(*ip)).count() == 0;
        enrolled.iter().copied().filter(is_free).collect()
    }

    /// Checks `changes` against each other, the other enforcers and the nodes.
    pub fn check(&self, changes: &BindingChanges, nodes: &Nodes) -> Result<()> {
        let admit = "admit it first, with `authkey node admit`";
        for (name, ports) in changes {
            ensure!(nodes.all.contains_key(name), "{name} is unknown; {admit}");
            ensure!(
                nodes.all[name].addresses.is_empty() && self.of_host(name).next().is_none(),
                "{name} is a host, so it can't be an enforcer; name the enforcer first, or if that \
                 is {name}, revoke and forget it, and admit it again with no address"
            );
            ensure!(ports.len() <= MAX_PORTS, "an enforcer has at most {MAX_PORTS} ports");
            for (port, binding) in ports {
                let host = &binding.host;
                ensure!(nodes.all.contains_key(host), "the host {host} is unknown; {admit}");
                ensure!(
                    !self.contains(host) && !changes.contains_key(host),
                    "{host} is an enforcer, so it can't be a host; name the node behind {port}"
                );
                ensure!(
                    !binding.macs.is_empty() && !binding.addresses.is_empty(),
                    "{host} needs a MAC address and an IP address on {port}; give both"
                );
                binding.on(port).check().map_err(|why| Error::Invalid(why.to_string()))?;
            }
        }
        self.check_hosts(changes)
    }

    /// Checks that after `changes` no two hosts would share an address, or one have too many ports.
    fn check_hosts(&self, changes: &BindingChanges) -> Result<()> {
        let is_unchanged = |(enforcer, _): &&PortId| !changes.contains_key(enforcer);
        let mut owners = BTreeMap::new();
        let mut port_counts = HashMap::new();
        for binding in changes.values().flat_map(Bindings::values) {
            let host = &binding.host;
            for address in host_addresses(binding) {
                let kept = self.ports_by_address.get(&address).find(is_unchanged);
                let first_owner = kept.map_or(host, |port| &self.binding(port).host);
                let owner = *owners.entry(address).or_insert(first_owner);
                ensure!(
                    owner == host,
                    "{address} can't be both {owner}'s and {host}'s; see `authkey enforcer list`, \
                     and unbind the port that no longer has it"
                );
            }
            let kept_ports = || self.ports_by_host.get(host).filter(is_unchanged).count();
            let count = port_counts.entry(host).or_insert_with(kept_ports);
            *count += 1;
            ensure!(
                *count <= MAX_PORTS_OF_HOST,
                "at most {MAX_PORTS_OF_HOST} ports may lead to {host}; unbind some"
            );
        }
        Ok(())
    }

    pub(super) fn apply(&mut self, changes: BindingChanges) {
        for (name, ports) in changes {
            for (interface, old) in self.bindings.remove(&name).unwrap_or_default() {
                let port = (name.clone(), interface);
                self.ports_by_host.remove(&old.host, &port);
                for address in host_addresses(&old) {
                    self.ports_by_address.remove(&address, &port);
                }
            }
            for (interface, new) in &ports {
                let port = (name.clone(), interface.clone());
                for address in host_addresses(new) {
                    self.ports_by_address.insert(address, port.clone());
                }
                self.ports_by_host.insert(new.host.clone(), port);
            }
            if !ports.is_empty() {
                self.bindings.insert(name, ports);
            }
        }
    }

    fn binding(&self, (enforcer, interface): &PortId) -> &Binding {
        &self.bindings[enforcer][interface]
    }
}
