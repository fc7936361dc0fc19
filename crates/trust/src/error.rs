//! Failures to make or load a key, certificate or grant.

use authkey_proto::FormatError;

use crate::NodeCertificate;

/// Why something could not be issued or loaded.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Stored bytes are unreadable.
    #[error(transparent)]
    Format(#[from] FormatError),
    /// The certificate would not fit in a handshake.
    #[error(
        "a node certificate lists at most {max} addresses, not {0}; list only the fabric's",
        max = NodeCertificate::MAX_ADDRESSES
    )]
    TooManyAddresses(usize),
    /// A held key is not the root certificate's.
    #[error("the TPM doesn't hold the authority's key: it was cleared or replaced")]
    OtherKey,
    /// A held key was to be stored.
    #[error("a key in a TPM can't be written out")]
    NotExportable,
    /// The cryptographic library failed.
    #[error("the cryptographic library could not make a key or a signature")]
    Crypto(#[from] aws_lc_rs::error::Unspecified),
    /// A certificate could not be written.
    #[error("could not make a certificate: {0}")]
    Certificate(#[from] rcgen::Error),
    /// rustls refused the configuration.
    #[error("could not set up TLS: {0}")]
    Tls(#[from] rustls::Error),
}
