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
    let mut decoder = encoding_rs::UTF_8.new_decoder();
    // The buffer never grows, so it leaves no copy of a key behind.
    let capacity = decoder.max_utf8_buffer_length(bytes.len()).unwrap_or(usize::MAX);
    let mut text = Zeroizing::new(String::with_capacity(capacity));
    let (_, _, has_errors) = decoder.decode_to_string(bytes, &mut text, true);
    Decoded { text, has_errors }
}

/// `text` as one line, with no character that a terminal or a log would act on.
pub fn one_line(text: impl Display) -> String {
    text.to_string().replace(char::is_control, " ")
}
