//! Authorization keys: libfabric's `auth_key`.

use std::fmt;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::shared::{BadSharedKey, SharedKey};
use crate::{Method, Methods};

/// The key of an endpoint. It is never printed.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Key {
    /// The job's key, for applications that set none.
    Default,
    /// The digest of bytes that the application chose, which subdivide its job.
    Chosen([u8; 32]),
    /// A key that the authority made, for its members.
    Shared(SharedKey),
}

#[derive(Debug, thiserror::Error)]
pub enum BadKey {
    #[error("an auth_key is 1 to {} bytes, not {}", Key::MAX_LEN, .0)]
    Length(usize),
    /// The bytes have the reserved prefix, and the rest is wrong.
    #[error(transparent)]
    Shared(#[from] BadSharedKey),
}

impl Key {
    pub const MAX_LEN: usize = 256;

    pub fn new(bytes: &[u8]) -> Result<Self, BadKey> {
        if !(1..=Self::MAX_LEN).contains(&bytes.len()) {
            return Err(BadKey::Length(bytes.len()));
        }
        if bytes.starts_with(SharedKey::PREFIX.as_bytes()) {
            // Applications often include the end of a C string or of a line in the length.
            let text = String::from_utf8_lossy(bytes);
            return Ok(Self::Shared(text.trim_end_matches(['\0', '\r', '\n']).parse()?));
        }
        let digest =
            Sha256::new().chain_update(b"authkey 1 auth_key\0").chain_update(bytes).finalize();
        Ok(Self::Chosen(digest.into()))
    }

    /// Which of a process's methods may prove a right to it. Only an agent can check membership.
    pub fn methods(&self, listed: Methods) -> Methods {
        match self {
            Self::Shared(_) => Method::Tpm.into(),
            _ => listed,
        }
    }

    /// What a proof covers. Each kind of key has a length of its own.
    pub(crate) fn digest(&self) -> &[u8] {
        match self {
            Self::Default => &[],
            Self::Chosen(digest) => digest,
            Self::Shared(key) => key.as_bytes(),
        }
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Default => "Key::Default",
            Self::Chosen(_) => "Key::Chosen(..)",
            Self::Shared(_) => "Key::Shared(..)",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reserved_prefix_gives_a_shared_key_or_an_error() {
        let shared = SharedKey::new([0xab; 16]);
        for end in ["", "\0", "\r\n", "\n\0\0"] {
            let bytes = format!("{shared}{end}");
            assert_eq!(Key::new(bytes.as_bytes()).unwrap(), Key::Shared(shared));
        }
        let text = shared.to_string();
        for bad in [&text[..text.len() - 1], &format!("{text}0"), SharedKey::PREFIX] {
            assert!(Key::new(bad.as_bytes()).is_err(), "{bad}");
        }
        assert!(matches!(Key::new(&text.as_bytes()[1..]), Ok(Key::Chosen(_))));
    }
}
