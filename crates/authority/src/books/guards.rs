//! Enforcers, and the hosts that their ports are bound to.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;
use std::net::IpAddr;

use authkey_cluster::wire::{Binding, Bindings};
use authkey_net::{Interface, MAX_PORTS, MacAddress};
use authkey_proto::NodeName;

use super::Books;
use crate::Error;
use crate::error::ensure;
use crate::store::{Batch, Store, Stored};

/// The most ports that lead to one host.
const MAX_PORTS_OF_HOST: usize = 256;

impl Stored for Bindings {
    const SHELF: &str = "bindings";
}

/// All the ports of each enforcer that changes. With none it stops being an enforcer.
pub(crate) type Changes = BTreeMap<NodeName, Bindings>;

#[derive(Debug, Default)]
pub(crate) struct Guards {
    pub(crate) all: BTreeMap<NodeName, Bindings>,
    /// What enforcers have said keeps them from their orders.
    pub(crate) troubles: HashMap<NodeName, String>,
    /// The enforcers and the ports that lead to each host.
    by_host: HashMap<NodeName, BTreeSet<(NodeName, Interface)>>,
    /// The host that has each mark, and on how many ports.
    marks: HashMap<Mark, (NodeName, usize)>,
}

/// What packets know a host by, so that only one may have it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Mark {
    Mac(MacAddress),
    Address(IpAddr),
}

impl fmt::Display for Mark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mac(mac) => mac.fmt(f),
            Self::Address(ip) => ip.fmt(f),
        }
    }
}

fn marks(binding: &Binding) -> impl Iterator<Item = Mark> {
    let macs = binding.macs.iter().copied().map(Mark::Mac);
    macs.chain(binding.addresses.iter().copied().map(Mark::Address))
}

impl Guards {
    pub(super) fn load(store: &dyn Store) -> Result<Self, Error> {
        let mut guards = Self::default();
        guards.apply(store.all()?.into_iter().collect());
        Ok(guards)
    }

    pub(crate) fn is_enforcer(&self, name: &NodeName) -> bool {
        self.all.contains_key(name)
    }

    /// The enforcers that guard `host`, once for each port.
    pub(crate) fn of(&self, host: &NodeName) -> impl Iterator<Item = &NodeName> {
        self.by_host.get(host).into_iter().flatten().map(|(enforcer, _)| enforcer)
    }

    /// The addresses by which enforcers know `host`. A node names those that it is `enrolled`
    /// with itself, so the administrator's bindings outrank them.
    pub(super) fn addresses(&self, host: &NodeName, enrolled: &[IpAddr]) -> Vec<IpAddr> {
        let Some(ports) = self.by_host.get(host) else {
            let is_free = |ip: &IpAddr| !self.marks.contains_key(&Mark::Address(*ip));
            return enrolled.iter().copied().filter(is_free).collect();
        };
        let bound = ports.iter().filter_map(|(enforcer, port)| self.all.get(enforcer)?.get(port));
        bound.flat_map(|binding| binding.addresses.iter().copied()).collect()
    }

    /// Checks that after `changes` no mark would be two hosts', and no host have too many ports.
    fn check(&self, changes: &Changes) -> Result<(), Error> {
        let mut freed = HashMap::<_, usize>::new();
        let old = changes.keys().filter_map(|name| self.all.get(name)).flat_map(Bindings::values);
        old.flat_map(marks).for_each(|mark| *freed.entry(mark).or_default() += 1);
        let (mut taken, mut ports) = (HashMap::new(), HashMap::new());
        for binding in changes.values().flat_map(Bindings::values) {
            let host = &binding.host;
            for mark in marks(binding) {
                let kept = self.marks.get(&mark).filter(|(_, on)| freed.get(&mark) != Some(on));
                let rival = *taken.entry(mark).or_insert(kept.map_or(host, |(keeper, _)| keeper));
                ensure!(
                    rival == host,
                    "{mark} can't be both {rival}'s and {host}'s; see `authkey enforcer list`, and \
                     unbind the port that no longer has it"
                );
            }
            let others = || self.of(host).filter(|it| !changes.contains_key(it)).count();
            let count = ports.entry(host).or_insert_with(others);
            *count += 1;
            ensure!(
                *count <= MAX_PORTS_OF_HOST,
                "at most {MAX_PORTS_OF_HOST} ports may lead to {host}; unbind some"
            );
        }
        Ok(())
    }

    fn apply(&mut self, changes: Changes) {
        for name in changes.keys() {
            for (port, binding) in self.all.remove(name).into_iter().flatten() {
                self.unindex((name.clone(), port), &binding);
            }
        }
        for (name, ports) in changes {
            for (port, binding) in &ports {
                let (host, place) = (&binding.host, (name.clone(), port.clone()));
                self.by_host.entry(host.clone()).or_default().insert(place);
                for mark in marks(binding) {
                    self.marks.entry(mark).or_insert_with(|| (host.clone(), 0)).1 += 1;
                }
            }
            match ports.is_empty() {
                true => drop(self.troubles.remove(&name)),
                false => drop(self.all.insert(name, ports)),
            }
        }
    }

    fn unindex(&mut self, place: (NodeName, Interface), binding: &Binding) {
        let ports = self.by_host.get_mut(&binding.host);
        if ports.is_some_and(|ports| ports.remove(&place) && ports.is_empty()) {
            self.by_host.remove(&binding.host);
        }
        for mark in marks(binding) {
            match self.marks.get_mut(&mark) {
                Some((_, on)) if *on > 1 => *on -= 1,
                _ => drop(self.marks.remove(&mark)),
            }
        }
    }
}

impl Books {
    /// Checks `changes` against each other, the other enforcers and the nodes.
    pub(crate) fn check_bindings(&self, changes: &Changes) -> Result<(), Error> {
        let admit = "admit it first, with `authkey node admit`";
        for (name, ports) in changes {
            let node = self.nodes.get(name);
            let node = node.ok_or_else(|| Error::Invalid(format!("{name} is unknown; {admit}")))?;
            ensure!(
                node.addresses.is_empty() && self.guards.of(name).next().is_none(),
                "{name} is a host, so it can't be an enforcer; name the enforcer first, or if that \
                 is {name}, revoke and forget it, and admit it again with no address"
            );
            ensure!(ports.len() <= MAX_PORTS, "an enforcer has at most {MAX_PORTS} ports");
            for (port, binding) in ports {
                let host = &binding.host;
                ensure!(self.nodes.contains_key(host), "the host {host} is unknown; {admit}");
                ensure!(
                    !self.guards.is_enforcer(host) && !changes.contains_key(host),
                    "{host} is an enforcer, so it can't be a host; name the node behind {port}"
                );
                ensure!(
                    !binding.macs.is_empty() && !binding.addresses.is_empty(),
                    "{host} needs a MAC address and an IP address on {port}; give both"
                );
                binding.on(port).check().map_err(|why| Error::Invalid(why.to_string()))?;
            }
        }
        self.guards.check(changes)
    }

    /// Stores `changes` with the rest of `batch`, and tells the enforcers that they concern.
    pub(crate) fn set_bindings(&mut self, changes: Changes, mut batch: Batch) -> Result<(), Error> {
        let mut hosts = BTreeSet::new();
        for (name, ports) in &changes {
            match ports.is_empty() {
                true => batch.remove::<Bindings>(name),
                false => batch.put(name, ports),
            };
            let old = self.guards.all.get(name).into_iter().flat_map(Bindings::values);
            for binding in old.chain(ports.values()) {
                let claimants = binding.addresses.iter().filter_map(|ip| self.owner_of(*ip));
                hosts.extend(claimants.chain([&binding.host]).cloned());
            }
        }
        self.store.commit(&batch)?;
        changes.keys().for_each(|name| self.newsroom.tell(name));
        self.guards.apply(changes);
        hosts.iter().for_each(|host| self.readdress(host));
        Ok(())
    }
}
