//! The envelope of everything that is stored or sent: a tag, a version, then postcard.

use serde::{Deserialize, Serialize};

/// One versioned, bounded encoding.
#[derive(Debug)]
pub struct Format {
    /// What errors call it.
    pub name: &'static str,
    /// The first four bytes, which keep one format from being read as another.
    pub tag: [u8; 4],
    /// The fifth byte.
    pub version: u8,
    /// The greatest length, with tag and version.
    pub max_len: usize,
}

impl Format {
    /// Encodes `value`. The buffer never moves, so zeroizing the result leaves no copy.
    pub fn encode(&self, value: &impl Serialize) -> Result<Vec<u8>, FormatError> {
        let mut bytes = vec![0; self.max_len];
        let len = postcard::to_slice(&(self.tag, self.version, value), &mut bytes)
            .map_err(|_| self.too_long())?
            .len();
        bytes.truncate(len);
        Ok(bytes)
    }

    /// Decodes all of `bytes`.
    pub fn decode<'a, T: Deserialize<'a>>(&self, bytes: &'a [u8]) -> Result<T, FormatError> {
        if bytes.len() > self.max_len {
            return Err(self.too_long());
        }
        let (&version, body) =
            bytes.strip_prefix(&self.tag).and_then(<[u8]>::split_first).ok_or(self.malformed())?;
        if version != self.version {
            return Err(FormatError::Version {
                name: self.name,
                found: version,
                supported: self.version,
            });
        }
        match postcard::take_from_bytes(body) {
            Ok((value, [])) => Ok(value),
            _ => Err(self.malformed()),
        }
    }

    pub fn malformed(&self) -> FormatError {
        FormatError::Malformed { name: self.name }
    }

    fn too_long(&self) -> FormatError {
        FormatError::TooLong { name: self.name, max_len: self.max_len }
    }
}

#[derive(Clone, Copy, Debug, Eq, PartialEq, thiserror::Error)]
pub enum FormatError {
    /// The bytes are damaged, or are something else.
    #[error("not a well-formed {name}")]
    Malformed { name: &'static str },
    #[error("the {name} is longer than {max_len} bytes")]
    TooLong { name: &'static str, max_len: usize },
    /// Another release wrote the bytes.
    #[error(
        "the {name} has format version {found} and this authkey reads {supported}; \
         use the release that wrote it"
    )]
    Version { name: &'static str, found: u8, supported: u8 },
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOTE: Format = Format { name: "note", tag: *b"NOTE", version: 1, max_len: 8 };

    #[test]
    fn layout_is_tag_version_body() {
        assert_eq!(NOTE.encode(&"hi").unwrap(), b"NOTE\x01\x02hi");
        assert_eq!(NOTE.decode::<String>(b"NOTE\x01\x02hi").unwrap(), "hi");
    }

    #[test]
    fn anything_else_is_refused() {
        let decode = |bytes: &[u8]| NOTE.decode::<String>(bytes).unwrap_err();
        for bytes in [&b""[..], b"NOTE", b"NOPE\x01\x00", b"NOTE\x01\x02h", b"NOTE\x01\x00x"] {
            assert_eq!(decode(bytes), NOTE.malformed());
        }
        assert!(matches!(decode(b"NOTE\x02\x00"), FormatError::Version { found: 2, .. }));
        assert_eq!(decode(b"NOTE\x01\x03hey"), NOTE.too_long());
        assert_eq!(NOTE.encode(&"hey").unwrap_err(), NOTE.too_long());
    }
}
