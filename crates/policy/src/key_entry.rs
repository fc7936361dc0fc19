//! One shared key, and the list of its members (its ACL).

use std::collections::BTreeMap;
use std::time::SystemTime;

use authkey_proto::DenyReason::{self, KeyExpired, KeyRevoked, NotListed};
use authkey_proto::shared::Member;
use authkey_proto::{Identity, JobId};
use serde::{Deserialize, Serialize};

/// Who makes or changes a key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Requester {
    pub uid: u32,
    /// The job that asks, if one does.
    pub job: Option<JobId>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyEntry {
    pub creator: Requester,
    /// When it expires, or was revoked.
    pub ends: SystemTime,
    pub revoked: bool,
    pub acl: BTreeMap<Member, AclEntry>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AclEntry {
    Until(SystemTime),
    /// The member is denied for as long as the key lasts, whatever else covers it.
    Denied,
}

impl AclEntry {
    pub fn live_until(self, now: SystemTime) -> Option<SystemTime> {
        match self {
            Self::Until(until) if now < until => Some(until),
            _ => None,
        }
    }
}

impl KeyEntry {
    pub fn is_live(&self, now: SystemTime) -> bool {
        !self.revoked && now < self.ends
    }

    pub fn revoke(&mut self, now: SystemTime) {
        self.ends = now;
        self.revoked = true;
    }

    pub fn members(
        &self,
        now: SystemTime,
    ) -> impl DoubleEndedIterator<Item = (&Member, SystemTime)> {
        self.acl.iter().filter_map(move |(member, entry)| Some((member, entry.live_until(now)?)))
    }

    /// Until when the list covers the job of `who`.
    pub fn listed_until(&self, who: &Identity, now: SystemTime) -> Result<SystemTime, DenyReason> {
        if !self.is_live(now) {
            return Err(if self.revoked { KeyRevoked } else { KeyExpired });
        }
        let mut latest = None;
        for member in [Member::Job(who.job.clone()), Member::Uid(who.uid)] {
            match self.acl.get(&member) {
                Some(AclEntry::Denied) => return Err(KeyRevoked),
                Some(AclEntry::Until(until)) => latest = latest.max(Some(*until)),
                None => {}
            }
        }
        let until = latest.ok_or(NotListed)?;
        if now < until { Ok(until.min(self.ends)) } else { Err(KeyExpired) }
    }

    /// Adds what `other` knows of the same key. Where the two differ, the lesser right is kept.
    pub fn merge(&mut self, other: &Self) {
        self.ends = self.ends.min(other.ends);
        self.revoked |= other.revoked;
        for (member, theirs) in &other.acl {
            let ours = self.acl.entry(member.clone()).or_insert(*theirs);
            *ours = match (*ours, *theirs) {
                (AclEntry::Until(one), AclEntry::Until(other)) => AclEntry::Until(one.min(other)),
                _ => AclEntry::Denied,
            };
        }
    }

    pub fn denies(&self, member: &Member) -> bool {
        self.acl.get(member) == Some(&AclEntry::Denied)
    }

    /// A job that its user has denied must not be able to allow itself again, or to deny others.
    pub fn may_be_changed_by(&self, by: &Requester) -> bool {
        let Some(job) = &by.job else { return self.creator.uid == by.uid };
        self.creator == *by
            && !self.denies(&Member::Job(job.clone()))
            && !self.denies(&Member::Uid(by.uid))
    }

    /// Whether any member's right ends sooner than it did in `older`.
    pub fn shortens(&self, older: &Self, now: SystemTime) -> bool {
        let until = |key: &Self, member| key.acl.get(member)?.live_until(now);
        self.revoked
            || self.ends < older.ends
            || older.acl.keys().any(|member| until(self, member) < until(older, member))
            || self.acl.keys().any(|member| self.denies(member) && !older.denies(member))
    }

    pub fn remove_expired_entries(&mut self, now: SystemTime) {
        let is_live = self.is_live(now);
        self.acl.retain(|_, entry| {
            is_live && (*entry == AclEntry::Denied || entry.live_until(now).is_some())
        });
    }
}
