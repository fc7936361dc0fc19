//! The ledger's file, which all of a user's jobs and commands share.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use authkey_io::file::{self, Access, Fault, FileError};
use authkey_policy::Policy;
use authkey_proto::FormatError;

use super::{Error, Home, home};

/// How long a routine change waits for the lock.
pub(super) const LOCK_PATIENCE: Duration = Duration::from_secs(3);

/// The ledger of one state folder. Readers take no lock, since the file is replaced whole.
#[derive(Clone, Debug)]
pub struct PolicyStore {
    pub(super) home: Home,
    path: PathBuf,
}

impl PolicyStore {
    /// The ledger in `home`, which is empty until its first change.
    pub fn new(home: &Home) -> Self {
        Self { home: home.clone(), path: home.path().join("ledger") }
    }

    pub(super) fn folder(&self) -> &Path {
        self.home.path()
    }

    /// The ledger as it is now.
    pub fn read(&self) -> Result<Policy, Error> {
        self.decode(self.read_bytes()?.as_deref())
    }

    /// Opens the file by name each time, which is what makes NFS look at the server again.
    pub(super) fn read_bytes(&self) -> Result<Option<Vec<u8>>, Error> {
        let read = || match file::read_optional(&self.path, Access::Private, Policy::MAX_LEN) {
            Ok(bytes) => Ok(bytes.map(|bytes| bytes.to_vec())),
            Err(FileError { path, fault: Fault::TooLong(max_len) }) => {
                Err(Error::Policy(path, FormatError::TooLong { name: "ledger", max_len }))
            }
            Err(error) => Err(error.into()),
        };
        if let Some(bytes) = read()? {
            return Ok(Some(bytes));
        }
        // NFS remembers that a name was missing until it looks at the folder, as opening that does.
        drop(File::open(self.folder()));
        read()
    }

    pub(super) fn decode(&self, bytes: Option<&[u8]>) -> Result<Policy, Error> {
        let policy = bytes.map(Policy::from_bytes).transpose();
        Ok(policy.map_err(|error| Error::Policy(self.path.clone(), error))?.unwrap_or_default())
    }

    /// Stores what `change` makes of the ledger, unless it fails. Nobody else changes it meanwhile.
    pub(super) fn update<T>(
        &self,
        patience: Duration,
        now: SystemTime,
        change: impl FnOnce(&mut Policy) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let _lock = home::lock(&self.path.with_extension("lock"), patience)?;
        let mut policy = self.read_or_create()?;
        policy.prune(now);
        let outcome = change(&mut policy)?;
        // Published first, so that whoever sees the change finds the time by which it was made.
        self.home.clock().publish(&self.home.shared_clock());
        file::replace_shared(&self.path, &encode(&policy)?)?;
        Ok(outcome)
    }

    /// A ledger that only seems to be missing must not be replaced. Creating a file asks the
    /// server, and leaves one that is there alone.
    fn read_or_create(&self) -> Result<Policy, Error> {
        let mut bytes = self.read_bytes()?;
        if bytes.is_none() {
            home::create(&self.path, &encode(&Policy::default())?)?;
            bytes = self.read_bytes()?;
        }
        let missing = || Error::Io(self.path.clone(), io::ErrorKind::NotFound.into());
        self.decode(Some(&bytes.ok_or_else(missing)?))
    }
}

fn encode(policy: &Policy) -> Result<Vec<u8>, Error> {
    Ok(policy.to_bytes().map_err(authkey_trust::Error::from)?)
}
