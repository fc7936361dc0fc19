//! What the authority knows that changes while jobs run: shared keys and their lists, revoked
//! jobs, and which jobs are live. `docs/shared-keys.md` gives the rules.
//!
//! A [`Policy`] is a plain value. Every call is told the time, and its owner stores it.

mod active_jobs;
mod authorize;
mod job_policy;
mod key_entry;
mod keys;
mod requests;
mod runs;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use authkey_proto::shared::SharedKey;
use authkey_proto::{Format, FormatError, Identity, JobId};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub use self::active_jobs::{ActiveJobs, RemovedNodes};
pub use self::job_policy::JobPolicy;
pub use self::key_entry::{AclEntry, KeyEntry, Requester};
pub use self::keys::Usage;
pub use self::requests::PolicyChange;
pub use self::runs::TooManyRuns;

/// The most live keys, and the most ended ones that are remembered.
pub const MAX_KEYS: usize = 1024;
/// The most ACL entries on all lists together. Entries that deny a member may take as many again.
const MAX_ACL_ENTRIES: usize = 16_384;
pub const MAX_REVOKED: usize = 4096;
const MAX_RUNS: usize = 4096;
/// How long an ended key, ACL entry or run is remembered, so that a denial gives the right reason.
const RETENTION: Duration = Duration::from_secs(24 * 60 * 60);
/// How long an ended key keeps its list, by which a cluster knows whom to tell of its end.
const ACL_RETENTION: Duration = Duration::from_secs(10 * 60);

/// Tells apart the runs of one job on one node. Each picks its own at random.
pub type RunId = u64;

/// Users' jobs that are revoked. Each revocation lasts until this time, and then until the job ends.
pub type RevokedJobs = BTreeMap<(u32, JobId), SystemTime>;

/// The state behind every decision about a key.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    keys: BTreeMap<SharedKey, KeyEntry>,
    revoked: RevokedJobs,
    runs: BTreeMap<(Identity, RunId), Run>,
    /// On a cluster, this is used instead of `runs`.
    #[serde(skip)]
    active_jobs: Option<ActiveJobs>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Run {
    /// The expiry of its newest grant.
    until: SystemTime,
    ended: bool,
}

impl Policy {
    /// The greatest length of an encoded policy, which the other limits keep it within.
    pub const MAX_LEN: usize = 4 << 20;
    const FORMAT: Format =
        Format { name: "ledger", tag: *b"AKLG", version: 1, max_len: Self::MAX_LEN };

    /// A part of a cluster's policy.
    pub fn of_cluster(
        keys: BTreeMap<SharedKey, KeyEntry>,
        revoked: RevokedJobs,
        active_jobs: ActiveJobs,
    ) -> Self {
        Self { keys, revoked, runs: BTreeMap::new(), active_jobs: Some(active_jobs) }
    }

    pub fn keys(&self) -> &BTreeMap<SharedKey, KeyEntry> {
        &self.keys
    }

    pub fn revoked_jobs(&self) -> &RevokedJobs {
        &self.revoked
    }

    /// Encodes it for storage, with a checksum: damage must not pass for a shorter list.
    pub fn to_bytes(&self) -> Result<Vec<u8>, FormatError> {
        let body = postcard::to_allocvec(self).map_err(|_| Self::FORMAT.malformed())?;
        Self::FORMAT.encode(&(Sha256::digest(&body).as_slice(), &body[..]))
    }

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
        self.runs.retain(|_, run| remembered(run.until));
        self.remove_ended_revocations(now);
        self.keys.retain(|_, entry| remembered(entry.ends));
        let mut ended = Vec::new();
        for (key, entry) in &mut self.keys {
            if entry.is_live(now) {
                entry.acl.retain(|_, member| match *member {
                    AclEntry::Until(end) => remembered(end),
                    AclEntry::Denied => true,
                });
            } else {
                entry.acl.retain(|_, _| now < entry.ends + ACL_RETENTION);
                ended.push((entry.ends, *key));
            }
        }
        ended.sort();
        for (_, key) in ended.iter().rev().skip(MAX_KEYS) {
            self.keys.remove(key);
        }
    }
}
