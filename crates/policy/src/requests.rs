//! A user's request, carried out on a policy, with its audit records.

use std::time::SystemTime;

use authkey_audit::{Event, Origin, Record};
use authkey_proto::shared::{KeyError, KeyRequest, KeyResponse, Member, SharedKey};
use authkey_proto::{Clock, JobId};

use super::{Policy, Requester};

/// What a request did.
#[derive(Debug)]
pub struct PolicyChange {
    /// What to answer, once the policy is stored.
    pub response: KeyResponse,
    pub records: Vec<Record>,
    /// Whether it gives a right. That must be on record before it is stored, while a right is
    /// taken away whether or not that can be recorded.
    pub adds_rights: bool,
}

impl Policy {
    /// Answers [`KeyRequest::Next`] of `owner`, with times by the wall clock.
    pub fn list(&self, owner: u32, after: Option<SharedKey>, clock: &dyn Clock) -> KeyResponse {
        let mut next = self.next_key(owner, after, clock.now());
        if let Some(listing) = &mut next {
            listing.expires = clock.to_wall(listing.expires);
            for (_, until) in &mut listing.members {
                *until = clock.to_wall(*until);
            }
        }
        KeyResponse::Next(next)
    }

    /// Carries out a `request` of `origin`'s. A new key is `fresh`, which must be random. After an
    /// error the policy must be discarded. `clock` dates the records by the wall clock.
    pub fn apply(
        &mut self,
        origin: &Origin,
        request: KeyRequest,
        fresh: SharedKey,
        now: SystemTime,
        clock: &dyn Clock,
    ) -> Result<PolicyChange, KeyError> {
        let by = &Requester { uid: origin.uid, job: origin.job.clone() };
        let adds_rights = request.adds_rights();
        let record = |event, key: &SharedKey| Record {
            key_id: Some(key.id()),
            ..Record::new(clock.wall(), event, origin)
        };
        let allow = |policy: &mut Self, key: &SharedKey, member: Member, lifetime| {
            let until = policy.allow(by, key, member.clone(), lifetime, now)?;
            let allowed = record(Event::KeyAllow, key).with_member(&member);
            Ok::<_, KeyError>(allowed.until(clock.to_wall(until)))
        };
        let mut response = KeyResponse::Done;
        let mut records = Vec::new();
        match request {
            KeyRequest::Next(after) => response = self.list(by.uid, after, clock),
            KeyRequest::Create(lifetime) => {
                let ends = self.create(by, fresh, lifetime, now)?;
                records.push(record(Event::KeyCreate, &fresh).until(clock.to_wall(ends)));
                if let Some(job) = by.job.clone() {
                    records.push(allow(self, &fresh, Member::Job(job), None)?);
                }
                response = KeyResponse::Created(fresh);
            }
            KeyRequest::Allow(key, member, lifetime) => {
                if self.keys.get(&key).is_some_and(|entry| entry.denies(&member)) {
                    records.push(record(Event::Reinstate, &key).with_member(&member));
                }
                records.push(allow(self, &key, member, lifetime)?)
            }
            KeyRequest::Revoke(key, Some(member)) => {
                self.deny_member(by, &key, member.clone(), now)?;
                records.push(record(Event::KeyRevoke, &key).with_member(&member));
            }
            KeyRequest::Revoke(key, None) => {
                self.revoke(by, &key, now)?;
                records.push(record(Event::KeyRevoke, &key));
            }
            KeyRequest::RevokeJob(job, lifetime) => {
                let barred = |ours: &JobId| *ours != job || self.is_revoked(by.uid, &job, now);
                if by.job.as_ref().is_some_and(barred) {
                    let why = "a job can revoke only itself, and only once; run the command outside any job";
                    return Err(KeyError::Unavailable(why.into()));
                }
                if !self.active_jobs.as_ref().is_some_and(|active| active.has(by.uid, &job))
                    && !self.running(now).any(|run| (run.uid, &run.job) == (by.uid, &job))
                {
                    response = KeyResponse::NotRunning;
                }
                let until = self.revoke_job(by.uid, job.clone(), lifetime, now)?;
                let record = Record::new(clock.wall(), Event::JobRevoke, origin);
                records.push(record.with_member(&Member::Job(job)).until(clock.to_wall(until)));
            }
            KeyRequest::ReinstateJob(job) => {
                if by.job.is_some() {
                    let why = "a job can't lift a revocation; run the command outside any job";
                    return Err(KeyError::Unavailable(why.into()));
                }
                if self.revoked.remove(&(by.uid, job.clone())).is_none() {
                    let why = format!("you have not revoked job {job}; see `authkey jobs`");
                    return Err(KeyError::Unavailable(why));
                }
                let record = Record::new(clock.wall(), Event::Reinstate, origin);
                records.push(record.with_member(&Member::Job(job)));
            }
        }
        Ok(PolicyChange { response, records, adds_rights })
    }
}
