//! A cursor over asn1-rs's BER values. Whatever is malformed gives `None`.

use x509_parser::asn1_rs::{Any, Class, FromBer, Tag};

/// The values that are left to read.
#[derive(Clone, Copy)]
pub(super) struct Values<'a>(pub(super) &'a [u8]);

impl<'a> Values<'a> {
    pub(super) fn any(&mut self) -> Option<Any<'a>> {
        let (rest, value) = Any::from_ber(self.0).ok()?;
        self.0 = rest;
        Some(value)
    }

    /// The next value with its header, as it was encoded.
    pub(super) fn encoded(&mut self) -> Option<&'a [u8]> {
        let before = self.0;
        self.any()?;
        Some(&before[..before.len() - self.0.len()])
    }

    /// The contents of the next value if it has this tag. Otherwise the cursor stays.
    pub(super) fn take(&mut self, tag: Tag) -> Option<&'a [u8]> {
        self.take_in(Class::Universal, tag)
    }

    /// Likewise for the field `[number]`.
    pub(super) fn field(&mut self, number: u32) -> Option<Self> {
        self.take_in(Class::ContextSpecific, Tag(number)).map(Self)
    }

    pub(super) fn sequence(&mut self) -> Option<Self> {
        self.take(Tag::Sequence).map(Self)
    }

    /// A bit string's bytes.
    pub(super) fn bits(&mut self) -> Option<&'a [u8]> {
        self.take(Tag::BitString)?.get(1..)
    }

    /// An integer's bytes without leading zeros. Its sign bit is taken as a digit.
    pub(super) fn unsigned(&mut self) -> Option<&'a [u8]> {
        let bytes = self.take(Tag::Integer)?;
        Some(&bytes[bytes.iter().take_while(|&&byte| byte == 0).count()..])
    }

    /// A `BOOLEAN DEFAULT FALSE`.
    pub(super) fn flag(&mut self) -> bool {
        self.take(Tag::Boolean).is_some_and(|bytes| bytes.iter().any(|&byte| byte != 0))
    }

    /// Reads all that is left with `read`.
    pub(super) fn each<T>(mut self, read: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let mut items = Vec::new();
        while !self.0.is_empty() {
            items.push(read(&mut self)?);
        }
        Some(items)
    }

    fn take_in(&mut self, class: Class, tag: Tag) -> Option<&'a [u8]> {
        let mut ahead = *self;
        let value = ahead.any().filter(|value| value.class() == class && value.tag() == tag)?;
        *self = ahead;
        Some(value.data)
    }
}
