//! A node, with its TPM, its addresses and its join token.

use std::net::IpAddr;
use std::time::SystemTime;

use authkey_cluster::wire::JoinToken;
use authkey_trust::Fingerprint;
use authkey_trust::enrol::Enrolment;
use aws_lc_rs::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Node {
    /// The one TPM that may enrol under this name, or that may not if the node is revoked.
    pub ek: Option<Fingerprint>,
    pub revoked: bool,
    /// The TPM that the node had when it was revoked, if it has been reinstated with another.
    pub revoked_ek: Option<Fingerprint>,
    pub token: Option<StoredToken>,
    pub enrolment: Option<Enrolment>,
    pub addresses: Vec<IpAddr>,
}

impl Node {
    /// Makes `ek` the node's TPM, in place of any other. This lifts a revocation.
    pub fn admit(&mut self, ek: Fingerprint) {
        if self.revoked {
            self.revoked_ek = self.ek.or(self.revoked_ek);
        }
        self.revoked_ek.take_if(|revoked| *revoked == ek);
        self.enrolment.take_if(|enrolment| enrolment.ek() != ek);
        self.ek = Some(ek);
        self.revoked = false;
        self.token = None;
    }

    pub fn revoke(&mut self) {
        self.revoked = true;
        self.token = None;
        self.enrolment = None;
    }

    pub fn is_admitted(&self) -> bool {
        self.ek.is_some() && !self.revoked
    }

    /// Whether admitting `ek` would lift a revocation.
    pub fn bars(&self, ek: Option<Fingerprint>) -> bool {
        self.revoked || (ek.is_some() && ek == self.revoked_ek)
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct StoredToken {
    pub digest: Vec<u8>,
    /// Whether it admits a TPM for which no trusted manufacturer vouches.
    pub pin: bool,
    /// Whether it admits a TPM in place of the one that the node has.
    pub replace: bool,
    pub expires: SystemTime,
}

impl StoredToken {
    pub fn new(token: &JoinToken, pin: bool, replace: bool, expires: SystemTime) -> Self {
        Self { digest: digest(&SHA256, &*token.0).as_ref().into(), pin, replace, expires }
    }

    /// Only digests are compared, so the time that this takes reveals nothing of the token.
    pub fn matches(&self, token: &JoinToken, now: SystemTime) -> bool {
        now < self.expires && self.digest == digest(&SHA256, &*token.0).as_ref()
    }
}
