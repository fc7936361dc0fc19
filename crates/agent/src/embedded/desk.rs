//! Carries out a user's requests about keys and jobs, and audits them.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use authkey_io::{AuditLog, host};
use authkey_proto::JobId;
use authkey_proto::audit::{Event, Origin, Record};
use authkey_proto::shared::{KeyError, KeyRequest, KeyResponse, Member, SharedKey};
use authkey_trust::ledger::{Ledger, Manager};

use super::store::LOCK_PATIENCE;
use super::{Error, Store};

/// How long a revocation waits for the lock. Whoever asks through an agent waits 30 s.
const REVOCATION_PATIENCE: Duration = Duration::from_secs(25);

/// The embedded authority, as one job or one command deals with it.
#[derive(Debug)]
pub struct Desk {
    /// The ledger.
    pub store: Store,
    /// Who asks. A job named here is put on the list of each key that it creates, and can
    /// change no other.
    pub origin: Origin,
    /// Where the changes are recorded. Without it, rights can only be listed and taken away.
    pub audit: Option<Arc<AuditLog>>,
}

impl Desk {
    /// Answers `request`. A change is on disk when this returns.
    pub fn ask(&self, request: KeyRequest, now: SystemTime) -> Result<KeyResponse, KeyError> {
        self.answer(request, now).map_err(|error| match error {
            Error::Key(error) => error,
            other => KeyError::Unavailable(other.to_string()),
        })
    }

    fn answer(&self, request: KeyRequest, now: SystemTime) -> Result<KeyResponse, Error> {
        let by = &Manager { uid: self.origin.uid, job: self.origin.job.clone() };
        let record = |event, key: Option<&SharedKey>| Record {
            key_id: key.map(SharedKey::id),
            ..Record::new(now, event, &self.origin)
        };
        let allow = |ledger: &mut Ledger, key: &SharedKey, member: Member, lifetime| {
            let until = ledger.allow(by, key, member.clone(), lifetime, now)?;
            Ok::<_, KeyError>(record(Event::KeyAllow, Some(key)).with_member(&member).until(until))
        };
        match request {
            KeyRequest::Next(after) => {
                return Ok(KeyResponse::Next(self.store.read()?.next(by.uid, after, now)));
            }
            KeyRequest::Create(lifetime) => {
                let key = SharedKey::new(host::random().map_err(Error::System)?);
                self.give(now, |ledger| {
                    let ends = ledger.create(by, key, lifetime, now)?;
                    let mut records = vec![record(Event::KeyCreate, Some(&key)).until(ends)];
                    if let Some(job) = self.origin.job.clone() {
                        records.push(allow(ledger, &key, Member::Job(job), None)?);
                    }
                    Ok(records)
                })?;
                return Ok(KeyResponse::Created(key));
            }
            KeyRequest::Allow(key, member, lifetime) => {
                self.give(now, |ledger| Ok(vec![allow(ledger, &key, member, lifetime)?]))
            }
            KeyRequest::Revoke(key, Some(member)) => self.take(now, |ledger, now| {
                ledger.shut_out(by, &key, member.clone(), now)?;
                Ok(record(Event::KeyRevoke, Some(&key)).with_member(&member))
            }),
            KeyRequest::Revoke(key, None) => self.take(now, |ledger, now| {
                ledger.revoke(by, &key, now)?;
                Ok(record(Event::KeyRevoke, Some(&key)))
            }),
            KeyRequest::RevokeJob(job, lifetime) => return self.revoke_job(job, lifetime, now),
        }
        .map(|()| KeyResponse::Done)
    }

    fn revoke_job(
        &self,
        job: JobId,
        lifetime: Duration,
        now: SystemTime,
    ) -> Result<KeyResponse, Error> {
        let (uid, mut response) = (self.origin.uid, KeyResponse::NotRunning);
        self.take(now, |ledger, now| {
            // A new revocation replaces the old one, so it could also lift it.
            let barred = |ours: &JobId| *ours != job || ledger.is_revoked(uid, &job, now);
            if self.origin.job.as_ref().is_some_and(barred) {
                return Err(Error::NotOurJob);
            }
            if ledger.running(now).any(|run| (run.uid, &run.job) == (uid, &job)) {
                response = KeyResponse::Done;
            }
            let until = ledger.revoke_job(uid, job.clone(), lifetime, now)?;
            let record = Record::new(now, Event::JobRevoke, &self.origin);
            Ok(record.with_member(&Member::Job(job)).until(until))
        })?;
        Ok(response)
    }

    /// Gives a right, but only once that is on record.
    fn give(
        &self,
        now: SystemTime,
        change: impl FnOnce(&mut Ledger) -> Result<Vec<Record>, KeyError>,
    ) -> Result<(), Error> {
        self.store.update(LOCK_PATIENCE, now, |ledger| {
            let mut records = change(ledger)?.into_iter();
            records.try_for_each(|record| self.write(record)).map_err(Error::Audit)
        })
    }

    /// Takes a right away, which stands even if it can't be recorded. `change` is told the time
    /// after the wait for the lock, which could use up a short revocation.
    fn take(
        &self,
        now: SystemTime,
        change: impl FnOnce(&mut Ledger, SystemTime) -> Result<Record, Error>,
    ) -> Result<(), Error> {
        let asked = Instant::now();
        let change = |ledger: &mut Ledger| change(ledger, now + asked.elapsed());
        let _ = self.write(self.store.update(REVOCATION_PATIENCE, now, change)?);
        Ok(())
    }

    fn write(&self, record: Record) -> io::Result<()> {
        self.audit.as_ref().ok_or(io::ErrorKind::NotFound)?.write(record)
    }
}
