//! The nodes, and the rule that no two share a TPM or an address.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;

use authkey_proto::NodeName;
use authkey_trust::enrol::Enrolment;
use authkey_trust::{Fingerprint, NodeCertificate};

use crate::error::{Error, Result, ensure};
use crate::model::Node;

const MAX_NODES: usize = 1 << 17;
/// A certificate also lists the two loopback addresses.
const MAX_ADDRESSES: usize = NodeCertificate::MAX_ADDRESSES - 2;

/// Something that only one node may have.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum UniqueId {
    Tpm(Fingerprint),
    Ip(IpAddr),
}

fn unique_ids(node: &Node) -> impl Iterator<Item = UniqueId> {
    node.ek.map(UniqueId::Tpm).into_iter().chain(node.addresses.iter().copied().map(UniqueId::Ip))
}

pub type NodeChanges = BTreeMap<NodeName, Node>;

#[derive(Default)]
pub struct Nodes {
    pub all: BTreeMap<NodeName, Node>,
    owners: HashMap<UniqueId, NodeName>,
}

impl Nodes {
    pub fn get_or_default(&self, name: &NodeName) -> Node {
        self.all.get(name).cloned().unwrap_or_default()
    }

    pub fn enrolment(&self, name: &NodeName) -> Option<&Enrolment> {
        self.all.get(name)?.enrolment.as_ref()
    }

    pub fn owner_of(&self, address: IpAddr) -> Option<&NodeName> {
        self.owners.get(&UniqueId::Ip(address))
    }

    /// Checks the limits, and that after `changes` no two nodes would share a TPM or an address.
    pub fn check(
        &self,
        changes: &NodeChanges,
        is_enforcer: impl Fn(&NodeName) -> bool,
    ) -> Result<()> {
        let added = changes.keys().filter(|name| !self.all.contains_key(name)).count();
        ensure!(self.all.len() + added <= MAX_NODES, "an authority has at most {MAX_NODES} nodes");
        let mut new_owners = HashMap::new();
        for (name, node) in changes {
            ensure!(
                node.addresses.len() <= MAX_ADDRESSES,
                "{name} has more than {MAX_ADDRESSES} addresses; set `networks` under [authority]"
            );
            ensure!(
                node.addresses.is_empty() || !is_enforcer(name),
                "{name} is an enforcer, which has no address; unbind its ports to make it a host"
            );
            for id in unique_ids(node) {
                let old_owner = self.owners.get(&id).filter(|owner| !changes.contains_key(owner));
                let Some(rival) = new_owners.insert(id, name).or(old_owner) else { continue };
                return Err(Error::Invalid(match id {
                    UniqueId::Tpm(ek) => format!(
                        "the TPM {ek} can't be both {rival}'s and {name}'s; to rename a node, \
                         revoke and forget the old name"
                    ),
                    UniqueId::Ip(ip) => format!(
                        "the address {ip} can't be both {rival}'s and {name}'s; list the fabric's \
                         `networks` under [authority], or set one node's with `authkey node admit \
                         NAME --address IP`"
                    ),
                }));
            }
        }
        Ok(())
    }

    pub(super) fn apply(&mut self, changes: BTreeMap<NodeName, Option<Node>>) {
        // Two nodes may swap addresses, so all the old ones are removed before any is added.
        for name in changes.keys() {
            for id in self.all.remove(name).iter().flat_map(unique_ids) {
                self.owners.remove(&id);
            }
        }
        for (name, node) in changes {
            let Some(node) = node else { continue };
            self.owners.extend(unique_ids(&node).map(|id| (id, name.clone())));
            self.all.insert(name, node);
        }
    }
}

/// `addresses` in the form that certificates compare, without those that no other node could reach.
pub fn reachable(addresses: Vec<IpAddr>) -> Vec<IpAddr> {
    let mut addresses: Vec<_> = addresses.into_iter().map(NodeCertificate::canonical).collect();
    addresses.retain(|ip| !ip.is_loopback() && !ip.is_unspecified());
    addresses.sort();
    addresses.dedup();
    addresses
}
