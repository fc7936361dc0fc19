//! Enrolment: the authority's proof that a node's key lives in an admitted TPM.
//!
//! The node sends a [`Request`]. [`PendingEnrolment::begin`] checks it and makes a [`Challenge`]. The
//! node's TPM turns that into a [`Response`], and [`PendingEnrolment::finish`] gives the [`Enrolment`].

mod attested;
mod endorsement;
mod error;
mod files;
mod make_credential;
mod messages;
mod policy;
#[cfg(test)]
mod tests;
mod x509;

use std::fmt;
use std::time::SystemTime;

use authkey_proto::NodeName;
use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::rand;
use zeroize::Zeroizing;

pub use self::attested::public_key;
pub(crate) use self::attested::unmarshal;
use self::attested::{Role, TpmKey};
use self::endorsement::EndorsementKey;
pub use self::endorsement::ek_fingerprint;
pub use self::error::EnrolError;
pub use self::files::EkCertificateFile;
pub use self::messages::{Challenge, Enrolment, Request, Response};
pub use self::policy::{BadManufacturer, EkPolicy};
pub use self::x509::{ChainError, RevocationList};

/// An enrolment that waits for its [`Response`].
pub struct PendingEnrolment {
    secret: Zeroizing<[u8; 32]>,
    enrolment: Enrolment,
}

impl PendingEnrolment {
    /// Checks `request` and challenges its TPM.
    pub fn begin(
        name: NodeName,
        request: &Request,
        policy: &EkPolicy,
        now: SystemTime,
    ) -> Result<(Self, Challenge), EnrolError> {
        policy.check(request, now)?;
        Self::begin_without_policy(name, request)
    }

    /// Like [`begin`](Self::begin), but for any endorsement key, even one made up in software.
    ///
    /// The caller must decide whether to trust that key, as [`EkPolicy::check`] does, before it
    /// acts on the [`Enrolment`].
    pub fn begin_without_policy(
        name: NodeName,
        request: &Request,
    ) -> Result<(Self, Challenge), EnrolError> {
        let ek = EndorsementKey::parse(&request.ek_public)?;
        let ak = TpmKey::parse(&request.ak_public, Role::Attestation)?;
        let node = TpmKey::parse(&request.node_public, Role::Node)?;
        ak.check_certifies(&node, &request.attestation, &request.signature)?;

        let mut secret = Zeroizing::new([0; 32]);
        rand::fill(&mut *secret)?;
        let challenge = make_credential::challenge(&ek, &ak.name, &*secret)?;
        let enrolment =
            Enrolment { name, ek: ek.fingerprint(), attestation_key: ak.key, node_key: node.key };
        Ok((Self { secret, enrolment }, challenge))
    }

    /// Completes the enrolment. A challenge gets one answer.
    pub fn finish(self, response: &Response) -> Result<Enrolment, EnrolError> {
        verify_slices_are_equal(&*self.secret, &response.0)
            .map_err(|_| EnrolError::WrongResponse)?;
        Ok(self.enrolment)
    }
}

impl fmt::Debug for PendingEnrolment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PendingEnrolment")
            .field("enrolment", &self.enrolment)
            .finish_non_exhaustive()
    }
}
