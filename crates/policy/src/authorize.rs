//! Who has a right to a key, and until when.

use std::time::SystemTime;

use authkey_proto::DenyReason::{self, GrantExpired, JobEnded, JobRevoked, NotListed, OtherJob};
use authkey_proto::shared::SharedKey;
use authkey_proto::{Identity, JobId, Key};

use super::Policy;

impl Policy {
    /// Until when the job `us`, whose grant lasts until `granted`, may use `key`; with `peer`, if
    /// one is named.
    pub fn authorize(
        &self,
        (us, granted): (&Identity, SystemTime),
        key: &Key,
        peer: Option<&Identity>,
        now: SystemTime,
    ) -> Result<SystemTime, DenyReason> {
        if granted <= now {
            return Err(GrantExpired);
        }
        self.check_unrevoked(us, now)?;
        if let Some(active_jobs) = &self.active_jobs {
            active_jobs.check(us)?;
            if let Some(peer) = peer.filter(|peer| peer.same_job(us)) {
                active_jobs.check(peer)?;
            }
        }
        // A peer in our own job has the same rights as we do.
        let other_job = peer.filter(|peer| !peer.same_job(us));
        let Key::Shared(key) = key else {
            return if other_job.is_some() { Err(OtherJob) } else { Ok(granted) };
        };
        let ours = granted.min(self.listed_until(key, us, now)?);
        let Some(peer) = other_job else { return Ok(ours) };
        self.check_unrevoked(peer, now)?;
        let both = ours.min(self.listed_until(key, peer, now)?);
        match &self.active_jobs {
            Some(active_jobs) => active_jobs.check(peer).map(|()| both),
            None => Ok(both.min(self.live_until(peer, now)?)),
        }
    }

    /// Whether anything that `older` promised to the job `us` might end sooner under this policy.
    pub fn shortens(&self, older: &Self, us: &Identity, now: SystemTime) -> bool {
        if let (Some(new), Some(old)) = (&self.active_jobs, &older.active_jobs)
            && new.lacks(old)
        {
            return true;
        }
        let newly_revoked = || {
            let is_new = |(uid, job): &&(u32, JobId)| {
                self.is_revoked(*uid, job, now) && !older.is_revoked(*uid, job, now)
            };
            self.revoked.keys().filter(is_new)
        };
        if newly_revoked().any(|(uid, job)| (*uid, job) == (us.uid, &us.job)) {
            return true;
        }
        let is_ours = |key| older.listed_until(key, us, now).is_ok();
        let mut ours = older.keys.iter().filter(|(key, _)| is_ours(*key)).peekable();
        // Other jobs matter only to a job that has a key to share with them.
        if ours.peek().is_none() {
            return false;
        }
        ours.any(|(key, old)| self.keys.get(key).is_none_or(|new| new.shortens(old, now)))
            || newly_revoked().next().is_some()
            || older.runs.iter().any(|((who, _), old)| {
                now < old.until && self.last_run(who).is_none_or(|new| new.until < old.until)
            })
    }

    pub fn check_unrevoked(&self, who: &Identity, now: SystemTime) -> Result<(), DenyReason> {
        if self.is_revoked(who.uid, &who.job, now) { Err(JobRevoked) } else { Ok(()) }
    }

    /// On a cluster, the authority removes a revocation when it is over.
    pub fn is_revoked(&self, uid: u32, job: &JobId, now: SystemTime) -> bool {
        let Some(until) = self.revoked.get(&(uid, job.clone())) else { return false };
        now < *until || self.active_jobs.is_some() || self.has_unfinished_run(uid, job)
    }

    /// Whether `key` was revoked or has expired, which no later change undoes.
    pub fn has_ended(&self, key: &SharedKey, now: SystemTime) -> bool {
        self.keys.get(key).is_some_and(|entry| !entry.is_live(now))
    }

    /// Until when the list of `key` covers the job of `who`.
    pub fn listed_until(
        &self,
        key: &SharedKey,
        who: &Identity,
        now: SystemTime,
    ) -> Result<SystemTime, DenyReason> {
        self.keys.get(key).ok_or(NotListed)?.listed_until(who, now)
    }

    fn live_until(&self, who: &Identity, now: SystemTime) -> Result<SystemTime, DenyReason> {
        match self.last_run(who) {
            Some(run) if now < run.until => Ok(run.until),
            Some(run) if run.ended => Err(JobEnded),
            _ => Err(GrantExpired),
        }
    }
}
