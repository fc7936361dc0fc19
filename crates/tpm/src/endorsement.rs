//! The endorsement key and its certificate, where the TCG's EK Credential Profile puts them.

use std::ops::RangeInclusive;
use std::str::FromStr;

use authkey_trust::Fingerprint;
use authkey_trust::enrol::{self, EkCertificateFile};
use tss_esapi::Context;
use tss_esapi::abstraction::{AsymmetricAlgorithmSelection, DefaultKey, ek};
use tss_esapi::interface_types::ecc::EccCurve;
use tss_esapi::interface_types::key_bits::RsaKeyBits;
use tss_esapi::interface_types::resource_handles::Hierarchy;

use crate::device::Tpm;
use crate::error::{During, Error};
use crate::keys::{self, LoadedKey};
use crate::nv;

/// What is kept of the certificates, so that they fit in a request.
const MAX_CERTIFICATE_LEN: usize = 4096;
const MAX_ISSUERS_LEN: usize = 6144;
const P384_POINT_LEN: usize = 97;
const ISSUER_INDEXES: RangeInclusive<u32> = 0x01c0_0100..=0x01c0_01ff;

/// A kind of endorsement key. A TPM can derive one of each kind that it supports.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum EkKind {
    P256,
    P384,
    /// A real TPM may take many seconds to derive this kind.
    Rsa2048,
}

impl EkKind {
    fn algorithm(self) -> AsymmetricAlgorithmSelection {
        match self {
            Self::P256 => AsymmetricAlgorithmSelection::Ecc(EccCurve::NistP256),
            Self::P384 => AsymmetricAlgorithmSelection::Ecc(EccCurve::NistP384),
            Self::Rsa2048 => AsymmetricAlgorithmSelection::Rsa(RsaKeyBits::Rsa2048),
        }
    }

    /// The kind that the certificate in `file` is for.
    pub fn certified_by(file: &EkCertificateFile) -> Self {
        match file.point_len {
            None => Self::Rsa2048,
            Some(P384_POINT_LEN) => Self::P384,
            Some(_) => Self::P256,
        }
    }

    fn certificate_index(self) -> RangeInclusive<u32> {
        let index = match self {
            Self::P256 => 0x01c0_000a,
            Self::P384 => 0x01c0_0016,
            Self::Rsa2048 => 0x01c0_0002,
        };
        index..=index
    }
}

impl FromStr for EkKind {
    type Err = BadEkKind;

    fn from_str(text: &str) -> Result<Self, BadEkKind> {
        match text {
            "p256" => Ok(Self::P256),
            "p384" => Ok(Self::P384),
            "rsa2048" => Ok(Self::Rsa2048),
            _ => Err(BadEkKind),
        }
    }
}

#[derive(Clone, Copy, Debug, Eq, PartialEq, thiserror::Error)]
#[error("not a kind of endorsement key; choose p256, p384 or rsa2048")]
pub struct BadEkKind;

impl Tpm {
    /// The kind of endorsement key to enrol with: the quickest that has a certificate, else P-256.
    pub fn preferred_ek(&mut self) -> Result<EkKind, Error> {
        for kind in [EkKind::P256, EkKind::P384, EkKind::Rsa2048] {
            if !nv::list(&mut self.context, kind.certificate_index())?.is_empty() {
                return Ok(kind);
            }
        }
        Ok(EkKind::P256)
    }

    /// The fingerprint by which the endorsement key of this kind can be admitted or pinned.
    pub fn ek_fingerprint(&mut self, kind: EkKind) -> Result<Fingerprint, Error> {
        let ek = key(&mut self.context, kind)?;
        keys::flush(&mut self.context, ek.handle);
        enrol::ek_fingerprint(&keys::marshal(&ek.public)?)
            .map_err(|_| Error::Unusable("endorsement key"))
    }
}

pub(crate) fn key(context: &mut Context, kind: EkKind) -> Result<LoadedKey, Error> {
    ek::create_ek_public_from_default_template_2(kind.algorithm(), DefaultKey)
        .and_then(|template| keys::primary(context, Hierarchy::Endorsement, template))
        .during("derive the endorsement key")
}

/// The certificate as it is stored, with any padding.
pub(crate) fn certificate(context: &mut Context, kind: EkKind) -> Result<Option<Vec<u8>>, Error> {
    let stored = nv::read(context, kind.certificate_index(), MAX_CERTIFICATE_LEN)?;
    Ok(Some(stored).filter(|stored| !stored.is_empty()))
}

/// The certificates of its issuers, which may run on from one index into the next.
pub(crate) fn issuers(context: &mut Context) -> Result<Vec<u8>, Error> {
    nv::read(context, ISSUER_INDEXES, MAX_ISSUERS_LEN)
}
