//! The contents of a key file.
//!
//! How the bytes become a key is a stored format, and that includes the trimming of lines.

use sha2::{Digest, Sha256};
use zeroize::Zeroizing;

use crate::shared::SharedKey;
use crate::{Secret, text};

/// The fewest bytes of key that a file may hold.
pub const MIN_LEN: usize = 32;
pub const MAX_LEN: usize = 4096;

/// How many bytes of a random file may, by chance, be taken for blanks and line ends.
const MAX_RANDOM_BLANKS: usize = 8;
/// No longer text is looked for as a repeated one. A random key never overlaps itself by the rest.
const MAX_REPEATED_LEN: usize = 12;
const PREFIX: &str = "authkey1-";
const UTF8_BOM: &[u8] = b"\xef\xbb\xbf";

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadKeyFile {
    /// The key is too short to resist guessing.
    #[error("it holds {0} bytes of key, and {MIN_LEN} is the least")]
    Short(usize),
    /// It is probably some other file.
    #[error("it is larger than {MAX_LEN} bytes")]
    Huge,
    /// Taken as raw bytes, it would be another key than on the nodes that have the text in UTF-8.
    #[error("it is UTF-16 text with no byte-order mark; save it as UTF-8")]
    Utf16,
    /// It holds the start of a generated key, but is not a whole one and nothing else.
    #[error(
        "it is a generated key that was cut short, edited or added to, or is from a later release"
    )]
    Damaged,
    /// Under the `key` method nobody would check its members.
    #[error("it holds a shared key, which belongs in FI_AUTHKEY_DEFAULT_KEY")]
    Shared,
    /// Others could guess it.
    #[error("it holds {0}, which is no random key")]
    NotRandom(&'static str),
}

/// The text of a new key file, from 32 random bytes.
pub fn generate(random: &[u8; 32]) -> Zeroizing<String> {
    let digits = Zeroizing::new(hex::encode(random));
    Zeroizing::new([PREFIX, &digits, "\n"].concat())
}

/// The secret in a key file. Byte-order marks, line ends and blanks around lines don't count.
pub fn parse(contents: &[u8]) -> Result<Secret, BadKeyFile> {
    if contents.len() > MAX_LEN {
        return Err(BadKeyFile::Huge);
    }
    // Random bytes may start like a byte-order mark, so only ASCII is taken in its decoded form.
    let decoded = text::decode(contents);
    let is_ascii = decoded.text.bytes().all(|byte| matches!(byte, 1..=127));
    let contents = if is_ascii { decoded.text.as_bytes() } else { contents };
    if is_unmarked_utf16(contents) {
        return Err(BadKeyFile::Utf16);
    }
    // The buffer never grows, so it leaves no copy of the key behind.
    let mut key = Zeroizing::new(Vec::with_capacity(contents.len()));
    key.extend(contents.split(|byte| matches!(byte, b'\n' | b'\r')).flat_map(trim));
    if has_shared_prefix(&key) {
        return Err(BadKeyFile::Shared);
    }
    if has_generated_prefix(&key) && !is_generated(&key) {
        return Err(BadKeyFile::Damaged);
    }
    let is_random = contents.len() >= MIN_LEN && str::from_utf8(contents).is_err();
    let min_len = if is_random { MIN_LEN - MAX_RANDOM_BLANKS } else { MIN_LEN };
    if key.len() < min_len {
        return Err(BadKeyFile::Short(key.len()));
    }
    if let Some(what) = str::from_utf8(contents).ok().and_then(|text| guessable(text.trim(), &key))
    {
        return Err(BadKeyFile::NotRandom(what));
    }
    let digest = Sha256::new().chain_update(b"authkey 1 key file\0").chain_update(&*key).finalize();
    Ok(Secret::new(digest.into()))
}

/// A line without what is invisible at its ends. A file that a crash left full of zeros is empty.
fn trim(line: &[u8]) -> &[u8] {
    let invisible = |c: char| c.is_whitespace() || matches!(c, '\0' | '\u{200b}' | '\u{feff}');
    let line = line.strip_prefix(UTF8_BOM).unwrap_or(line).trim_ascii();
    str::from_utf8(line).map_or(line, |text| text.trim_matches(invisible).as_bytes())
}

/// What `text` is, if that is plainly not a secret. A phrase of random words passes.
fn guessable(text: &str, key: &[u8]) -> Option<&'static str> {
    let has = |parts: &[&str]| parts.iter().any(|part| text.contains(part));
    let is_token = |word: &str| {
        word.len() >= MIN_LEN
            && word.contains(|c: char| c.is_ascii_digit())
            && word.chars().all(|c| c.is_ascii_alphanumeric() || "+/=".contains(c))
    };
    let words = text.split_whitespace();
    let plain_words = words
        .clone()
        .filter(|word| word.len() > 1 && word.chars().all(char::is_alphabetic))
        .count();
    let is_prose = plain_words >= 2 && 2 * plain_words >= words.count() && !has(&["PRIVATE KEY"]);
    let ends_in_token = text.split_whitespace().next_back().is_some_and(is_token);
    if (1..=MAX_REPEATED_LEN).any(|len| key[len..] == key[..key.len() - len]) {
        Some("a short text that is repeated")
    } else if has(&["BEGIN CERTIFICATE", "PUBLIC KEY-----", "ssh-rsa AAAA", "ssh-ed25519 AAAA"]) {
        Some("a certificate or a public key")
    } else if has(&["<html", "<HTML", "<!DOCTYPE", "<?xml"]) {
        Some("a web page")
    } else if ends_in_token {
        None
    } else if has(&[": "]) && is_prose {
        Some("a program's message")
    } else if has(&["/dev/urandom", "/dev/random", "openssl rand", "authkey keygen", "#!/"]) {
        Some("a command in place of its output")
    } else {
        None
    }
}

/// Whether every other byte is zero, which never happens in random bytes.
fn is_unmarked_utf16(contents: &[u8]) -> bool {
    let is_ascii_unit = |unit: &[u8]| matches!(unit, [0, 1..=127] | [1..=127, 0]);
    !contents.is_empty() && contents.chunks(2).all(is_ascii_unit)
}

/// Looks anywhere in `key`: with quotes or a comment it would silently be another key.
fn has_generated_prefix(key: &[u8]) -> bool {
    key.windows(PREFIX.len()).any(|start| match start {
        [name @ .., b'0'..=b'9', b'-'] => name.eq_ignore_ascii_case(b"authkey"),
        _ => false,
    })
}

/// Looks anywhere in `key`: a shared key is no secret, and neither is the text around it.
fn has_shared_prefix(key: &[u8]) -> bool {
    let prefix = SharedKey::PREFIX.as_bytes();
    key.windows(prefix.len()).any(|start| start.eq_ignore_ascii_case(prefix))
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

    /// The ids were computed by the first release. A change to one is a change of users' keys.
    #[test]
    fn stored_key_files_keep_their_keys() {
        let raw: Vec<u8> = (0..32u8).map(|n| n.wrapping_mul(37).wrapping_add(0x85)).collect();
        let phrase = "any text of at least thirty-two bytes";
        let french = "une phrase assez longue, écrite en français";
        let wide: Vec<u8> = french.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let cases: [(Vec<u8>, &str); 13] = [
            (format!("authkey1-{}\n", "07".repeat(32)).into(), "9b6607e39b5cde61"),
            (phrase.into(), "02bc0e037ab9adba"),
            (format!("\u{feff} {phrase}\u{a0}\u{200b}\0\r\n").into(), "02bc0e037ab9adba"),
            ("0123456789abcdefghij \r\n\tklmnopqrstuvwxyz\n".into(), "11c4c8ef0a1d6947"),
            (french.into(), "083000d2588b189d"),
            (b"une phrase assez longue, \xe9crite en fran\xe7ais\n".into(), "d9dbf968e215a08e"),
            (raw.clone(), "7c87f9f669c9131a"),
            ([b"\xff\xfe", &raw[..]].concat(), "3faf89995baa33ab"),
            ([b"\xfe\xff", &raw[..]].concat(), "f58e47168e19f19d"),
            ([b"\xef\xbb\xbf", &raw[..]].concat(), "7c87f9f669c9131a"),
            ([b"\0", &raw[..], b"\0\0"].concat(), "6c10fe3e35d068ed"),
            ([b" \t", &raw[..14], b" \n\x0c", &raw[14..26], b"\r"].concat(), "b143951b5734eb5c"),
            ([b"\xff\xfe", &wide[..]].concat(), "050f5399bccc84f2"),
        ];
        for (contents, expected) in cases {
            assert_eq!(id(&contents).unwrap(), expected, "{contents:x?}");
        }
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
    fn a_key_of_several_lines_is_the_same_with_any_line_ends() {
        let lines = ["0123456789abcdefghij", "klmnopqrstuvwxyz"];
        for between in ["\n", "\r\n", "\r", " \n\n\t", "\u{a0}\n"] {
            assert_eq!(id(lines.join(between)).unwrap(), id(lines.concat()).unwrap());
        }
        assert_ne!(id(lines.join(" ")).unwrap(), id(lines.concat()).unwrap());
    }

    #[test]
    fn random_bytes_serve_even_if_some_look_like_blanks() {
        assert!(id([&b" "[..], &[0xf7; 15], b"\n", &[0xf8; 14], b"\t"].concat()).is_ok());
        assert_eq!(id([0xf7; 31]), Err(BadKeyFile::Short(31)));
        assert_eq!(id([[0xf7; 16], [b' '; 16]].concat()), Err(BadKeyFile::Short(16)));
    }

    #[test]
    fn a_shared_key_is_refused_anywhere_in_the_file() {
        let shared = SharedKey::new([7; 16]).to_string();
        for (before, after) in [("", ""), ("\"", "\"\n"), ("KEY=", ""), ("# ours\n", "\n# end")] {
            for text in [&shared, &shared.to_uppercase()] {
                assert_eq!(id([before, text, after].concat()), Err(BadKeyFile::Shared));
            }
            assert!(id([before, &shared.replace("shared", "secret"), after].concat()).is_ok());
        }
    }

    #[test]
    fn what_is_not_a_key_is_refused() {
        let good = generate(&[7; 32]);
        let utf16: Vec<u8> = good.encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(id(" \n"), Err(BadKeyFile::Short(0)));
        assert_eq!(id([b'k'; 31]), Err(BadKeyFile::Short(31)));
        assert_eq!(id([b'k'; 4097]), Err(BadKeyFile::Huge));
        assert_eq!(id(&utf16), Err(BadKeyFile::Utf16));
        assert_eq!(id([b"\xff\xfe", &utf16[..]].concat()), id(&*good));
        assert_eq!(id(&good[..60]), Err(BadKeyFile::Damaged));
        assert_eq!(id(good.replace("authkey1", "authkey2")), Err(BadKeyFile::Damaged));
        assert_eq!(id(format!("# my key\n{}", *good)), Err(BadKeyFile::Damaged));
        assert_eq!(id(good.to_uppercase()), Err(BadKeyFile::Damaged));
        assert_eq!(id([0; 74]), Err(BadKeyFile::Short(0)));
        assert!(id([0xf7; 32]).is_ok() && id([0xf7; 4096]).is_ok());
    }

    #[test]
    fn text_that_is_plainly_no_random_key_is_refused() {
        for text in [
            "cat: job.key: No such file or directory\n",
            "\u{feff}cat: job.key: Datei oder Verzeichnis nicht gefunden\r\n",
            "cat: /shared/keys/job.key: Permission denied",
            "curl: (7) Failed to connect to vault port 8200",
            "<!DOCTYPE html><title>404 Not Found</title>",
            "$(head -c 32 /dev/urandom | base64 -w0)",
            "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIA1b2c3d alice@login",
            &"changeme".repeat(4),
            &"0".repeat(64),
        ] {
            assert!(matches!(id(text), Err(BadKeyFile::NotRandom(_))), "{text}");
        }
        for text in [
            "q7Zr+0aLw3/Kd91xTbE5mVu8HcYs2NfG4oPiJ6tR0eA=",
            "key: 9f3c1a7be2d04856c1f09a3b7d5e2c48",
            r#"{"key": "9f3c1a7be2d04856c1f09a3b7d5e2c48"}"#,
            "k%3: V~q8 [xP0]w,Z;7uM+e 4!Lr@9Tb_c=Hs",
            "gravel unfold mitten oyster banjo cactus",
        ] {
            assert!(id(text).is_ok(), "{text}");
        }
    }
}
