use std::io;
use std::path::{Path, PathBuf};

use authkey_io::file::{Fault, FileError};
use authkey_policy::TooManyRuns;
use authkey_proto::shared::KeyError;
use authkey_proto::{BadNodeName, DenyReason, FormatError, JobId};
use authkey_trust::CredentialError;
use authkey_trust::enrol::EnrolError;

/// Why embedded mode failed. Each message holds its cause and a remedy.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use {0:?}: {1}; mend that, or set AUTHKEY_HOME to another folder")]
    Io(PathBuf, #[source] io::Error),
    #[error(
        "the disk of {0:?} is full: {1}; make room on it, or set AUTHKEY_HOME to another folder"
    )]
    DiskFull(PathBuf, #[source] io::Error),
    #[error("{0:?} belongs to another user (uid {1}); set AUTHKEY_HOME to a folder of your own")]
    Foreign(PathBuf, u32),
    #[error(
        "other users have access to {0:?} (mode {1:03o}); \
         run `chmod go=` on it, or remove it if they may have used that"
    )]
    Exposed(PathBuf, u32),
    #[error("cannot read {0:?}: {1}; to start afresh, remove that file")]
    Unreadable(PathBuf, #[source] FormatError),
    #[error(
        "cannot read {0:?}: {1}; restore that file, or remove it, \
         which ends every shared key and lifts every job's revocation"
    )]
    DamagedLedger(PathBuf, #[source] FormatError),
    #[error(transparent)]
    Key(#[from] KeyError),
    #[error(transparent)]
    Runs(#[from] TooManyRuns),
    #[error("job {0} may not start: {1}; {remedy}", remedy = .1.remedy())]
    Denied(JobId, DenyReason),
    #[error("another authkey still holds {0:?}; resume or end that process")]
    Busy(PathBuf),
    #[error(
        "the TPM is not the one enrolled in {0:?}: it was cleared or replaced, or that file \
         came from another host; if you expected that, remove the file to enrol again"
    )]
    TpmChanged(PathBuf),
    #[error("a grant lasts 1 second to 24 hours; name a lifetime in that range")]
    GrantLifetime,
    #[error("the system refused a thread or random bytes: {0}; check the limit on processes")]
    System(#[source] io::Error),
    #[error("cannot list this host's addresses: {0}")]
    Addresses(#[source] io::Error),
    #[error("cannot write the audit trail: {0}; make room for it, or name another file")]
    Audit(#[source] io::Error),
    #[error("this host's name is unusable: {0}")]
    NodeName(#[from] BadNodeName),
    #[error("cannot enrol the TPM: {0}")]
    Enrol(#[from] EnrolError),
    #[error("{0}. To do without that TPM, pass `--tpm software`")]
    Device(authkey_tpm::Error),
    #[error("{0}. `--tpm software` fails too: {1}")]
    NeitherTpm(String, Box<Self>),
    #[error(transparent)]
    Tpm(#[from] authkey_tpm::Error),
    #[error(transparent)]
    Trust(#[from] authkey_trust::Error),
    #[error(transparent)]
    Agent(#[from] crate::Error),
}

impl Error {
    pub(super) fn at(path: &Path) -> impl Fn(io::Error) -> Self {
        |error| FileError::at(path)(error).into()
    }
}

impl From<CredentialError<authkey_tpm::Error>> for Error {
    fn from(error: CredentialError<authkey_tpm::Error>) -> Self {
        match error {
            CredentialError::Signer(error) => error.into(),
            CredentialError::Other(error) => error.into(),
        }
    }
}

impl From<FileError> for Error {
    fn from(error: FileError) -> Self {
        let is_disk_full = error.is_disk_full();
        let FileError { path, fault } = error;
        match fault {
            Fault::Io(error) if is_disk_full => Self::DiskFull(path, error),
            Fault::Io(error) => Self::Io(path, error),
            Fault::Foreign(uid) => Self::Foreign(path, uid),
            Fault::Exposed(mode) => Self::Exposed(path, mode),
            Fault::TooLong(max_len) => {
                Self::Unreadable(path, FormatError::TooLong { name: "file", max_len })
            }
            Fault::NotAFile => Self::Io(path, io::Error::other(fault)),
        }
    }
}
