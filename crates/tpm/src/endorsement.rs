//! The endorsement key and its certificate, where the TCG's EK Credential Profile puts them.

use tss_esapi::Context;
use tss_esapi::abstraction::{AsymmetricAlgorithmSelection, DefaultKey, ek, nv};
use tss_esapi::constants::CapabilityType;
use tss_esapi::handles::{NvIndexTpmHandle, TpmHandle};
use tss_esapi::interface_types::ecc::EccCurve;
use tss_esapi::interface_types::key_bits::RsaKeyBits;
use tss_esapi::interface_types::resource_handles::{Hierarchy, NvAuth};
use tss_esapi::structures::CapabilityData;

use crate::error::{During, Error};
use crate::keys::{self, Loaded, NO_PASSWORD};

/// A kind of endorsement key. A TPM can derive one of each kind that it supports.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum EkKind {
    /// NIST P-256.
    P256,
    /// NIST P-384.
    P384,
    /// RSA-2048, which a real TPM may take many seconds to derive.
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

pub(crate) fn preferred(context: &mut Context) -> Result<EkKind, Error> {
    for kind in [EkKind::P256, EkKind::P384, EkKind::Rsa2048] {
        if find_certificate(context, kind)?.is_some() {
            return Ok(kind);
        }
    }
    Ok(EkKind::P256)
}

pub(crate) fn key(context: &mut Context, kind: EkKind) -> Result<Loaded, Error> {
    ek::create_ek_public_from_default_template_2(kind.algorithm(), DefaultKey)
        .and_then(|template| keys::primary(context, Hierarchy::Endorsement, template))
        .during("derive the endorsement key")
}

/// The certificate as it is stored, with any padding.
pub(crate) fn certificate(context: &mut Context, kind: EkKind) -> Result<Option<Vec<u8>>, Error> {
    find_certificate(context, kind)?
        .map(|index| {
            context.execute_with_session(NO_PASSWORD, |context| {
                nv::read_full(context, NvAuth::Owner, index)
            })
        })
        .transpose()
        .during("read the EK certificate")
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
