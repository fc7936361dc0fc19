//! Changes the ledger, which all of a user's jobs and commands share.

use std::io;
use std::time::{Duration, SystemTime};

use authkey_io::{file, file_spare};
use authkey_policy::Policy;

use super::{Error, Home, home, ledger};

/// How long a routine change waits for the ledger's lock.
pub(super) const LOCK_TIMEOUT: Duration = Duration::from_secs(3);
/// This is a little less than the 30 s for which a process waits for its agent's answer.
const REVOCATION_LOCK_TIMEOUT: Duration = Duration::from_secs(25);

#[derive(Clone, Copy, Debug)]
pub(super) enum Urgency {
    /// It waits so long for the lock, and fails unless the disk has room to revoke what it adds.
    Routine(Duration),
    /// It outwaits routine changes, and uses the room that they have kept.
    Revocation,
}

/// The ledger of one state folder, which is empty until its first change.
#[derive(Clone, Debug)]
pub struct PolicyStore {
    pub(super) home: Home,
}

impl PolicyStore {
    pub fn new(home: &Home) -> Self {
        Self { home: home.clone() }
    }

    pub fn read(&self) -> Result<Policy, Error> {
        ledger::read(self.home.path())
    }

    /// Stores what `change` makes of the policy, unless it fails. No other writer runs meanwhile.
    pub(super) fn update<T>(
        &self,
        urgency: Urgency,
        now: SystemTime,
        change: impl FnOnce(&mut Policy) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let path = ledger::path(self.home.path());
        let lock_timeout = match urgency {
            Urgency::Routine(timeout) => timeout,
            Urgency::Revocation => REVOCATION_LOCK_TIMEOUT,
        };
        let _lock = home::lock(&path.with_extension("lock"), lock_timeout)?;
        let mut policy = self.read_or_create()?;
        policy.prune(now);
        let outcome = change(&mut policy)?;
        // The time is published first, so that whoever sees the change also finds its time.
        self.home.clock().publish(&self.home.shared_clock_path());
        let bytes = encode(&policy)?;
        match urgency {
            Urgency::Routine(_) => {
                file_spare::reserve(&path, bytes.len())?;
                file::replace_shared(&path, &bytes)?;
            }
            Urgency::Revocation => file_spare::replace(&path, &bytes)?,
        }
        Ok(outcome)
    }

    /// A ledger that only seems to be missing must not be replaced. Creating a file asks the NFS
    /// server, and leaves an existing file alone.
    fn read_or_create(&self) -> Result<Policy, Error> {
        let folder = self.home.path();
        let mut bytes = ledger::read_bytes(folder)?;
        if bytes.is_none() {
            home::create_secret(&ledger::path(folder), &encode(&Policy::default())?)?;
            bytes = ledger::read_bytes(folder)?;
        }
        let missing = || Error::Io(ledger::path(folder), io::ErrorKind::NotFound.into());
        ledger::decode(folder, Some(&bytes.ok_or_else(missing)?))
    }
}

fn encode(policy: &Policy) -> Result<Vec<u8>, Error> {
    Ok(policy.to_bytes().map_err(authkey_trust::Error::from)?)
}
