//! Which endorsement keys a site trusts.

use std::time::SystemTime;

use rustls::pki_types::CertificateDer;

use super::endorsement::EndorsementKey;
use super::files::split;
use super::x509::{Certificate, ChainError, RevocationList, check_chain};
use super::{EnrolError, Request};
use crate::Fingerprint;

const MAX_FILE_MIB: usize = 8;
const MAX_CERTIFICATES: usize = 4096;
const MAX_ISSUERS_OF_NODE: usize = 16;

/// Which TPMs may enrol.
#[derive(Clone, Debug)]
pub enum EkPolicy {
    /// Those with an EK certificate from one of these manufacturers.
    Certified {
        roots: Vec<CertificateDer<'static>>,
        /// Certificates that may link an EK certificate to a root.
        intermediates: Vec<CertificateDer<'static>>,
        revocation_lists: Vec<RevocationList>,
    },
    /// The one with this endorsement key. Its certificate, if any, is ignored.
    Pinned(Fingerprint),
}

impl EkPolicy {
    /// Trusts the manufacturers in these files, each a name and its contents in PEM or DER.
    ///
    /// Self-issued certificates become roots, and the others intermediates. Revocation lists may be among them.
    pub fn from_files<'a>(
        files: impl IntoIterator<Item = (&'a str, &'a [u8])>,
    ) -> Result<Self, BadManufacturer> {
        let (mut roots, mut intermediates, mut revocation_lists) =
            (Vec::new(), Vec::new(), Vec::new());
        for (name, contents) in files {
            let bad = |problem| BadManufacturer { file: name.into(), problem };
            if contents.len() > MAX_FILE_MIB << 20 {
                return Err(bad(Problem::TooLarge));
            }
            for der in split(contents).ok_or_else(|| bad(Problem::Unreadable))? {
                if let Some((list, rest)) = RevocationList::parse(&der)
                    && is_padding(rest)
                {
                    revocation_lists.push(list);
                    continue;
                }
                let certificate = Certificate::parse(&der)
                    .filter(|found| is_padding(&der[found.encoded.len()..]))
                    .ok_or_else(|| bad(Problem::Unreadable))?;
                if roots.len() + intermediates.len() == MAX_CERTIFICATES {
                    return Err(bad(Problem::TooMany));
                }
                let list =
                    if certificate.is_self_issued() { &mut roots } else { &mut intermediates };
                list.push(certificate.encoded.to_vec().into());
            }
        }
        // Bundles overlap, and each copy would cost the search for a chain a signature.
        for list in [&mut roots, &mut intermediates] {
            list.sort_unstable_by(|a: &CertificateDer, b| a[..].cmp(b));
            list.dedup();
        }
        Ok(Self::Certified { roots, intermediates, revocation_lists })
    }

    /// Checks that the endorsement key in `request` is a trusted one.
    ///
    /// Anyone can copy such a key: only [`PendingEnrolment::finish`](super::PendingEnrolment::finish) shows that
    /// the sender has its TPM.
    pub fn check(&self, request: &Request, now: SystemTime) -> Result<(), EnrolError> {
        let ek = EndorsementKey::parse(&request.ek_public)?;
        match self {
            Self::Pinned(pin) if *pin == ek.fingerprint() => Ok(()),
            Self::Pinned(_) => Err(EnrolError::EkNotPinned(ek.fingerprint())),
            Self::Certified { roots, .. } if roots.is_empty() => Err(EnrolError::NoManufacturers),
            Self::Certified { roots, intermediates, revocation_lists } => {
                let stored = request.ek_certificate.as_deref().filter(|nv| !is_padding(nv));
                let certificate = Certificate::from_nv(stored.ok_or(EnrolError::NoEkCertificate)?)
                    .ok_or(EnrolError::UnreadableEkCertificate)?;
                if !ek.matches(&certificate.key) {
                    return Err(EnrolError::CertificateForAnotherEk);
                }
                let all =
                    intermediates.iter().map(|der| &der[..]).chain(issuers(&request.ek_issuers));
                check_chain(&certificate, all, roots, revocation_lists, now).map_err(
                    |why| match why {
                        ChainError::Revoked => EnrolError::RevokedEkCertificate,
                        _ => EnrolError::UntrustedEkCertificate(why),
                    },
                )
            }
        }
    }
}

/// The intermediates that a node has sent. It has no say in which roots are trusted.
fn issuers(mut rest: &[u8]) -> impl Iterator<Item = &[u8]> {
    let next = move || {
        // An NV index may be longer than its certificates.
        let start = rest.iter().position(|byte| !is_padding(&[*byte]))?;
        let certificate = Certificate::parse(&rest[start..])?;
        rest = &rest[start + certificate.encoded.len()..];
        Some(certificate)
    };
    let all = std::iter::from_fn(next).take(MAX_ISSUERS_OF_NODE);
    all.filter(|certificate| !certificate.is_self_issued()).map(|certificate| certificate.encoded)
}

fn is_padding(bytes: &[u8]) -> bool {
    bytes.iter().all(|byte| matches!(byte, 0 | 0xff) || byte.is_ascii_whitespace())
}

/// A file of manufacturers' certificates can't be used.
#[derive(Clone, Debug, Eq, PartialEq, thiserror::Error)]
#[error("{file}: {problem}")]
pub struct BadManufacturer {
    file: String,
    problem: Problem,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq, thiserror::Error)]
enum Problem {
    #[error(
        "not whole X.509 certificates of at most {} bytes, or revocation lists, in PEM or (one alone) in DER; \
         fetch the file again or remove it",
        Certificate::MAX_LEN
    )]
    Unreadable,
    #[error("larger than {MAX_FILE_MIB} MiB; keep only the certificates of this site's TPMs")]
    TooLarge,
    #[error(
        "more than {MAX_CERTIFICATES} certificates in all; keep only those of this site's TPMs"
    )]
    TooMany,
}
