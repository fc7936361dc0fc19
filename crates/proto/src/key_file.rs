//! The contents of a key file.

use sha2::{Digest, Sha256};
use zeroize::Zeroizing;

use crate::Secret;

/// The fewest bytes of key that a file may hold.
pub const MIN_LEN: usize = 32;
/// The largest file.
pub const MAX_LEN: usize = 4096;

const PREFIX: &str = "authkey1-";
const UTF8_BOM: &[u8] = b"\xef\xbb\xbf";

/// Contents that are not a key.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadKeyFile {
    /// Too little to resist guessing.
    #[error("it holds {0} bytes of key, and {MIN_LEN} is the least")]
    Short(usize),
    /// Probably some other file.
    #[error("it is larger than {MAX_LEN} bytes")]
    Huge,
    /// The same text would be another key than on the nodes that have it in UTF-8.
    #[error("it is UTF-16 text, not UTF-8")]
    Utf16,
    /// Begins like a generated key, but is not a whole one.
    #[error("it is a generated key that was cut short or edited, or is from a later release")]
    Damaged,
}

/// The text of a new key file, from 32 random bytes.
pub fn generate(random: &[u8; 32]) -> Zeroizing<String> {
    let digits = Zeroizing::new(hex::encode(random));
    Zeroizing::new([PREFIX, &digits, "\n"].concat())
}

/// The secret in a key file. A byte-order mark and white space around the key don't count.
pub fn parse(contents: &[u8]) -> Result<Secret, BadKeyFile> {
    if contents.len() > MAX_LEN {
        return Err(BadKeyFile::Huge);
    }
    if is_utf16(contents) {
        return Err(BadKeyFile::Utf16);
    }
    let key = contents.strip_prefix(UTF8_BOM).unwrap_or(contents).trim_ascii();
    if claims_generated(key) && !is_generated(key) {
        return Err(BadKeyFile::Damaged);
    }
    if key.len() < MIN_LEN {
        return Err(BadKeyFile::Short(key.len()));
    }
    let digest = Sha256::new().chain_update(b"authkey 1 key file\0").chain_update(key).finalize();
    Ok(Secret::new(digest.into()))
}

/// Random bytes may begin with a byte-order mark by chance, but half of them are never zero.
fn is_utf16(contents: &[u8]) -> bool {
    let text = contents
        .strip_prefix(b"\xff\xfe")
        .or_else(|| contents.strip_prefix(b"\xfe\xff"))
        .unwrap_or(contents);
    let is_ascii_unit = |unit: &[u8]| matches!(unit, [0, 1..=127] | [1..=127, 0]);
    !text.is_empty() && text.chunks(2).all(is_ascii_unit)
}

fn claims_generated(key: &[u8]) -> bool {
    matches!(key.strip_prefix(b"authkey"), Some([b'0'..=b'9', b'-', ..]))
}

fn is_generated(key: &[u8]) -> bool {
    key.strip_prefix(PREFIX.as_bytes()).is_some_and(|digits| {
        digits.len() == 64 && digits.iter().all(|c| matches!(c, b'0'..=b'9' | b'a'..=b'f'))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Key;

    fn id(contents: impl AsRef<[u8]>) -> Result<String, BadKeyFile> {
        parse(contents.as_ref()).map(|secret| secret.key_id(&Key::new(b"x").unwrap()))
    }

    #[test]
    fn editors_do_not_change_the_key() {
        let generated = generate(&[7; 32]);
        for key in [generated.trim(), "any text of at least thirty-two bytes"] {
            for (before, after) in [("", "\n"), ("", "\r\n"), (" \t", " \n\n"), ("\u{feff}", "")] {
                assert_eq!(id([before, key, after].concat()).unwrap(), id(key).unwrap());
            }
        }
        assert_ne!(id(&*generated).unwrap(), id(&*generate(&[8; 32])).unwrap());
    }

    #[test]
    fn what_is_not_a_key_is_refused() {
        let good = generate(&[7; 32]);
        let utf16: Vec<u8> = good.encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(id(" \n"), Err(BadKeyFile::Short(0)));
        assert_eq!(id([b'k'; 31]), Err(BadKeyFile::Short(31)));
        assert_eq!(id([b'k'; 4097]), Err(BadKeyFile::Huge));
        assert_eq!(id(&utf16), Err(BadKeyFile::Utf16));
        assert_eq!(id([b"\xff\xfe", &utf16[..]].concat()), Err(BadKeyFile::Utf16));
        assert_eq!(id(&good[..60]), Err(BadKeyFile::Damaged));
        assert_eq!(id(good.replace("authkey1", "authkey2")), Err(BadKeyFile::Damaged));
        assert!(id([b'k'; 32]).is_ok() && id([b'k'; 4096]).is_ok());
    }
}
