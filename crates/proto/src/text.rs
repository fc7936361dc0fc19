//! Text that comes from files, users and peers.

use std::fmt::Display;

use zeroize::Zeroizing;

pub struct Decoded {
    /// The text, without a byte-order mark. It is wiped when dropped, since it may be a key.
    pub text: Zeroizing<String>,
    /// Whether some bytes were not valid, and became U+FFFD.
    pub has_errors: bool,
}

/// Decodes UTF-8, or UTF-16 if a byte-order mark says so.
pub fn decode(bytes: &[u8]) -> Decoded {
    let (text, _, has_errors) = encoding_rs::UTF_8.decode(bytes);
    Decoded { text: text.into_owned().into(), has_errors }
}

/// `text` as one line, with no character that a terminal or a log would act on.
pub fn one_line(text: impl Display) -> String {
    text.to_string().replace(char::is_control, " ")
}
