//! The authority's own certificate.

use std::time::{Duration, SystemTime};

use authkey_proto::FormatError;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, TrustAnchor};
use serde::{Deserialize, Serialize};

use super::{Issuer, ParsedCertificate, make_ca, params};
use crate::key::Signer;
use crate::{Error, Fingerprint, PublicKey};

/// The certificate of an authority: all that an agent needs in order to trust it.
#[derive(Clone, Debug)]
pub struct Root {
    der: CertificateDer<'static>,
    pub(crate) anchor: TrustAnchor<'static>,
    pub(crate) key: PublicKey,
}

impl Root {
    pub(crate) fn issue(key: &Signer, now: SystemTime) -> Result<Self, Error> {
        let mut params = params(&subject(key), now, Duration::MAX)?;
        make_ca(&mut params, 1);
        Ok(Self::from_der(params.self_signed(&Self::issuer(key))?.der())?)
    }

    pub(crate) fn issuer(key: &Signer) -> Issuer<'_> {
        Issuer::new(&subject(key), key.public(), |message| key.signature(message).ok())
    }

    pub fn from_der(der: &[u8]) -> Result<Self, FormatError> {
        let malformed = FormatError::Malformed { name: "root certificate" };
        let der = CertificateDer::from(der);
        Ok(Self {
            anchor: webpki::anchor_from_trusted_cert(&der).map_err(|_| malformed)?.to_owned(),
            key: ParsedCertificate::new(&der).ok_or(malformed)?.key(),
            der: der.into_owned(),
        })
    }

    pub fn der(&self) -> &[u8] {
        &self.der
    }

    /// The fingerprint of its key.
    pub fn fingerprint(&self) -> Fingerprint {
        self.key.fingerprint()
    }
}

/// The roots of one authority: one, or two while its key is being rotated.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "Vec<Vec<u8>>", into = "Vec<Vec<u8>>")]
pub struct Roots(Vec<Root>);

impl Roots {
    const MAX_ROOTS: usize = 4;
    const MALFORMED: FormatError = FormatError::Malformed { name: "list of root certificates" };

    pub fn and(mut self, root: Root) -> Self {
        self.0.push(root);
        self
    }

    /// The oldest root comes first.
    pub fn iter(&self) -> impl Iterator<Item = &Root> {
        self.0.iter()
    }

    pub fn contains(&self, others: &Self) -> bool {
        others.iter().all(|other| self.iter().any(|root| root.der() == other.der()))
    }

    pub fn from_pem(text: &[u8]) -> Result<Self, FormatError> {
        let ders = CertificateDer::pem_slice_iter(text).map(|der| der.map(|der| der.to_vec()));
        ders.collect::<Result<Vec<_>, _>>().map_err(|_| Self::MALFORMED)?.try_into()
    }

    pub fn to_pem(&self) -> String {
        self.iter().map(|root| super::pem("CERTIFICATE", root.der())).collect()
    }
}

impl PartialEq for Roots {
    fn eq(&self, other: &Self) -> bool {
        self.iter().map(Root::der).eq(other.iter().map(Root::der))
    }
}

impl From<Root> for Roots {
    fn from(root: Root) -> Self {
        Self(vec![root])
    }
}

impl TryFrom<Vec<Vec<u8>>> for Roots {
    type Error = FormatError;

    fn try_from(ders: Vec<Vec<u8>>) -> Result<Self, FormatError> {
        if !(1..=Self::MAX_ROOTS).contains(&ders.len()) {
            return Err(Self::MALFORMED);
        }
        ders.iter().map(|der| Root::from_der(der)).collect::<Result<_, _>>().map(Self)
    }
}

impl From<Roots> for Vec<Vec<u8>> {
    fn from(roots: Roots) -> Self {
        roots.iter().map(|root| root.der().to_vec()).collect()
    }
}

fn subject(key: &Signer) -> String {
    format!("authkey authority {}", &key.public().fingerprint().to_string()[..16])
}
