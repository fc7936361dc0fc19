//! The ledger's file, which all of a user's jobs and commands share.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use authkey_trust::ledger::Ledger;

use super::{Error, Home, home};

/// How long a routine change waits for the lock.
pub(super) const LOCK_PATIENCE: Duration = Duration::from_secs(3);

/// The ledger of one state folder. Readers take no lock, since the file is replaced whole.
#[derive(Clone, Debug)]
pub struct Store {
    pub(super) home: Home,
    path: PathBuf,
}

impl Store {
    /// The ledger in `home`, which is empty until its first change.
    pub fn new(home: &Home) -> Self {
        Self { home: home.clone(), path: home.path().join("ledger") }
    }

    pub(super) fn folder(&self) -> &Path {
        self.home.path()
    }

    /// The ledger as it is now.
    pub fn read(&self) -> Result<Ledger, Error> {
        self.decode(self.read_bytes()?.as_deref())
    }

    /// Opens the file by name each time, which is what makes NFS look at the server again.
    pub(super) fn read_bytes(&self) -> Result<Option<Vec<u8>>, Error> {
        // One byte too many shows that it is too long.
        let read = || home::read(&self.path, Ledger::MAX_LEN + 1);
        if let Some(bytes) = read()? {
            return Ok(Some(bytes));
        }
        // NFS remembers that a name was missing until it looks at the folder, as opening that does.
        drop(File::open(self.folder()));
        read()
    }

    pub(super) fn decode(&self, bytes: Option<&[u8]>) -> Result<Ledger, Error> {
        let ledger = bytes.map(Ledger::from_bytes).transpose();
        Ok(ledger.map_err(|error| Error::Ledger(self.path.clone(), error))?.unwrap_or_default())
    }

    /// Stores what `change` makes of the ledger, unless it fails. Nobody else changes it meanwhile.
    pub(super) fn update<T>(
        &self,
        patience: Duration,
        now: SystemTime,
        change: impl FnOnce(&mut Ledger) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let _lock = home::lock(&self.path.with_extension("lock"), patience)?;
        let mut ledger = self.read_or_create()?;
        ledger.prune(now);
        let outcome = change(&mut ledger)?;
        // Published first, so that whoever sees the change finds the time by which it was made.
        self.home.clock().publish(&self.home.shared_clock());
        home::replace(&self.path, &encode(&ledger)?)?;
        Ok(outcome)
    }

    /// A ledger that only seems to be missing must not be replaced. Creating a file asks the
    /// server, and leaves one that is there alone.
    fn read_or_create(&self) -> Result<Ledger, Error> {
        let mut bytes = self.read_bytes()?;
        if bytes.is_none() {
            home::create(&self.path, &encode(&Ledger::default())?)?;
            bytes = self.read_bytes()?;
        }
        let missing = || Error::Io(self.path.clone(), io::ErrorKind::NotFound.into());
        self.decode(Some(&bytes.ok_or_else(missing)?))
    }
}

fn encode(ledger: &Ledger) -> Result<Vec<u8>, Error> {
    Ok(ledger.to_bytes().map_err(authkey_trust::Error::from)?)
}
