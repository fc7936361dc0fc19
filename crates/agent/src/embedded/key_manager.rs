//! Carries out a user's requests about keys and jobs, and audits them.

use std::io;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use authkey_audit::{AuditFile, Origin, Record};
use authkey_io::host;
use authkey_proto::Clock;
use authkey_proto::shared::{KeyError, KeyRequest, KeyResponse, SharedKey};

use super::store::{LOCK_TIMEOUT, Urgency};
use super::{Error, PolicyStore};

/// The embedded authority, as one job or one command deals with it.
#[derive(Debug)]
pub struct KeyManager {
    pub store: PolicyStore,
    /// Who asks. A job that is named here joins each key that it creates, and can change no other.
    pub origin: Origin,
    /// Without an audit file, rights can only be listed and taken away.
    pub audit: Option<Arc<AuditFile>>,
}

impl KeyManager {
    /// Answers `request`, which was made when the wall clock showed `wall`. A change is on disk
    /// when this returns.
    pub fn ask(&self, request: KeyRequest, wall: SystemTime) -> Result<KeyResponse, KeyError> {
        Ok(self.apply(request, self.store.home.clock().at_wall(wall))?)
    }

    /// Here `now` is the time by the state folder's clock.
    pub(super) fn apply(&self, request: KeyRequest, now: SystemTime) -> Result<KeyResponse, Error> {
        let clock = &**self.store.home.clock();
        let is_revocation = match request {
            KeyRequest::Next(after) => {
                return Ok(self.store.read()?.list(self.origin.uid, after, clock));
            }
            KeyRequest::Create(_) | KeyRequest::Allow(..) | KeyRequest::ReinstateJob(_) => false,
            KeyRequest::Revoke(..) | KeyRequest::RevokeJob(..) => true,
        };
        let urgency =
            if is_revocation { Urgency::Revocation } else { Urgency::Routine(LOCK_TIMEOUT) };
        let new_key = SharedKey::new(host::random().map_err(Error::System)?);
        let asked = Instant::now();
        let change = self.store.update(urgency, now, |policy| {
            // The wait for the lock must not use up a short revocation.
            let now = if is_revocation { now + asked.elapsed() } else { now };
            let mut change = policy.apply(&self.origin, request, new_key, now, clock)?;
            if change.adds_rights {
                for record in change.records.drain(..) {
                    self.audit(record).map_err(Error::Audit)?;
                }
            }
            Ok(change)
        })?;
        // A right is taken away even if that can't be recorded.
        for record in change.records {
            let _ = self.audit(record);
        }
        Ok(change.response)
    }

    fn audit(&self, record: Record) -> io::Result<()> {
        self.audit.as_ref().ok_or(io::ErrorKind::NotFound)?.write(record)
    }
}

impl From<Error> for KeyError {
    fn from(error: Error) -> Self {
        match error {
            Error::Key(error) => error,
            other => Self::Unavailable(other.to_string()),
        }
    }
}
