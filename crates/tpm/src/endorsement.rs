//! The endorsement key and its certificate, where the TCG's EK Credential Profile puts them.

use std::str::FromStr;

use authkey_trust::{Fingerprint, enrol};
use tss_esapi::Context;
use tss_esapi::abstraction::{AsymmetricAlgorithmSelection, DefaultKey, ek, nv};
use tss_esapi::constants::CapabilityType;
use tss_esapi::handles::{NvIndexTpmHandle, TpmHandle};
use tss_esapi::interface_types::ecc::EccCurve;
use tss_esapi::interface_types::key_bits::RsaKeyBits;
use tss_esapi::interface_types::resource_handles::{Hierarchy, NvAuth};
use tss_esapi::structures::CapabilityData;

use crate::device::Tpm;
use crate::error::{During, Error};
use crate::keys::{self, LoadedKey, NO_PASSWORD};

/// What is kept of a certificate's NV index, so that any fits in a request.
const MAX_CERTIFICATE_LEN: usize = 4096;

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

    fn certificate_index(self) -> u32 {
        match self {
            Self::P256 => 0x01c0_000a,
            Self::P384 => 0x01c0_0016,
            Self::Rsa2048 => 0x01c0_0002,
        }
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
            if find_certificate(&mut self.context, kind)?.is_some() {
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
///
/// An index that can't be read, such as one never written, must not stop a pinned key's enrolment.
pub(crate) fn certificate(context: &mut Context, kind: EkKind) -> Result<Option<Vec<u8>>, Error> {
    let Some(index) = find_certificate(context, kind)? else { return Ok(None) };
    let read = |context: &mut Context| nv::read_full(context, NvAuth::Owner, index);
    let Ok(mut stored) = context.execute_with_session(NO_PASSWORD, read) else { return Ok(None) };
    stored.truncate(MAX_CERTIFICATE_LEN);
    Ok(Some(stored))
}

/// Lists the index first, because libtss2 prints an error when asked for one that is absent.
fn find_certificate(
    context: &mut Context,
    kind: EkKind,
) -> Result<Option<NvIndexTpmHandle>, Error> {
    let wanted = kind.certificate_index();
    let (listed, _) = context
        .get_capability(CapabilityType::Handles, wanted, 1)
        .during("list its certificates")?;
    let CapabilityData::Handles(handles) = listed else {
        return Err(Error::Unusable("list of handles"));
    };
    Ok(match handles.first() {
        Some(&TpmHandle::NvIndex(index)) if u32::from(index) == wanted => Some(index),
        _ => None,
    })
}
