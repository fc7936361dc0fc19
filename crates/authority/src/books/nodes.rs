//! Nodes: their TPMs, addresses and admissions.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::time::SystemTime;

use authkey_cluster::wire::{Bindings, JoinToken};
use authkey_proto::NodeName;
use authkey_trust::enrol::Enrolment;
use authkey_trust::{Fingerprint, NodeCertificate};
use aws_lc_rs::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use super::Books;
use super::heads::Heads;
use crate::Error;
use crate::error::ensure;
use crate::store::{Batch, Stored};

const MAX_NODES: usize = 1 << 17;
/// A certificate also lists the two loopback addresses.
const MAX_ADDRESSES: usize = NodeCertificate::MAX_ADDRESSES - 2;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Node {
    /// The one TPM that may enrol under this name; or if it is revoked, that may not.
    pub(crate) ek: Option<Fingerprint>,
    pub(crate) revoked: bool,
    pub(crate) invitation: Option<Invitation>,
    pub(crate) enrolment: Option<Enrolment>,
    pub(crate) addresses: Vec<IpAddr>,
}

impl Stored for Node {
    const SHELF: &str = "node";
}

/// The key of the node's last agent that gave a good quote. Only that agent renews grants without
/// one: a grant on disk outlasts a reboot, and that key doesn't.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Attested(pub(crate) Fingerprint);

impl Stored for Attested {
    const SHELF: &str = "attested agent";
}

/// What is kept of a token.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Invitation {
    digest: Vec<u8>,
    pub(crate) pin: bool,
    expires: SystemTime,
}

impl Invitation {
    pub(crate) fn new(token: &JoinToken, pin: bool, expires: SystemTime) -> Self {
        Self { digest: digest(&SHA256, &*token.0).as_ref().into(), pin, expires }
    }

    /// Only digests are compared, so the time that it takes tells nothing of the token.
    pub(crate) fn is_met_by(&self, token: &JoinToken, now: SystemTime) -> bool {
        now < self.expires && self.digest == digest(&SHA256, &*token.0).as_ref()
    }
}

/// What only one node may have.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Asset {
    Tpm(Fingerprint),
    Address(IpAddr),
}

pub(super) fn owners(nodes: &BTreeMap<NodeName, Node>) -> HashMap<Asset, NodeName> {
    nodes.iter().flat_map(|(name, node)| node.assets().map(|it| (it, name.clone()))).collect()
}

impl Node {
    fn assets(&self) -> impl Iterator<Item = Asset> {
        self.ek
            .map(Asset::Tpm)
            .into_iter()
            .chain(self.addresses.iter().copied().map(Asset::Address))
    }

    /// Makes `ek` its TPM, in place of any other.
    pub(crate) fn admit(&mut self, ek: Fingerprint) {
        self.enrolment.take_if(|enrolment| enrolment.ek() != ek);
        (self.ek, self.revoked, self.invitation) = (Some(ek), false, None);
    }
}

impl Books {
    pub(crate) fn node_or_new(&self, name: &NodeName) -> Node {
        self.nodes.get(name).cloned().unwrap_or_default()
    }

    /// The node that is enrolled with `address`.
    pub(super) fn owner_of(&self, address: IpAddr) -> Option<&NodeName> {
        self.owners.get(&Asset::Address(address))
    }

    /// Checks that after `changes` no TPM and no address would be two nodes'.
    pub(crate) fn check_nodes(&self, changes: &BTreeMap<NodeName, Node>) -> Result<(), Error> {
        let new = changes.keys().filter(|name| !self.nodes.contains_key(name)).count();
        ensure!(self.nodes.len() + new <= MAX_NODES, "an authority has at most {MAX_NODES} nodes");
        let mut taken = HashMap::new();
        for (name, node) in changes {
            ensure!(
                node.addresses.len() <= MAX_ADDRESSES,
                "{name} has more than {MAX_ADDRESSES} addresses; set `networks` under [authority]"
            );
            ensure!(
                node.addresses.is_empty() || !self.guards.is_enforcer(name),
                "{name} is an enforcer, which has no address; unbind its ports to make it a host"
            );
            for asset in node.assets() {
                let keeper = self.owners.get(&asset).filter(|it| !changes.contains_key(it));
                let Some(rival) = taken.insert(asset, name).or(keeper) else { continue };
                return Err(Error::Invalid(match asset {
                    Asset::Tpm(ek) => format!(
                        "the TPM {ek} can't be both {rival}'s and {name}'s; to rename a node, \
                         revoke and forget the old name"
                    ),
                    Asset::Address(ip) => format!(
                        "the address {ip} can't be both {rival}'s and {name}'s; list the fabric's \
                         `networks` under [authority], or set one node's with `authkey node admit \
                         NAME --address IP`"
                    ),
                }));
            }
        }
        Ok(())
    }

    /// A node that loses its enrolment, or changes its TPM, also loses its jobs, for good.
    pub(crate) fn set_nodes(&mut self, changes: BTreeMap<NodeName, Node>) -> Result<(), Error> {
        let mut batch = Batch::default();
        let tpm = |node: &Node| node.enrolment.as_ref().map(Enrolment::ek);
        let lost = changes.iter().filter(|(name, new)| {
            self.nodes.get(*name).and_then(tpm).is_some_and(|old| tpm(new) != Some(old))
        });
        let ousted = self.jobs.oust(lost.map(|(name, _)| name));
        for (name, node) in &changes {
            batch.put(name, node);
        }
        self.set_jobs(ousted, batch)?;
        changes.keys().for_each(|name| self.remove_node(name));
        self.owners.extend(owners(&changes));
        for (name, node) in changes {
            if node.ek.is_some() {
                self.pending_nodes.dismiss(&name, node.ek);
            }
            self.newsroom.tell(&name);
            self.readdress(&name);
            self.nodes.insert(name, node);
        }
        Ok(())
    }

    /// An enforcer's bindings go with it.
    pub(crate) fn forget_nodes(&mut self, names: &[&NodeName]) -> Result<(), Error> {
        let mut batch = Batch::default();
        for name in names {
            batch.remove::<Node>(name).remove::<Heads>(name).remove::<Attested>(name);
        }
        let enforcers = names.iter().filter(|name| self.guards.is_enforcer(name));
        let unbound = enforcers.map(|name| ((*name).clone(), Bindings::new())).collect();
        self.set_bindings(unbound, batch)?;
        names.iter().for_each(|name| self.remove_node(name));
        Ok(())
    }

    fn remove_node(&mut self, name: &NodeName) {
        for asset in self.nodes.remove(name).iter().flat_map(Node::assets) {
            self.owners.remove(&asset);
        }
    }
}

/// `addresses` as certificates compare them, less those that no other node could reach.
pub(crate) fn reachable(addresses: impl IntoIterator<Item = IpAddr>) -> Vec<IpAddr> {
    let all = addresses.into_iter().map(NodeCertificate::canonical);
    let mut all: Vec<_> = all.filter(|ip| !ip.is_loopback() && !ip.is_unspecified()).collect();
    all.sort();
    all.dedup();
    all
}
