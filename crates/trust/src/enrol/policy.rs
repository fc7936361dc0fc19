//! Which endorsement keys a site trusts.

use std::time::SystemTime;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::endorsement::EndorsementKey;
use super::x509::{Certificate, check_chain};
use super::{EnrolError, Request};
use crate::Fingerprint;

const MAX_FILE_MIB: usize = 8;
const MAX_CERTIFICATES: usize = 4096;
const PEM_START: &str = "-----BEGIN CERTIFICATE-----";

/// Which TPMs may enrol.
#[derive(Clone, Debug)]
pub enum EkPolicy {
    /// Those with an EK certificate from one of these manufacturers.
    Certified {
        roots: Vec<CertificateDer<'static>>,
        /// Certificates that may link an EK certificate to a root.
        intermediates: Vec<CertificateDer<'static>>,
    },
    /// The one with this endorsement key. Its certificate, if any, is ignored.
    Pinned(Fingerprint),
}

impl EkPolicy {
    /// Trusts the manufacturers in these files, each a name and its contents in PEM or DER.
    ///
    /// Self-issued certificates become roots, and the others intermediates.
    pub fn from_files<'a>(
        files: impl IntoIterator<Item = (&'a str, &'a [u8])>,
    ) -> Result<Self, BadManufacturer> {
        let (mut roots, mut intermediates) = (Vec::new(), Vec::new());
        for (name, contents) in files {
            let bad = |problem| BadManufacturer { file: name.into(), problem };
            if contents.len() > MAX_FILE_MIB << 20 {
                return Err(bad(Problem::TooLarge));
            }
            for der in split(contents).map_err(bad)? {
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
        Ok(Self::Certified { roots, intermediates })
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
            Self::Certified { roots, intermediates } => {
                let stored = request.ek_certificate.as_deref().filter(|nv| !is_padding(nv));
                let certificate = Certificate::from_nv(stored.ok_or(EnrolError::NoEkCertificate)?)
                    .ok_or(EnrolError::UnreadableEkCertificate)?;
                if !ek.matches(&certificate.key) {
                    return Err(EnrolError::CertificateForAnotherEk);
                }
                check_chain(&certificate, intermediates, roots, now)
                    .map_err(EnrolError::UntrustedEkCertificate)
            }
        }
    }
}

/// A file's PEM certificates, wherever on a line they start, or else the file itself.
fn split(contents: &[u8]) -> Result<Vec<CertificateDer<'_>>, Problem> {
    let text = authkey_proto::text::decode(contents).text;
    if !text.contains(PEM_START) {
        return Ok(vec![contents.into()]);
    }
    let decode = |block| CertificateDer::from_pem_slice(format!("{PEM_START}{block}").as_bytes());
    let blocks = text.split(PEM_START).skip(1);
    blocks.map(|block| decode(block).map_err(|_| Problem::Unreadable)).collect()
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
        "not whole X.509 certificates, each of at most {} bytes, in PEM or (one alone) in DER; \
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
