//! What a user may do to their keys and jobs. A call that fails takes away no right.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::time::{Duration, SystemTime};

use authkey_proto::JobId;
use authkey_proto::shared::{KeyError, KeyListing, MAX_LIFETIME, MAX_MEMBERS, Member, SharedKey};
use serde::{Deserialize, Serialize};

use super::{AclEntry, Entry, MAX_ACL_ENTRIES, MAX_KEYS, MAX_REVOKED, Policy};

/// Who makes or changes a key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Requester {
    /// The user.
    pub uid: u32,
    /// The job that asks, if one does.
    pub job: Option<JobId>,
}

/// How much of a ledger one user has taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    /// Live keys.
    pub keys: usize,
    /// Places on their keys' lists, those that shut someone out included.
    pub acl_entries: usize,
    /// Revoked jobs.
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
        self.keys.insert(key, Entry { creator, ends, revoked: false, list: BTreeMap::new() });
        Ok(ends)
    }

    /// Lists `member` for `lifetime`, but no longer than the key lasts. Gives the place's expiry.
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
        let entry = managed(&mut self.keys, by, key, now)?;
        let others = entry.members(now).filter(|(other, _)| **other != member).count();
        if others >= MAX_MEMBERS || !(has_room || entry.list.contains_key(&member)) {
            return Err(KeyError::Full);
        }
        let until = until.min(entry.ends);
        entry.list.insert(member, AclEntry::Until(until));
        Ok(until)
    }

    /// Shuts `member` out of the key, whatever else on its list covers it.
    pub fn deny_member(
        &mut self,
        by: &Requester,
        key: &SharedKey,
        member: Member,
        now: SystemTime,
    ) -> Result<(), KeyError> {
        let has_room = self.make_room(2 * MAX_ACL_ENTRIES, now);
        let entry = managed(&mut self.keys, by, key, now)?;
        // A job that has yet to start may turn out to be any listed user's, or the owner's.
        let covers = |listed: &Member| match (listed, &member) {
            (Member::Uid(_), Member::Job(_)) => true,
            (Member::Job(job), Member::Uid(uid)) => {
                *uid == by.uid
                    || self
                        .active_jobs
                        .as_ref()
                        .is_some_and(|active_jobs| active_jobs.has(*uid, job))
                    || self.runs.keys().any(|(run, _)| (&run.job, run.uid) == (job, *uid))
            }
            _ => *listed == member,
        };
        let again = entry.list.get(&member) == Some(&AclEntry::Denied);
        if !again && !entry.members(now).rev().any(|(listed, _)| covers(listed)) {
            return Err(KeyError::NoSuchMember);
        }
        if !(has_room || entry.list.contains_key(&member)) {
            return Err(KeyError::Full);
        }
        entry.list.insert(member, AclEntry::Denied);
        Ok(())
    }

    /// Ends the key for everyone.
    pub fn revoke(
        &mut self,
        by: &Requester,
        key: &SharedKey,
        now: SystemTime,
    ) -> Result<(), KeyError> {
        let entry = managed(&mut self.keys, by, key, now)?;
        (entry.ends, entry.revoked) = (now, true);
        Ok(())
    }

    /// Ends every live key of `owner`, and gives them.
    pub fn revoke_all(&mut self, owner: u32, now: SystemTime) -> Vec<SharedKey> {
        let live =
            self.keys.iter_mut().filter(|(_, it)| it.creator.uid == owner && it.is_live(now));
        let revoke = |(key, entry): (&SharedKey, &mut Entry)| {
            (entry.ends, entry.revoked) = (now, true);
            *key
        };
        live.map(revoke).collect()
    }

    /// Denies the job of `uid` every key for `lifetime`. Gives the revocation's expiry.
    pub fn revoke_job(
        &mut self,
        uid: u32,
        job: JobId,
        lifetime: Duration,
        now: SystemTime,
    ) -> Result<SystemTime, KeyError> {
        let (until, job) = (expiry(lifetime, now)?, (uid, job));
        self.revoked.retain(|_, until| now < *until);
        if self.revoked.len() >= MAX_REVOKED && !self.revoked.contains_key(&job) {
            return Err(KeyError::Full);
        }
        self.revoked.insert(job, until);
        Ok(until)
    }

    /// What `owner` has.
    pub fn usage(&self, owner: u32, now: SystemTime) -> Usage {
        let keys = self.keys.values().filter(|it| it.creator.uid == owner);
        let revoked =
            self.revoked.iter().filter(|((uid, _), until)| *uid == owner && now < **until);
        Usage {
            keys: keys.clone().filter(|it| it.is_live(now)).count(),
            acl_entries: keys.map(|it| it.list.len()).sum(),
            revoked: revoked.count(),
        }
    }

    /// Forgets those places of `owner`'s keys that are kept only to give a denial its reason.
    pub fn remove_expired_entries(&mut self, owner: u32, now: SystemTime) {
        let theirs = self.keys.values_mut().filter(|it| it.creator.uid == owner);
        theirs.for_each(|entry| entry.remove_expired_entries(now));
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

    /// Whether there are fewer than `limit` places, once expired ones are forgotten if need be.
    fn make_room(&mut self, limit: usize, now: SystemTime) -> bool {
        let acl_entries =
            |policy: &Self| policy.keys.values().map(|it| it.list.len()).sum::<usize>();
        if acl_entries(self) >= limit {
            self.keys.values_mut().for_each(|entry| entry.remove_expired_entries(now));
        }
        acl_entries(self) < limit
    }
}

impl Entry {
    fn remove_expired_entries(&mut self, now: SystemTime) {
        let is_live = self.is_live(now);
        self.list.retain(|_, it| is_live && (*it == AclEntry::Denied || it.live(now).is_some()));
    }

    /// A job must not let itself in, or put others out, against its user's word.
    fn obeys(&self, by: &Requester) -> bool {
        let Some(job) = &by.job else { return self.creator.uid == by.uid };
        let deny_member = |member| self.list.get(&member) == Some(&AclEntry::Denied);
        self.creator == *by
            && !deny_member(Member::Job(job.clone()))
            && !deny_member(Member::Uid(by.uid))
    }

    fn members(&self, now: SystemTime) -> impl DoubleEndedIterator<Item = (&Member, SystemTime)> {
        self.list.iter().filter_map(move |(member, place)| Some((member, place.live(now)?)))
    }
}

fn managed<'a>(
    keys: &'a mut BTreeMap<SharedKey, Entry>,
    by: &Requester,
    key: &SharedKey,
    now: SystemTime,
) -> Result<&'a mut Entry, KeyError> {
    let entry = keys.get_mut(key);
    entry.filter(|entry| entry.obeys(by) && entry.is_live(now)).ok_or(KeyError::NoSuchKey)
}

fn expiry(lifetime: Duration, now: SystemTime) -> Result<SystemTime, KeyError> {
    let allowed = (Duration::from_secs(1)..=MAX_LIFETIME).contains(&lifetime);
    allowed.then(|| now + lifetime).ok_or(KeyError::Lifetime)
}
