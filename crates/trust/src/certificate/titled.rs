//! A certificate that only gives a key a title, and is checked against a key known beforehand.

use std::time::{Duration, SystemTime};

use rcgen::IsCa;
use rustls::pki_types::CertificateDer;

use super::{Issuer, ParsedCertificate, params, uri};
use crate::{Error, PublicKey};

const URI_PREFIX: &str = "authkey:v1:link:";

/// Its dates are not checked, so that a node with a wrong clock can connect and be told of it.
#[derive(Clone, Debug)]
pub(crate) struct TitledCertificate {
    pub(crate) title: String,
    pub(crate) key: PublicKey,
    signed: Vec<u8>,
    signature: Vec<u8>,
}

impl TitledCertificate {
    pub(crate) fn issue(
        title: &str,
        key: &PublicKey,
        issuer: &Issuer<'_>,
    ) -> Result<CertificateDer<'static>, Error> {
        let mut params = params("authkey link", SystemTime::UNIX_EPOCH, Duration::MAX)?;
        params.subject_alt_names = vec![uri(format!("{URI_PREFIX}{title}"))?];
        params.is_ca = IsCa::ExplicitNoCa;
        issuer.issue(params, key)
    }

    pub(crate) fn parse(der: &[u8]) -> Option<Self> {
        let parsed = ParsedCertificate::new(der)?;
        let (title, []) = parsed.names(URI_PREFIX)? else { return None };
        Some(Self {
            title: title.into(),
            key: parsed.key(),
            signed: parsed.0.tbs_certificate.as_ref().to_vec(),
            signature: parsed.0.signature_value.data.to_vec(),
        })
    }

    pub(crate) fn is_signed_by(&self, key: &PublicKey) -> bool {
        key.signed(&self.signed, &self.signature)
    }
}
