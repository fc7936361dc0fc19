//! Why the authority could not start, or could not carry out a request.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

use authkey_cluster::BadNodeList;
use authkey_cluster::wire::{Refusal, Response};
use authkey_io::file::FileError;
use authkey_proto::{DenyReason, FormatError};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Each message holds its cause and a remedy.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The client has no right to what it asked for.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The request or the configuration can't be carried out as it is.
    #[error("{0}")]
    Invalid(String),
    #[error(transparent)]
    NodeList(#[from] BadNodeList),
    #[error(transparent)]
    File(#[from] FileError),
    #[error("the authority's database failed: {0}; check its disk, or restore a backup")]
    Sqlite(#[from] rusqlite::Error),
    #[error("PostgreSQL failed: {0}; check that server, and `database` under [authority]")]
    Postgres(String),
    /// This instance can't serve for now.
    #[error("{0}")]
    Unavailable(String),
    #[error("the authority's database is damaged: {0}; restore a backup")]
    Damaged(#[from] FormatError),
    #[error(
        "{0} has format version {1}, which this authkey can't read; use the release that wrote it"
    )]
    Version(String, i64),
    #[error("an authority is running on {0:?}; run `systemctl stop authkey-authority` first")]
    Running(PathBuf),
    #[error("cannot listen on {0}: {1}; stop what listens there, or configure another address")]
    Listen(SocketAddr, #[source] io::Error),
    #[error("the system failed the authority: {0}; check the limits on open files and processes")]
    System(#[from] io::Error),
    #[error(transparent)]
    Tpm(#[from] authkey_tpm::Error),
    #[error("the authority could not sign: {0}; read its log")]
    Trust(#[from] authkey_trust::Error),
}

impl Error {
    /// Also logs an error that is the authority's own fault.
    pub(crate) fn into_response(self) -> Response {
        match self {
            Self::Refused(refusal) => return Response::Refused(refusal),
            Self::Invalid(_) | Self::NodeList(_) => {}
            // The state logs these, once for each outage.
            Self::Sqlite(_) | Self::Postgres(_) | Self::Unavailable(_) => {
                return Response::Unavailable(self.to_string());
            }
            _ => tracing::error!("{self}"),
        }
        Response::Failed(self.to_string())
    }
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
