//! The search for a path from an EK certificate to a trusted root.

use std::time::SystemTime;

use authkey_proto::since_epoch;
use rustls::pki_types::CertificateDer;

use super::{Certificate, RevocationList};

/// Intel's firmware TPMs have five.
const MAX_INTERMEDIATES: u8 = 8;
const MAX_SIGNATURES: usize = 64;

pub(in crate::enrol) fn check_chain<'a>(
    certificate: &Certificate,
    intermediates: impl Iterator<Item = &'a [u8]>,
    roots: &'a [CertificateDer<'_>],
    revocation_lists: &[RevocationList],
    now: SystemTime,
) -> Result<(), ChainError> {
    let roots = roots.iter().map(|der| (&der[..], true));
    let issuers: Vec<_> = roots
        .chain(intermediates.map(|der| (der, false)))
        .filter_map(|(der, is_root)| Some((Certificate::parse(der)?, is_root)))
        .collect();
    let now = since_epoch(now).as_secs().try_into().unwrap_or(i64::MAX);
    PathSearch { issuers: &issuers, revocation_lists, now, signatures: 0 }
        .find_root_above(certificate, 0)
}

struct PathSearch<'a> {
    /// Each certificate comes with whether it is a root.
    issuers: &'a [(Certificate<'a>, bool)],
    revocation_lists: &'a [RevocationList],
    now: i64,
    signatures: usize,
}

impl PathSearch<'_> {
    /// `depth` counts the CAs from the EK certificate up to and including `certificate`.
    fn find_root_above(&mut self, certificate: &Certificate, depth: u8) -> Result<(), ChainError> {
        // Manufacturers reuse names, so the error from an issuer that did sign is the most useful.
        let (mut unsigned, mut signed) = (None, None);
        for (issuer, is_root) in self.issuers {
            if issuer.subject != certificate.issuer {
                continue;
            }
            self.signatures += 1;
            if self.signatures > MAX_SIGNATURES {
                return Err(ChainError::TooLong);
            }
            match certificate.is_signed_by(issuer) {
                None => unsigned = unsigned.or(Some(ChainError::UnsupportedAlgorithm)),
                Some(false) => unsigned = Some(ChainError::BadSignature),
                Some(true) => match self.check_issuer(certificate, issuer, *is_root, depth) {
                    Ok(()) => return Ok(()),
                    Err(error) => signed = Some(error),
                },
            }
        }
        let unknown = || ChainError::UnknownIssuer(certificate.issuer.to_string());
        Err(signed.or(unsigned).unwrap_or_else(unknown))
    }

    /// Checks that `issuer`, which did sign `certificate`, had the right to, and leads to a root.
    fn check_issuer(
        &mut self,
        certificate: &Certificate,
        issuer: &Certificate,
        is_root: bool,
        depth: u8,
    ) -> Result<(), ChainError> {
        if self.revocation_lists.iter().any(|list| list.revokes(certificate, issuer)) {
            return Err(ChainError::Revoked);
        }
        self.check_usable(certificate)?;
        let rights = &issuer.extensions;
        if !rights.is_ca
            || rights.may_not_sign_certificates
            || rights.path_len.is_some_and(|most| depth > most)
        {
            return Err(ChainError::NotAnIssuer(issuer.subject.to_string()));
        }
        if is_root {
            return self.check_usable(issuer);
        }
        if depth >= MAX_INTERMEDIATES {
            return Err(ChainError::TooLong);
        }
        self.find_root_above(issuer, depth + 1)
    }

    fn check_usable(&self, certificate: &Certificate) -> Result<(), ChainError> {
        if !certificate.validity().is_some_and(|validity| validity.contains(&self.now)) {
            return Err(ChainError::OutOfDate);
        }
        if certificate.extensions.not_for_eks {
            return Err(ChainError::OtherPurpose);
        }
        if certificate.extensions.not_understood {
            return Err(ChainError::UnsupportedExtension);
        }
        Ok(())
    }
}

/// Why an EK certificate does not lead to a trusted root.
#[derive(Clone, Debug, Eq, PartialEq, thiserror::Error)]
pub enum ChainError {
    #[error("the certificate of the issuer {0:?} is missing")]
    UnknownIssuer(String),
    #[error("a signature is not its issuer's")]
    BadSignature,
    #[error("a signature's algorithm is unsupported, as SHA-1 is, or is not its issuer's")]
    UnsupportedAlgorithm,
    #[error("{0:?} may not issue the certificates below it")]
    NotAnIssuer(String),
    #[error("its manufacturer has revoked a certificate")]
    Revoked,
    #[error("a certificate has expired or is not yet valid")]
    OutOfDate,
    #[error("a certificate is not meant for endorsement keys")]
    OtherPurpose,
    #[error("a certificate has name constraints or an unknown critical extension")]
    UnsupportedExtension,
    #[error("no root within {MAX_INTERMEDIATES} intermediates and {MAX_SIGNATURES} signatures")]
    TooLong,
}
