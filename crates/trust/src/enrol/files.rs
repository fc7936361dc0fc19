//! Files of certificates and revocation lists, as manufacturers publish them.

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer};

use super::x509::Certificate;

const CERTIFICATE_START: &str = "-----BEGIN CERTIFICATE-----";
const LIST_START: &str = "-----BEGIN X509 CRL-----";

/// An EK certificate that is not in its TPM, and any of its issuers' that came with it.
#[derive(Clone, Debug)]
pub struct EkCertificateFile {
    pub certificate: Vec<u8>,
    pub issuers: Vec<u8>,
    /// The length of its key's uncompressed point, or `None` for an RSA key.
    pub point_len: Option<usize>,
}

impl EkCertificateFile {
    /// The EK certificate comes first, in PEM or DER.
    pub fn parse(contents: &[u8]) -> Option<Self> {
        let all = split(contents)?.concat();
        let first = Certificate::parse(&all)?;
        let (certificate, issuers) = all.split_at(first.encoded.len());
        Some(Self {
            certificate: certificate.into(),
            issuers: issuers.into(),
            point_len: first.key.point_len(),
        })
    }
}

/// What a file holds in PEM, wherever on a line that starts, or else the file itself.
pub(super) fn split(contents: &[u8]) -> Option<Vec<Vec<u8>>> {
    let text = authkey_proto::text::decode(contents).text;
    let mut all = decode::<CertificateDer>(&text, CERTIFICATE_START)?;
    all.extend(decode::<CertificateRevocationListDer>(&text, LIST_START)?);
    Some(if all.is_empty() { vec![contents.into()] } else { all })
}

fn decode<T: PemObject + AsRef<[u8]>>(text: &str, start: &str) -> Option<Vec<Vec<u8>>> {
    let decode = |block| T::from_pem_slice(format!("{start}{block}").as_bytes()).ok();
    text.split(start).skip(1).map(|block| Some(decode(block)?.as_ref().into())).collect()
}
