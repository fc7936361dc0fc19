//! What the authority remembers between the requests on one connection.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use authkey_audit::Record;
use authkey_cluster::wire::{
    FilterPolicy, JoinRequest, NodeSnapshot, Peers, QuoteChallenge, Revision,
};
use authkey_proto::{JobId, NodeName};
use authkey_trust::Fingerprint;
use authkey_trust::enrol::{Enrolment, PendingEnrolment};
use authkey_trust::mtls::NodeClaim;
use tokio::sync::watch;

use crate::connection_limiter::Principal;
use crate::model::RecentRevocations;

/// Who the client proved to be in the TLS handshake.
pub enum Client {
    Anonymous,
    /// It claimed to be this node, but the node's enrolled TPM has not certified its key.
    UnprovenNode(NodeClaim),
    /// A node, with the key that its agent has until it exits.
    Node(Enrolment, Fingerprint),
    Identity(Fingerprint),
}

impl Client {
    /// The node that it is, or claims to be.
    pub fn node_name(&self) -> Option<&NodeName> {
        match self {
            Self::UnprovenNode(claim) => Some(claim.name()),
            Self::Node(node, _) => Some(node.name()),
            Self::Anonymous | Self::Identity(_) => None,
        }
    }
}

pub struct Connection {
    pub client: Client,
    pub from: SocketAddr,
    pub exchange: Exchange,
    /// The job and the user that the present request concerns, for its audit records.
    pub subject: Option<(Option<JobId>, u32)>,
}

/// What earlier requests have left for later ones.
#[derive(Default)]
pub struct Exchange {
    /// The name under which the client has asked to enrol.
    pub requested_name: Option<NodeName>,
    pub enrolment: Option<(PendingEnrolment, JoinRequest)>,
    pub quote_challenge: Option<QuoteChallenge>,
    /// The revision at which the scheduler began to list its jobs.
    pub reconcile_began: Option<Revision>,
    /// A node counts as online for as long as a connection of its own holds this.
    pub subscription: Option<watch::Receiver<()>>,
    /// The revision and the revocations in the last receipt.
    pub sent_receipt: Option<(Revision, Arc<RecentRevocations>)>,
    pub sent_snapshot: Option<NodeSnapshot>,
    pub sent_peers: Peers,
    pub sent_boot_policy: u64,
    pub sent_policy: Option<FilterPolicy>,
    pub sent_addresses: HashMap<JobId, Arc<[IpAddr]>>,
}

impl Connection {
    pub fn principal(&self) -> Principal {
        match &self.client {
            Client::Anonymous | Client::UnprovenNode(_) => Principal::Anonymous(self.from.ip()),
            Client::Node(node, _) => Principal::Node(node.name().clone()),
            Client::Identity(key) => Principal::Identity(*key),
        }
    }

    /// Adds the client, and the subject of its request, to `record`.
    pub fn describe(&self, record: Record) -> Record {
        let node = self.client.node_name().or(self.exchange.requested_name.as_ref());
        let (job, uid) = self.subject.clone().unwrap_or((None, record.uid));
        Record {
            job,
            uid,
            peer: Some(self.from),
            peer_node: node.map(ToString::to_string),
            ..record
        }
    }
}
