//! Why a service could not start or enrol.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

use authkey_cluster::wire::Refusal;
use authkey_io::file::FileError;
use authkey_proto::{BadNodeName, DenyReason};

/// Why an agent or an enforcer could not start, or could not enrol.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The configuration lacks the authority's address.
    #[error(
        "no authority is configured; set `authority` under [cluster] in {}",
        authkey_io::site::PATH
    )]
    NoAuthority,
    /// The host's name can't name a node.
    #[error("this host's name is unusable: {0}; set `name` under [agent]")]
    Name(#[from] BadNodeName),
    /// A file is unusable.
    #[error(transparent)]
    File(#[from] FileError),
    /// Another process has the state or the socket.
    #[error("another agent or enforcer is using {0:?}; stop it first")]
    Running(PathBuf),
    /// The port for metrics could not be opened.
    #[error("cannot serve metrics on {0}: {1}; change `metrics` under [agent]")]
    Metrics(SocketAddr, #[source] io::Error),
    /// The TPM failed, or the authority refused or could not be asked.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The system refused a thread or a descriptor.
    #[error("cannot start the agent: {0}; check the limits on open files and processes")]
    System(#[from] io::Error),
}

/// For a service that tries again.
impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        match error {
            Error::Refused(why) => why,
            other => Self::new(DenyReason::NotAdmitted, other),
        }
    }
}
