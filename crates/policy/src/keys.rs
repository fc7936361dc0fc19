//! What a user may do to their keys and jobs. A call that fails takes away no right.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::time::{Duration, SystemTime};

use authkey_proto::JobId;
use authkey_proto::shared::{KeyError, KeyListing, MAX_LIFETIME, MAX_MEMBERS, Member, SharedKey};

use super::{AclEntry, KeyEntry, MAX_ACL_ENTRIES, MAX_KEYS, MAX_REVOKED, Policy, Requester};

/// How much of a policy one user has taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    /// Live keys.
    pub keys: usize,
    /// ACL entries on their keys' lists, including those that deny a member.
    pub acl_entries: usize,
    pub revoked: usize,
}

impl Policy {
    /// Adds `key`, which must be new and random, with an empty list. Gives its expiry.
    pub fn create(
        &mut self,
        by: &Requester,
        key: SharedKey,
        lifetime: Duration,
        now: SystemTime,
    ) -> Result<SystemTime, KeyError> {
        let ends = expiry(lifetime, now)?;
        if self.keys.values().filter(|entry| entry.is_live(now)).count() >= MAX_KEYS {
            return Err(KeyError::Full);
        }
        let creator = by.clone();
        self.keys.insert(key, KeyEntry { creator, ends, revoked: false, acl: BTreeMap::new() });
        Ok(ends)
    }

    /// Lists `member` for `lifetime`, but no longer than the key lasts. Gives the ACL entry's expiry.
    pub fn allow(
        &mut self,
        by: &Requester,
        key: &SharedKey,
        member: Member,
        lifetime: Option<Duration>,
        now: SystemTime,
    ) -> Result<SystemTime, KeyError> {
        let until = expiry(lifetime.unwrap_or(MAX_LIFETIME), now)?;
        let has_room = self.make_room(MAX_ACL_ENTRIES, now);
        let entry = changeable_key(&mut self.keys, by, key, now)?;
        let others = entry.members(now).filter(|(other, _)| **other != member).count();
        if others >= MAX_MEMBERS || !(has_room || entry.acl.contains_key(&member)) {
            return Err(KeyError::Full);
        }
        let until = until.min(entry.ends);
        entry.acl.insert(member, AclEntry::Until(until));
        Ok(until)
    }

    /// Denies `member` the key, whatever else on its list covers it.
    pub(crate) fn deny_member(
        &mut self,
        by: &Requester,
        key: &SharedKey,
        member: Member,
        now: SystemTime,
    ) -> Result<(), KeyError> {
        let has_room = self.make_room(2 * MAX_ACL_ENTRIES, now);
        let entry = changeable_key(&mut self.keys, by, key, now)?;
        // A job that has yet to start may turn out to be any listed user's, or the owner's.
        let covers = |listed: &Member| match (listed, &member) {
            (Member::Uid(_), Member::Job(_)) => true,
            (Member::Job(job), Member::Uid(uid)) => {
                *uid == by.uid
                    || self.active_jobs.as_ref().is_some_and(|active| active.has(*uid, job))
                    || self.runs.keys().any(|(run, _)| (&run.job, run.uid) == (job, *uid))
            }
            _ => *listed == member,
        };
        if !entry.denies(&member) && !entry.members(now).rev().any(|(listed, _)| covers(listed)) {
            return Err(KeyError::NoSuchMember);
        }
        if !(has_room || entry.acl.contains_key(&member)) {
            return Err(KeyError::Full);
        }
        entry.acl.insert(member, AclEntry::Denied);
        Ok(())
    }

    /// Ends the key for everyone.
    pub(crate) fn revoke(
        &mut self,
        by: &Requester,
        key: &SharedKey,
        now: SystemTime,
    ) -> Result<(), KeyError> {
        changeable_key(&mut self.keys, by, key, now)?.revoke(now);
        Ok(())
    }

    /// Denies the job of `uid` every key, for at least `lifetime`. It never shortens a revocation.
    /// Gives the time after which the revocation ends with the job.
    pub fn revoke_job(
        &mut self,
        uid: u32,
        job: JobId,
        lifetime: Duration,
        now: SystemTime,
    ) -> Result<SystemTime, KeyError> {
        let until = expiry(lifetime, now)?;
        let job = (uid, job);
        self.remove_ended_revocations(now);
        if self.revoked.len() >= MAX_REVOKED && !self.revoked.contains_key(&job) {
            return Err(KeyError::Full);
        }
        Ok(*self.revoked.entry(job).and_modify(|old| *old = until.max(*old)).or_insert(until))
    }

    pub(crate) fn remove_ended_revocations(&mut self, now: SystemTime) {
        let mut revoked = self.revoked.clone();
        revoked.retain(|(uid, job), _| self.is_revoked(*uid, job, now));
        self.revoked = revoked;
    }

    pub fn usage(&self, owner: u32, now: SystemTime) -> Usage {
        let keys = self.keys.values().filter(|entry| entry.creator.uid == owner);
        let revoked = self.revoked.keys().filter(|(uid, _)| *uid == owner);
        Usage {
            keys: keys.clone().filter(|entry| entry.is_live(now)).count(),
            acl_entries: keys.map(|entry| entry.acl.len()).sum(),
            revoked: revoked.count(),
        }
    }

    /// Forgets those ACL entries of `owner`'s keys that are kept only to give a denial its reason.
    pub fn remove_expired_entries(&mut self, owner: u32, now: SystemTime) {
        for entry in self.keys.values_mut().filter(|entry| entry.creator.uid == owner) {
            entry.remove_expired_entries(now);
        }
    }

    /// The least live key of `owner`, or the least that is greater than `after`.
    pub fn next_key(
        &self,
        owner: u32,
        after: Option<SharedKey>,
        now: SystemTime,
    ) -> Option<KeyListing> {
        let mut rest =
            self.keys.range((after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded));
        let (key, entry) =
            rest.find(|(_, entry)| entry.creator.uid == owner && entry.is_live(now))?;
        let members = entry.members(now).map(|(member, until)| (member.clone(), until)).collect();
        Some(KeyListing { key: *key, expires: entry.ends, members })
    }

    /// Whether there are fewer than `limit` ACL entries, once expired ones are forgotten if need be.
    fn make_room(&mut self, limit: usize, now: SystemTime) -> bool {
        let count =
            |policy: &Self| policy.keys.values().map(|entry| entry.acl.len()).sum::<usize>();
        if count(self) >= limit {
            for entry in self.keys.values_mut() {
                entry.remove_expired_entries(now);
            }
        }
        count(self) < limit
    }
}

fn changeable_key<'a>(
    keys: &'a mut BTreeMap<SharedKey, KeyEntry>,
    by: &Requester,
    key: &SharedKey,
    now: SystemTime,
) -> Result<&'a mut KeyEntry, KeyError> {
    let entry = keys.get_mut(key);
    entry
        .filter(|entry| entry.may_be_changed_by(by) && entry.is_live(now))
        .ok_or(KeyError::NoSuchKey)
}

fn expiry(lifetime: Duration, now: SystemTime) -> Result<SystemTime, KeyError> {
    let allowed = (Duration::from_secs(1)..=MAX_LIFETIME).contains(&lifetime);
    allowed.then(|| now + lifetime).ok_or(KeyError::Lifetime)
}
