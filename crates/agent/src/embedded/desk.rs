//! Carries out a user's requests about keys and jobs, and audits them.

use std::sync::Arc;
use std::time::SystemTime;

use authkey_io::{AuditLog, host};
use authkey_proto::audit::{Event, Origin, Record};
use authkey_proto::shared::{KeyError, KeyRequest, KeyResponse, Member, SharedKey};
use authkey_trust::ledger::Ledger;

use super::store::LOCK_PATIENCE;
use super::{Error, Store};

/// The embedded authority, as one job or one command deals with it.
#[derive(Debug)]
pub struct Desk {
    /// The ledger.
    pub store: Store,
    /// Who asks. A job named here is put on the list of each key that it creates.
    pub origin: Origin,
    /// Where the changes are recorded.
    pub audit: Arc<AuditLog>,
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
        let uid = self.origin.uid;
        let record = |event, key: Option<&SharedKey>| Record {
            key_id: key.map(SharedKey::id),
            ..Record::new(now, event, &self.origin)
        };
        let allow = |ledger: &mut Ledger, key: &SharedKey, member: Member, lifetime| {
            let until = ledger.allow(uid, key, member.clone(), lifetime, now)?;
            Ok::<_, KeyError>(record(Event::KeyAllow, Some(key)).with_member(&member).until(until))
        };
        match request {
            KeyRequest::Next(after) => {
                return Ok(KeyResponse::Next(self.store.read()?.next(uid, after, now)));
            }
            KeyRequest::Create(lifetime) => {
                let key = SharedKey::new(host::random().map_err(Error::System)?);
                self.give(now, |ledger| {
                    let ends = ledger.create(uid, key, lifetime, now)?;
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
            KeyRequest::Revoke(key, Some(member)) => self.take(now, |ledger| {
                ledger.shut_out(uid, &key, member.clone(), now)?;
                Ok(record(Event::KeyRevoke, Some(&key)).with_member(&member))
            }),
            KeyRequest::Revoke(key, None) => self.take(now, |ledger| {
                ledger.revoke(uid, &key, now)?;
                Ok(record(Event::KeyRevoke, Some(&key)))
            }),
            KeyRequest::RevokeJob(job, lifetime) => self.take(now, |ledger| {
                let until = ledger.revoke_job(uid, job.clone(), lifetime, now)?;
                Ok(record(Event::JobRevoke, None).with_member(&Member::Job(job)).until(until))
            }),
        }
        .map(|()| KeyResponse::Done)
    }

    /// Gives a right, but only once that is on record.
    fn give(
        &self,
        now: SystemTime,
        change: impl FnOnce(&mut Ledger) -> Result<Vec<Record>, KeyError>,
    ) -> Result<(), Error> {
        self.store.update(LOCK_PATIENCE, now, |ledger| {
            let mut records = change(ledger)?.into_iter();
            records.try_for_each(|record| self.audit.write(record)).map_err(Error::Audit)
        })
    }

    /// Takes a right away, which stands even if it can't be recorded.
    fn take(
        &self,
        now: SystemTime,
        change: impl FnOnce(&mut Ledger) -> Result<Record, KeyError>,
    ) -> Result<(), Error> {
        let record = self.store.update(LOCK_PATIENCE, now, |ledger| Ok(change(ledger)?))?;
        let _ = self.audit.write(record);
        Ok(())
    }
}
