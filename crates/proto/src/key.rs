//! Authorization keys: libfabric's `auth_key`.

use std::fmt;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// The key of an endpoint. Only its digest is kept, and even that is never printed.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Key {
    /// The job's key, for applications that set none.
    Default,
    /// Bytes that the application chose, which subdivide its job.
    Chosen([u8; 32]),
}

/// Bytes that can't be a key.
#[derive(Debug, thiserror::Error)]
#[error("an auth_key is 1 to {} bytes, not {}", Key::MAX_LEN, .0)]
pub struct BadKey(pub usize);

impl Key {
    /// The longest key, in bytes.
    pub const MAX_LEN: usize = 256;

    /// The key that an application names with `bytes`.
    pub fn new(bytes: &[u8]) -> Result<Self, BadKey> {
        if !(1..=Self::MAX_LEN).contains(&bytes.len()) {
            return Err(BadKey(bytes.len()));
        }
        let digest =
            Sha256::new().chain_update(b"authkey 1 auth_key\0").chain_update(bytes).finalize();
        Ok(Self::Chosen(digest.into()))
    }

    /// What a proof covers: the digest, or nothing for the default key.
    pub(crate) fn digest(&self) -> &[u8] {
        match self {
            Self::Default => &[],
            Self::Chosen(digest) => digest,
        }
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Default => "Key::Default",
            Self::Chosen(_) => "Key::Chosen(..)",
        })
    }
}
