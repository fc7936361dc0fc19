//! Shared keys: the only keys that cross jobs.

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::JobId;

/// The longest life of a key, or of a place on its list.
pub const MAX_LIFETIME: Duration = Duration::from_secs(366 * 24 * 60 * 60);
/// The most members that one key's list holds.
pub const MAX_MEMBERS: usize = 128;

/// Names a list of jobs at the authority. Holding it opens nothing.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SharedKey([u8; 16]);

/// Text that is not a shared key.
#[derive(Debug, thiserror::Error)]
#[error(
    "a shared key is `{}` and 32 hex digits, as `authkey key create` prints it",
    SharedKey::PREFIX
)]
pub struct BadSharedKey;

impl SharedKey {
    /// What its text begins with. No other key may.
    pub const PREFIX: &str = "authkey-shared-1-";
    /// The length of its text.
    pub const TEXT_LEN: usize = Self::PREFIX.len() + 2 * size_of::<Self>();

    /// Takes 16 random bytes.
    pub fn new(bytes: [u8; 16]) -> Self {
        Self(bytes)
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// Its name in audit records, the same in every job: the first 12 of its digits.
    pub fn id(&self) -> String {
        format!("shared-{}", hex::encode(&self.0[..6]))
    }
}

/// The text that applications use as an `auth_key`.
impl fmt::Display for SharedKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", Self::PREFIX, hex::encode(self.0))
    }
}

impl fmt::Debug for SharedKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.id())
    }
}

impl FromStr for SharedKey {
    type Err = BadSharedKey;

    fn from_str(text: &str) -> Result<Self, BadSharedKey> {
        let mut bytes = [0; 16];
        let digits = text.strip_prefix(Self::PREFIX).ok_or(BadSharedKey)?;
        hex::decode_to_slice(digits, &mut bytes).map_err(|_| BadSharedKey)?;
        Ok(Self(bytes))
    }
}

/// Whom a key's list names.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Member {
    /// One job.
    Job(JobId),
    /// Every job of one user.
    Uid(u32),
}

impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Job(job) => write!(f, "job {job}"),
            Self::Uid(uid) => write!(f, "uid {uid}"),
        }
    }
}

/// A live key, as its owner sees it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyListing {
    /// The key.
    pub key: SharedKey,
    /// When it ends.
    pub expires: SystemTime,
    /// Who may use it, and until when.
    pub members: Vec<(Member, SystemTime)>,
}

/// What a user asks of the authority. Only the user who made a key may see or change it, and
/// from a job only if that job made it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum KeyRequest {
    /// Makes a key that lasts this long. Asked from a job, that job is on its list for as long.
    /// Gives [`KeyResponse::Created`].
    Create(Duration),
    /// Lists a member for this long from now, or with `None` for as long as the key lasts. It
    /// replaces that member's earlier entry or revocation. Gives [`KeyResponse::Done`].
    Allow(SharedKey, Member, Option<Duration>),
    /// Shuts one member out, whatever else on the list covers it, or with `None` ends the key.
    /// Gives [`KeyResponse::Done`].
    Revoke(SharedKey, Option<Member>),
    /// Asks for the user's least live key, or the least that is greater than this one. Gives
    /// [`KeyResponse::Next`].
    Next(Option<SharedKey>),
    /// Denies one of the user's jobs every key for this long from now, whether or not it has
    /// started. It replaces an earlier revocation. A job may name only itself. Gives
    /// [`KeyResponse::Done`] or [`KeyResponse::NotRunning`].
    RevokeJob(JobId, Duration),
}

/// What the authority answers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum KeyResponse {
    /// The new key.
    Created(SharedKey),
    /// The change is stored, and this agent applies it.
    Done,
    /// `None` after the last.
    Next(Option<KeyListing>),
    /// The revocation is stored, but no job of that name is on record as running.
    NotRunning,
}

/// Why a request changed nothing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum KeyError {
    /// No live key that the asker may change has that text.
    #[error(
        "you have no such key, it has ended, or this job didn't make it or is shut out of it; \
         see `authkey key list`, and run the command outside any job"
    )]
    NoSuchKey,
    /// The member to revoke has no right to the key.
    #[error("the key's list doesn't cover that job or uid; see `authkey key list`")]
    NoSuchMember,
    /// A lifetime is zero or above [`MAX_LIFETIME`].
    #[error("an expiry is 1 second to 366 days away; name one in that range")]
    Lifetime,
    /// There are too many keys, members of keys, or revoked jobs.
    #[error("there are too many keys, members or revoked jobs; revoke keys, or let some expire")]
    Full,
    /// The authority could not read, store or audit it, or will not. The text has cause and remedy.
    #[error("{0}")]
    Unavailable(String),
}
