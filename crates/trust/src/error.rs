//! Failures to make or load a key, certificate or grant.

use authkey_proto::FormatError;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Format(#[from] FormatError),
    #[error("a node certificate lists at most {1} addresses, not {0}; list only the fabric's")]
    TooManyAddresses(usize, usize),
    #[error("the TPM doesn't hold the authority's key: it was cleared or replaced")]
    OtherKey,
    #[error("a key in a TPM can't be written out")]
    NotExportable,
    #[error("the cryptographic library could not make a key or a signature")]
    Crypto(#[from] aws_lc_rs::error::Unspecified),
    #[error("could not make a certificate: {0}")]
    Certificate(#[from] rcgen::Error),
    #[error("could not set up TLS: {0}")]
    Tls(#[from] rustls::Error),
}
