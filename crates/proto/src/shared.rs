//! Shared keys: the only keys that cross jobs.

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::JobId;

/// The longest life of a key, or of a membership.
pub const MAX_LIFETIME: Duration = Duration::from_secs(366 * 24 * 60 * 60);
pub const MAX_MEMBERS: usize = 128;

/// Names a list of members at the authority. Knowing it gives no right.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SharedKey([u8; 16]);

#[derive(Debug, thiserror::Error)]
#[error(
    "a shared key is `{}` and 32 hex digits, as `authkey key create` prints it",
    SharedKey::PREFIX
)]
pub struct BadSharedKey;

impl SharedKey {
    /// What a shared key's text begins with. No other key may.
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

    /// The name in audit records, the same in every job: the first 12 of its digits.
    pub fn id(&self) -> String {
        format!("shared-{}", hex::encode(&self.0[..6]))
    }

    pub fn least_with_id(id: &str) -> Option<Self> {
        let mut bytes = [0; 16];
        hex::decode_to_slice(id.strip_prefix("shared-")?, &mut bytes[..6]).ok()?;
        Some(Self(bytes))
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

/// Who may use a shared key.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Member {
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
    pub key: SharedKey,
    pub expires: SystemTime,
    /// Who may use it, and until when.
    pub members: Vec<(Member, SystemTime)>,
}

/// What a user asks of the authority. Only the user who made a key may see or change it, and
/// from a job only if that job made it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum KeyRequest {
    /// Makes a key that lasts this long. Asked from a job, that job is a member for as long.
    /// Gives [`KeyResponse::Created`].
    Create(Duration),
    /// Adds a member for this long from now, or with `None` for as long as the key lasts. It
    /// replaces that member's earlier entry or revocation. Gives [`KeyResponse::Done`].
    Allow(SharedKey, Member, Option<Duration>),
    /// Revokes one member, even if another membership covers it, or with `None` ends the key.
    /// Gives [`KeyResponse::Done`].
    Revoke(SharedKey, Option<Member>),
    /// Asks for the user's least live key, or the least that is greater than this one. Gives
    /// [`KeyResponse::Next`].
    Next(Option<SharedKey>),
    /// Denies one of the user's jobs every key, whether or not it has started. That lasts at least
    /// this long from now, and then until the job ends. A job may name only itself. Gives
    /// [`KeyResponse::Done`] or [`KeyResponse::NotRunning`].
    RevokeJob(JobId, Duration),
    /// Lifts the revocation of one of the user's jobs. No job may ask this. Gives
    /// [`KeyResponse::Done`].
    ReinstateJob(JobId),
}

impl KeyRequest {
    pub fn adds_rights(&self) -> bool {
        matches!(self, Self::Create(_) | Self::Allow(..) | Self::ReinstateJob(_))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum KeyResponse {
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
        "you have no such key, it has ended, or this job didn't make it or was revoked from it; \
         see `authkey key list`, and run the command outside any job"
    )]
    NoSuchKey,
    /// The member to revoke has no right to the key.
    #[error("the key's list doesn't cover that job or uid; see `authkey key list`")]
    NoSuchMember,
    /// A lifetime is zero or above [`MAX_LIFETIME`].
    #[error("an expiry is 1 second to 366 days away; name one in that range")]
    Lifetime,
    #[error("there are too many keys, members or revoked jobs; revoke keys, or let some expire")]
    Full,
    /// The authority could not read, store or audit it, or will not. The text has cause and remedy.
    #[error("{0}")]
    Unavailable(String),
}
