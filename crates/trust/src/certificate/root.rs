//! The authority's own certificate.

use std::time::{Duration, SystemTime};

use rcgen::Issuer;
use rustls::pki_types::{CertificateDer, TrustAnchor};

use super::{Parsed, issuer, make_ca, params};
use crate::key::PrivateKey;
use crate::{Error, FormatError, PublicKey};

/// The certificate of an authority: all that an agent needs in order to trust it.
#[derive(Clone, Debug)]
pub struct Root {
    der: CertificateDer<'static>,
    pub(crate) anchor: TrustAnchor<'static>,
    pub(crate) key: PublicKey,
}

impl Root {
    pub(crate) fn issue(key: &PrivateKey, now: SystemTime) -> Result<Self, Error> {
        let mut params = params(&subject(key), now, Duration::MAX)?;
        make_ca(&mut params, 1);
        Ok(Self::from_der(params.self_signed(key)?.der())?)
    }

    pub(super) fn issuer(key: &PrivateKey) -> Issuer<'static, &PrivateKey> {
        issuer(&subject(key), key)
    }

    /// Reads a root certificate.
    pub fn from_der(der: &[u8]) -> Result<Self, FormatError> {
        let malformed = FormatError::Malformed { name: "root certificate" };
        let der = CertificateDer::from(der);
        Ok(Self {
            anchor: webpki::anchor_from_trusted_cert(&der).map_err(|_| malformed)?.to_owned(),
            key: Parsed::new(&der).ok_or(malformed)?.key(),
            der: der.into_owned(),
        })
    }

    /// The certificate.
    pub fn der(&self) -> &[u8] {
        &self.der
    }
}

fn subject(key: &PrivateKey) -> String {
    format!("authkey authority {}", &key.public().fingerprint().to_string()[..16])
}
