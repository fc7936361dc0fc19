//! What the authority knows that changes while jobs run: shared keys and their lists, revoked
//! jobs, and which jobs are live. `docs/shared-keys.md` gives the rules.
//!
//! A [`Policy`] is a plain value. Every call is told the time, and storing it is for its owner.

mod active_jobs;
mod authorize;
mod keys;
mod requests;
mod runs;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use authkey_proto::shared::{Member, SharedKey};
use authkey_proto::{Format, FormatError, Identity, JobId};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub use self::active_jobs::{ActiveJobs, JobPolicy, RemovedNodes};
pub use self::keys::{Requester, Usage};
pub use self::requests::PolicyChange;
pub use self::runs::{RunId, TooManyRuns};

/// The most live keys, and the most ended ones that are remembered.
pub const MAX_KEYS: usize = 1024;
/// The most places on all lists together. Shutting members out may use as many again.
pub const MAX_ACL_ENTRIES: usize = 16_384;
/// The most jobs that are revoked at once.
pub const MAX_REVOKED: usize = 4096;
/// The most runs on record.
pub const MAX_RUNS: usize = 4096;
/// How long an ended key, place or run is remembered, so that a denial gives the right reason.
pub const RETENTION: Duration = Duration::from_secs(24 * 60 * 60);
/// How long an ended key keeps its list, by which a cluster knows whom to tell of its end.
const ECHO: Duration = Duration::from_secs(10 * 60);

/// The state behind every decision about a key.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    keys: BTreeMap<SharedKey, Entry>,
    /// When each revocation of a user's job ends.
    revoked: BTreeMap<(u32, JobId), SystemTime>,
    runs: BTreeMap<(Identity, RunId), Run>,
    /// On a cluster, this takes the place of `runs`.
    #[serde(skip)]
    active_jobs: Option<ActiveJobs>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Entry {
    creator: Requester,
    /// When it expires, or was revoked.
    ends: SystemTime,
    revoked: bool,
    list: BTreeMap<Member, AclEntry>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum AclEntry {
    Until(SystemTime),
    /// For as long as the key lasts.
    Denied,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Run {
    /// The expiry of its newest grant.
    until: SystemTime,
    ended: bool,
}

impl Entry {
    fn is_live(&self, now: SystemTime) -> bool {
        !self.revoked && now < self.ends
    }
}

impl AclEntry {
    /// When it ends, if it gives a right now.
    fn live(self, now: SystemTime) -> Option<SystemTime> {
        match self {
            Self::Until(until) if now < until => Some(until),
            _ => None,
        }
    }
}

impl Policy {
    /// The greatest length of an encoded ledger, which the other limits keep it within.
    pub const MAX_LEN: usize = 4 << 20;
    const FORMAT: Format =
        Format { name: "ledger", tag: *b"AKLG", version: 1, max_len: Self::MAX_LEN };

    /// Encodes it for storage, with a checksum: damage must not pass for a shorter list.
    pub fn to_bytes(&self) -> Result<Vec<u8>, FormatError> {
        let body = postcard::to_allocvec(self).map_err(|_| Self::FORMAT.malformed())?;
        Self::FORMAT.encode(&(Sha256::digest(&body).as_slice(), &body[..]))
    }

    /// Loads a stored ledger.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, FormatError> {
        let (checksum, body): (&[u8], &[u8]) = Self::FORMAT.decode(bytes)?;
        match postcard::take_from_bytes(body) {
            Ok((policy, [])) if checksum == Sha256::digest(body).as_slice() => Ok(policy),
            _ => Err(Self::FORMAT.malformed()),
        }
    }

    /// Forgets what no longer gives a right, a refusal or a reason.
    pub fn prune(&mut self, now: SystemTime) {
        let remembered = |end: SystemTime| now.duration_since(end).unwrap_or_default() < RETENTION;
        self.revoked.retain(|_, until| now < *until);
        self.runs.retain(|_, run| remembered(run.until));
        self.keys.retain(|_, entry| remembered(entry.ends));
        let mut ended = Vec::new();
        for (key, entry) in &mut self.keys {
            if entry.is_live(now) {
                entry
                    .list
                    .retain(|_, place| !matches!(*place, AclEntry::Until(end) if !remembered(end)));
            } else {
                entry.list.retain(|_, _| now < entry.ends + ECHO);
                ended.push((entry.ends, *key));
            }
        }
        ended.sort();
        for (_, key) in ended.iter().rev().skip(MAX_KEYS) {
            self.keys.remove(key);
        }
    }
}
