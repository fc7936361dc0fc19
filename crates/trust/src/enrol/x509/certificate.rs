//! The parts of a certificate that a chain check needs.

use std::fmt;
use std::ops::RangeInclusive;

use x509_parser::asn1_rs::{Any, GeneralizedTime, Tag, UtcTime};

use super::ber::Values;
use super::key::{Algorithm, Key};

/// tcg-kp-EKCertificate, 2.23.133.8.1, and anyExtendedKeyUsage, 2.5.29.37.0.
const EK_PURPOSES: [&[u8]; 2] = [b"\x67\x81\x05\x08\x01", b"\x55\x1d\x25\x00"];
const KEY_CERT_SIGN: u8 = 0x04;

pub(in crate::enrol) struct Certificate<'a> {
    /// The whole certificate, without any bytes that followed it.
    pub(in crate::enrol) encoded: &'a [u8],
    pub(in crate::enrol) key: Key<'a>,
    pub(super) serial: &'a [u8],
    pub(super) issuer: Name<'a>,
    pub(super) subject: Name<'a>,
    pub(super) extensions: Extensions,
    validity: Values<'a>,
    to_be_signed: &'a [u8],
    algorithm: Algorithm<'a>,
    signature: &'a [u8],
}

impl<'a> Certificate<'a> {
    pub(in crate::enrol) const MAX_LEN: usize = 8192;

    /// Reads the certificate at the start of an NV index, after any `TCG_PCCLIENT_STORED_CERT`
    /// header: a tag, a type and a length, then perhaps the tag of a `TCG_FULL_CERT`.
    pub(in crate::enrol) fn from_nv(stored: &'a [u8]) -> Option<Self> {
        match stored {
            [0x10, 0x01, 0, _, _, 0x10, 0x02, rest @ ..] | [0x10, 0x01, 0, _, _, rest @ ..] => {
                Self::parse(rest)
            }
            _ => Self::parse(stored),
        }
    }

    /// Reads the certificate at the start of `bytes`.
    pub(in crate::enrol) fn parse(bytes: &'a [u8]) -> Option<Self> {
        let encoded = Values(bytes).encoded().filter(|encoded| encoded.len() <= Self::MAX_LEN)?;
        let mut outer = Values(encoded).sequence()?;
        let to_be_signed = outer.encoded()?;
        let algorithm = Algorithm::parse(outer.sequence()?)?;
        let signature = outer.bits()?;

        let mut fields = Values(to_be_signed).sequence()?;
        let _version = fields.field(0);
        let serial = fields.unsigned()?;
        let signed_algorithm = Algorithm::parse(fields.sequence()?)?;
        let issuer = Name::parse(fields.sequence()?)?;
        let validity = fields.sequence()?;
        let subject = Name::parse(fields.sequence()?)?;
        let key = Key::parse(fields.encoded()?)?;
        let _unique_ids = (fields.field(1), fields.field(2));
        let extensions = match fields.field(3) {
            Some(mut field) => Extensions::parse(field.sequence()?)?,
            None => Extensions::default(),
        };
        (fields.0.is_empty() && signed_algorithm == algorithm).then_some(Self {
            encoded,
            key,
            serial,
            issuer,
            subject,
            extensions,
            validity,
            to_be_signed,
            algorithm,
            signature,
        })
    }

    pub(in crate::enrol) fn is_self_issued(&self) -> bool {
        self.issuer == self.subject
    }

    /// Gives `None` if the algorithm is unsupported.
    pub(super) fn is_signed_by(&self, issuer: &Self) -> Option<bool> {
        issuer.key.signed(&self.algorithm, self.to_be_signed, self.signature)
    }

    /// The times are in Unix seconds.
    pub(super) fn validity(&self) -> Option<RangeInclusive<i64>> {
        let mut times = self.validity;
        Some(seconds(&times.any()?)?..=seconds(&times.any()?)?)
    }
}

fn seconds(time: &Any) -> Option<i64> {
    let time = match time.tag() {
        Tag::UtcTime => UtcTime::from_bytes(time.data).ok()?.utc_adjusted_datetime(),
        Tag::GeneralizedTime => GeneralizedTime::from_bytes(time.data).ok()?.utc_datetime(),
        _ => return None,
    };
    Some(time.ok()?.unix_timestamp())
}

/// A name's attributes, whatever their order and string types. It only selects issuers to try.
#[derive(PartialEq)]
pub(super) struct Name<'a>(Vec<(&'a [u8], &'a [u8])>);

impl<'a> Name<'a> {
    /// How many characters an error shows.
    const MAX_SHOWN: usize = 120;

    pub(super) fn parse(sets: Values<'a>) -> Option<Self> {
        let attribute = |set: &mut Values<'a>| {
            let mut pair = set.sequence()?;
            Some((pair.take(Tag::Oid)?, pair.any()?.data))
        };
        let mut all = sets.each(|sets| Values(sets.take(Tag::Set)?).each(attribute))?.concat();
        all.sort_unstable();
        Some(Self(all))
    }
}

impl fmt::Display for Name<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let values: Vec<_> = self.0.iter().map(|pair| String::from_utf8_lossy(pair.1)).collect();
        write!(f, "{:.*}", Self::MAX_SHOWN, values.join(", "))
    }
}

#[derive(Default)]
pub(super) struct Extensions {
    pub(super) is_ca: bool,
    /// How many CAs may be below this one.
    pub(super) path_len: Option<u8>,
    pub(super) may_not_sign_certificates: bool,
    pub(super) not_for_eks: bool,
    /// Whether it has a restriction that is not checked here.
    pub(super) not_understood: bool,
}

impl Extensions {
    fn parse(list: Values) -> Option<Self> {
        let all = list.each(|list| {
            let mut fields = list.sequence()?;
            Some((fields.take(Tag::Oid)?, fields.flag(), Values(fields.take(Tag::OctetString)?)))
        })?;
        let mut found = Self::default();
        for (at, &(oid, critical, mut value)) in all.iter().enumerate() {
            if all[..at].iter().any(|earlier| earlier.0 == oid) {
                return None;
            }
            // The standard extensions are 2.5.29.n.
            match oid.strip_prefix(b"\x55\x1d") {
                // basicConstraints
                Some([19]) => {
                    let mut fields = value.sequence()?;
                    found.is_ca = fields.flag();
                    found.path_len = fields.unsigned().map(|digits| match digits {
                        [] => 0,
                        [count] => *count,
                        _ => u8::MAX,
                    });
                }
                // keyUsage
                Some([15]) => {
                    found.may_not_sign_certificates =
                        value.bits()?.first().is_none_or(|usages| usages & KEY_CERT_SIGN == 0);
                }
                // extKeyUsage
                Some([37]) => {
                    let purposes = value.sequence()?.each(|list| list.take(Tag::Oid))?;
                    found.not_for_eks = !purposes.iter().any(|oid| EK_PURPOSES.contains(oid));
                }
                // nameConstraints
                Some([30]) => found.not_understood = true,
                // Directory attributes, key identifiers, alternative names and policies describe
                // the TPM or its maker, and restrict nothing.
                Some([9 | 14 | 17 | 18 | 32 | 35]) => {}
                _ => found.not_understood |= critical,
            }
        }
        Some(found)
    }
}
