//! Nodes, with their TPMs, addresses and join tokens.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::time::SystemTime;

use authkey_cluster::wire::JoinToken;
use authkey_proto::NodeName;
use authkey_trust::enrol::Enrolment;
use authkey_trust::{Fingerprint, NodeCertificate};
use aws_lc_rs::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, ensure};
use crate::store::{Store, Stored};

const MAX_NODES: usize = 1 << 17;
/// A certificate also lists the two loopback addresses.
const MAX_ADDRESSES: usize = NodeCertificate::MAX_ADDRESSES - 2;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Node {
    /// The one TPM that may enrol under this name, or that may not if the node is revoked.
    pub ek: Option<Fingerprint>,
    pub revoked: bool,
    pub token: Option<StoredToken>,
    pub enrolment: Option<Enrolment>,
    pub addresses: Vec<IpAddr>,
}

impl Stored for Node {
    const TABLE: &str = "node";
}

impl Node {
    /// Makes `ek` the node's TPM, in place of any other.
    pub fn admit(&mut self, ek: Fingerprint) {
        self.enrolment.take_if(|enrolment| enrolment.ek() != ek);
        self.ek = Some(ek);
        self.revoked = false;
        self.token = None;
    }

    pub fn is_admitted(&self) -> bool {
        self.ek.is_some() && !self.revoked
    }

    fn unique_ids(&self) -> impl Iterator<Item = UniqueId> {
        self.ek
            .map(UniqueId::Tpm)
            .into_iter()
            .chain(self.addresses.iter().copied().map(UniqueId::Ip))
    }
}

/// The key of the node's last agent that gave a good quote. Only that agent may renew grants without
/// a quote, because a grant on disk survives a reboot and an agent's key does not.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct AttestedAgent(pub Fingerprint);

impl Stored for AttestedAgent {
    const TABLE: &str = "attested agent";
}

#[derive(Clone, Serialize, Deserialize)]
pub struct StoredToken {
    digest: Vec<u8>,
    /// Whether it admits a TPM for which no trusted manufacturer vouches.
    pub pin: bool,
    expires: SystemTime,
}

impl StoredToken {
    pub fn new(token: &JoinToken, pin: bool, expires: SystemTime) -> Self {
        Self { digest: digest(&SHA256, &*token.0).as_ref().into(), pin, expires }
    }

    /// Only digests are compared, so the time that this takes reveals nothing of the token.
    pub fn matches(&self, token: &JoinToken, now: SystemTime) -> bool {
        now < self.expires && self.digest == digest(&SHA256, &*token.0).as_ref()
    }
}

/// Something that only one node may have.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum UniqueId {
    Tpm(Fingerprint),
    Ip(IpAddr),
}

pub type NodeChanges = BTreeMap<NodeName, Node>;

#[derive(Default)]
pub struct Nodes {
    pub all: BTreeMap<NodeName, Node>,
    owners: HashMap<UniqueId, NodeName>,
}

impl Nodes {
    pub fn load(store: &dyn Store) -> Result<Self> {
        let mut nodes = Self::default();
        nodes.apply(store.all()?);
        Ok(nodes)
    }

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
            for id in node.unique_ids() {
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

    pub(super) fn apply(&mut self, changes: NodeChanges) {
        // Two nodes may swap addresses, so all the old ones are removed before any is added.
        for name in changes.keys() {
            self.remove(name);
        }
        for (name, node) in changes {
            self.owners.extend(node.unique_ids().map(|id| (id, name.clone())));
            self.all.insert(name, node);
        }
    }

    pub(super) fn remove(&mut self, name: &NodeName) {
        for id in self.all.remove(name).iter().flat_map(Node::unique_ids) {
            self.owners.remove(&id);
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
