//! Carries out a user's requests about keys and jobs, and audits them.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use authkey_audit::{AuditFile, Origin, Record};
use authkey_io::host;
use authkey_proto::Clock;
use authkey_proto::shared::{KeyError, KeyRequest, KeyResponse, SharedKey};

use super::store::LOCK_PATIENCE;
use super::{Error, PolicyStore};

/// How long a revocation waits for the lock. Whoever asks through an agent waits 30 s.
const REVOCATION_PATIENCE: Duration = Duration::from_secs(25);

/// The embedded authority, as one job or one command deals with it.
#[derive(Debug)]
pub struct KeyManager {
    /// The ledger.
    pub store: PolicyStore,
    /// Who asks. A job named here is put on the list of each key that it creates, and can
    /// change no other.
    pub origin: Origin,
    /// Where the changes are recorded. Without it, rights can only be listed and taken away.
    pub audit: Option<Arc<AuditFile>>,
}

impl KeyManager {
    /// Answers `request`, which was made when the wall clock showed `wall`. A change is on disk
    /// when this returns.
    pub fn ask(&self, request: KeyRequest, wall: SystemTime) -> Result<KeyResponse, KeyError> {
        self.ask_at(request, self.store.home.clock().at_wall(wall))
    }

    /// The same for a caller that has the folder's time.
    pub(super) fn ask_at(
        &self,
        request: KeyRequest,
        now: SystemTime,
    ) -> Result<KeyResponse, KeyError> {
        self.answer(request, now).map_err(|error| match error {
            Error::Key(error) => error,
            other => KeyError::Unavailable(other.to_string()),
        })
    }

    fn answer(&self, request: KeyRequest, now: SystemTime) -> Result<KeyResponse, Error> {
        let clock = &**self.store.home.clock();
        let patience = match request {
            KeyRequest::Next(after) => {
                return Ok(self.store.read()?.list(self.origin.uid, after, clock));
            }
            KeyRequest::Create(_) | KeyRequest::Allow(..) => LOCK_PATIENCE,
            KeyRequest::Revoke(..) | KeyRequest::RevokeJob(..) => REVOCATION_PATIENCE,
        };
        let (fresh, asked) =
            (SharedKey::new(host::random().map_err(Error::System)?), Instant::now());
        let change = self.store.update(patience, now, |policy| {
            // The wait for the lock could use up a short revocation.
            let now = if patience == REVOCATION_PATIENCE { now + asked.elapsed() } else { now };
            let mut change = policy.apply(&self.origin, request, fresh, now, clock)?;
            if change.adds_rights {
                change.records.drain(..).try_for_each(|it| self.write(it)).map_err(Error::Audit)?;
            }
            Ok(change)
        })?;
        change.records.into_iter().for_each(|record| drop(self.write(record)));
        Ok(change.response)
    }

    fn write(&self, record: Record) -> io::Result<()> {
        self.audit.as_ref().ok_or(io::ErrorKind::NotFound)?.write(record)
    }
}
