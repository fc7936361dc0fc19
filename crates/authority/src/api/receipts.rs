//! Receipts, by which a restored authority can believe what a node hands back.
//!
//! A receipt comes with each snapshot and filter policy. It holds the node's enrolment, the
//! administrators' latest revocations and the snapshot's digest, under the authority's own MAC.

use std::net::IpAddr;
use std::sync::Arc;

use authkey_cluster::wire::{NodeSnapshot, Receipt, Revision};
use authkey_proto::rpc;
use authkey_trust::enrol::Enrolment;
use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::hmac;
use serde::{Deserialize, Serialize};

use super::access::NodeHandler;
use crate::keyring::Keyring;
use crate::model::RecentRevocations;

#[derive(Serialize, Deserialize)]
pub struct ReceiptContents {
    pub enrolment: Enrolment,
    pub addresses: Vec<IpAddr>,
    pub revocations: RecentRevocations,
    snapshot_digest: Vec<u8>,
}

impl ReceiptContents {
    /// Gives `None` unless the signing key of `keyring` was the one that made the receipt.
    pub fn verify(receipt: &Receipt, keyring: &Keyring) -> Option<Self> {
        let signed = rpc::encode(&(receipt.revision, &receipt.contents));
        hmac::verify(&keyring.receipt_key, &signed, &receipt.mac).ok()?;
        rpc::decode(&receipt.contents)
    }

    pub fn came_with(&self, snapshot: &NodeSnapshot) -> bool {
        self.snapshot_digest == snapshot_digest(Some(snapshot))
    }
}

fn snapshot_digest(snapshot: Option<&NodeSnapshot>) -> Vec<u8> {
    digest(&SHA256, &rpc::encode(&snapshot)).as_ref().into()
}

impl NodeHandler<'_> {
    pub fn issue_receipt(&mut self, snapshot: Option<&NodeSnapshot>) -> Receipt {
        let (revision, records) = (self.state.stamp.revision, &self.state.records);
        let contents = rpc::encode(&ReceiptContents {
            enrolment: self.node.clone(),
            addresses: records.nodes.all[self.node.name()].addresses.clone(),
            revocations: records.recent_revocations.to_vec(),
            snapshot_digest: snapshot_digest(snapshot),
        });
        let mac = hmac::sign(&self.state.keyring.receipt_key, &rpc::encode(&(revision, &contents)));
        self.connection.exchange.sent_receipt =
            Some((revision, records.recent_revocations.clone()));
        Receipt { revision, contents, mac: mac.as_ref().into() }
    }

    /// Whether the last receipt on this connection still serves a node that has the revision `known`.
    /// One that has had a later one on another connection may hold another snapshot than ours.
    pub fn is_receipt_current(&self, known: Revision) -> bool {
        self.connection.exchange.sent_receipt.as_ref().is_some_and(|(sent, revocations)| {
            known <= *sent
                && sent.generation == self.state.stamp.revision.generation
                && Arc::ptr_eq(revocations, &self.state.records.recent_revocations)
        })
    }
}
