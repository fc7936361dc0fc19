//! Why the authority could not start, or could not carry out a request.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

use authkey_cluster::BadNodeList;
use authkey_cluster::wire::Refusal;
use authkey_io::file::FileError;
use authkey_proto::{DenyReason, FormatError};

/// Each message holds its cause and a remedy.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The caller has no right to it.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The request or the configuration can't be carried out as it is.
    #[error("{0}")]
    Invalid(String),
    /// A list of nodes is unusable.
    #[error(transparent)]
    Hosts(#[from] BadNodeList),
    /// A file is unusable.
    #[error(transparent)]
    File(#[from] FileError),
    /// SQLite failed.
    #[error("the authority's database failed: {0}; check its disk, or restore a backup")]
    Database(#[from] rusqlite::Error),
    /// A stored record is unreadable.
    #[error("the authority's database is damaged: {0}; restore a backup")]
    Damaged(#[from] FormatError),
    /// Another release wrote the database.
    #[error(
        "{0:?} has format version {1}, which this authkey can't read; use the release that wrote it"
    )]
    Version(PathBuf, u32),
    /// Another process has the state.
    #[error("an authority is running on {0:?}; run `systemctl stop authkey-authority` first")]
    Running(PathBuf),
    /// The port could not be opened.
    #[error("cannot listen on {0}: {1}; stop what listens there, or configure another address")]
    Listen(SocketAddr, #[source] io::Error),
    /// The system refused a thread, a descriptor or randomness.
    #[error("the system failed the authority: {0}; check the limits on open files and processes")]
    System(#[from] io::Error),
    /// The TPM failed.
    #[error(transparent)]
    Tpm(#[from] authkey_tpm::Error),
    /// Something could not be signed.
    #[error("the authority could not sign: {0}; read its log")]
    Trust(#[from] authkey_trust::Error),
}

impl From<DenyReason> for Error {
    fn from(reason: DenyReason) -> Self {
        Self::Refused(reason.into())
    }
}

/// Returns [`Error::Invalid`] with a message unless a condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err($crate::Error::Invalid(format!($($message)*)));
        }
    };
}
pub(crate) use ensure;
