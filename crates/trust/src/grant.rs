//! The authority's short-lived statement that a job may run on a node.

use std::time::{Duration, SystemTime};

use authkey_proto::{CLOCK_SKEW, DenyReason, Format, FormatError, Identity, JobId, since_epoch};
use serde::{Deserialize, Serialize};

use crate::enrol::Enrolment;
use crate::key::Signer;
use crate::{Error, Fingerprint, PublicKey, Roots};

/// A signed statement of job, user, node and validity.
///
/// It is no secret: it is of use only with a job key that the named node's TPM has certified.
/// Its accessors report what it claims; a handshake checks the signature.
#[derive(Clone, Debug, Eq, PartialEq, Serialize, Deserialize)]
pub struct Grant {
    claims: Claims,
    signature: Vec<u8>,
}

#[derive(Clone, Debug, Eq, PartialEq, Serialize, Deserialize)]
struct Claims {
    identity: Identity,
    node_key: Fingerprint,
    /// Both times are in milliseconds since the Unix epoch.
    issued: u64,
    expires: u64,
}

impl Claims {
    /// This is what is signed. The tag keeps it distinct from a certificate, which the same key signs.
    const FORMAT: Format = Format { name: "grant", tag: *b"AKGC", version: 1, max_len: 256 };
}

impl Grant {
    const FORMAT: Format = Format { name: "grant", tag: *b"AKGR", version: 1, max_len: 512 };

    pub(crate) fn sign(
        authority: &Signer,
        node: &Enrolment,
        job: JobId,
        uid: u32,
        now: SystemTime,
        lifetime: Duration,
    ) -> Result<Self, Error> {
        let millis = |time: Duration| time.as_millis().try_into().unwrap_or(u64::MAX);
        let claims = Claims {
            identity: Identity { job, uid, node: node.name().clone() },
            node_key: node.node_key().fingerprint(),
            issued: millis(since_epoch(now)),
            expires: millis(since_epoch(now).saturating_add(lifetime)),
        };
        let signature = authority.signature(&Claims::FORMAT.encode(&claims)?)?;
        Ok(Self { claims, signature })
    }

    pub fn to_bytes(&self) -> Result<Vec<u8>, FormatError> {
        Self::FORMAT.encode(self)
    }

    /// Decodes a grant. Nothing is verified yet.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, FormatError> {
        Self::FORMAT.decode(bytes)
    }

    pub fn identity(&self) -> &Identity {
        &self.claims.identity
    }

    /// The time from its issue to its expiry.
    pub fn lifetime(&self) -> Duration {
        Duration::from_millis(self.claims.expires.saturating_sub(self.claims.issued))
    }

    pub fn issued(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_millis(self.claims.issued)
    }

    /// Whether it was issued at or after `time`, as far as its milliseconds can tell.
    pub fn is_issued_since(&self, time: SystemTime) -> bool {
        self.issued() + Duration::from_millis(1) > time
    }

    pub fn expires(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_millis(self.claims.expires)
    }

    /// How much longer it is live: zero if it has expired or is not yet valid.
    pub fn remaining(&self, now: SystemTime) -> Duration {
        let now = since_epoch(now);
        if now < Duration::from_millis(self.claims.issued).saturating_sub(CLOCK_SKEW) {
            return Duration::ZERO;
        }
        Duration::from_millis(self.claims.expires).saturating_sub(now)
    }

    pub fn check_live(&self, now: SystemTime) -> Result<(), DenyReason> {
        if self.remaining(now).is_zero() { Err(DenyReason::GrantExpired) } else { Ok(()) }
    }

    pub fn is_signed_by(&self, roots: &Roots) -> bool {
        Claims::FORMAT
            .encode(&self.claims)
            .is_ok_and(|claims| roots.iter().any(|root| root.key.signed(&claims, &self.signature)))
    }

    /// Whether it names `identity`, and the node that has `node_key`.
    pub fn is_for(&self, identity: &Identity, node_key: &PublicKey) -> bool {
        self.claims.identity == *identity && self.claims.node_key == node_key.fingerprint()
    }
}
