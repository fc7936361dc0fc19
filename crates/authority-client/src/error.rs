use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

use authkey_cluster::wire::Refusal;
use authkey_io::file::FileError;
use authkey_proto::{BadNodeName, DenyReason};

use crate::connection::CallError;

/// Why an agent or an enforcer could not start, or could not enrol.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "no authority is configured; set `authority` under [cluster] in {}",
        authkey_io::site::PATH
    )]
    NoAuthority,
    #[error("this host's name is unusable: {0}; set `name` under [agent]")]
    Name(#[from] BadNodeName),
    #[error(transparent)]
    File(#[from] FileError),
    #[error("another agent or enforcer is using {0:?}; stop it first")]
    Running(PathBuf),
    #[error("cannot serve metrics on {0}: {1}; change `metrics` under [agent]")]
    Metrics(SocketAddr, #[source] io::Error),
    /// The TPM failed, or the authority refused or could not be asked.
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("cannot start the agent: {0}; check the limits on open files and processes")]
    System(#[from] io::Error),
}

impl From<CallError> for Error {
    fn from(error: CallError) -> Self {
        Self::Refused(error.into())
    }
}

/// A service that tries again keeps the error as the reason why it is offline.
impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        match error {
            Error::Refused(why) => why,
            other => Self::new(DenyReason::NotAdmitted, other),
        }
    }
}
