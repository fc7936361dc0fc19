//! The state folder, which several hosts may share.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use authkey_cluster::SteadyClock;
use authkey_io::file::{self, Access};
use authkey_io::file_lock::{self, FileLock};
use authkey_proto::{FormatError, NodeName};
use authkey_trust::SigningAuthority;

use super::Error;

/// More than any stored secret's format allows.
const MAX_FILE_LEN: usize = 4096;

/// A state folder that only its user can change.
#[derive(Clone, Debug)]
pub struct Home {
    path: PathBuf,
    /// Opened at its first use.
    pub(super) clock: Arc<OnceLock<Arc<SteadyClock>>>,
}

impl Home {
    /// Opens the folder at `path`, creating it for this user alone.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let path = std::path::absolute(path).map_err(Error::at(path))?;
        private_folder(path).map(|path| Self { path, clock: Arc::default() })
    }

    /// The folder.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The folder's authority, which the first caller on any host creates.
    pub fn authority(&self) -> Result<SigningAuthority, Error> {
        let path = self.path.join("authority");
        if let Some(authority) = load(&path, SigningAuthority::from_bytes)? {
            return Ok(authority);
        }
        create(&path, &SigningAuthority::generate(SystemTime::now())?.to_bytes()?)?;
        // Whoever won the race to create it, the file is the authority.
        load(&path, SigningAuthority::from_bytes)?
            .ok_or(Error::Io(path, io::ErrorKind::NotFound.into()))
    }

    /// The folder for audit files that have no other place.
    pub fn audit_folder(&self) -> Result<PathBuf, Error> {
        private_folder(self.path.join("audit"))
    }

    pub(super) fn node_folder(&self, name: &NodeName) -> Result<PathBuf, Error> {
        private_folder(private_folder(self.path.join("nodes"))?.join(name.as_str()))
    }
}

/// Decodes the secret file at `path`, if there is one.
pub(super) fn load<T>(
    path: &Path,
    decode: impl FnOnce(&[u8]) -> Result<T, FormatError>,
) -> Result<Option<T>, Error> {
    let Some(bytes) = file::read_optional(path, Access::Private, MAX_FILE_LEN)? else {
        return Ok(None);
    };
    decode(&bytes).map(Some).map_err(|error| Error::Unreadable(path.into(), error))
}

/// Makes a secret file appear whole at `path`, unless one is there already.
pub(super) fn create(path: &Path, contents: &[u8]) -> Result<(), Error> {
    match file::create(path, contents) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        created => created.map_err(Error::at(path)),
    }
}

/// Takes the lock at `path`.
pub(super) fn lock(path: &Path, timeout: Duration) -> Result<FileLock, Error> {
    let lock = file_lock::open(path).and_then(|file| FileLock::exclusive(file, timeout));
    lock.map_err(Error::at(path))?.ok_or_else(|| Error::Busy(path.into()))
}

fn private_folder(path: PathBuf) -> Result<PathBuf, Error> {
    file::create_folder(&path, Access::OwnerWrites)?;
    Ok(path)
}
