//! A manufacturer that encodes its certificates itself, so that it can break the rules of DER.

use std::sync::LazyLock;

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::rsa;
use aws_lc_rs::signature::{KeyPair, RSA_PKCS1_SHA256};
use tss_esapi::abstraction::{AsymmetricAlgorithmSelection, DefaultKey, ek};
use tss_esapi::interface_types::ecc::EccCurve;
use tss_esapi::interface_types::key_bits::RsaKeyBits;
use tss_esapi::structures::{EccPoint, Public};
use tss_esapi::traits::Marshall;

use crate::key::PrivateKey;

pub const SEQUENCE: u8 = 0x30;
pub const NULL: &[u8] = &[5, 0];
pub const TRUE: &[u8] = &[1, 1, 0xff];
pub const FALSE: &[u8] = &[1, 1, 0];
pub const EK_PURPOSE: &[u8] = b"\x06\x05\x67\x81\x05\x08\x01";

/// How lengths are written.
#[derive(Clone, Copy, PartialEq)]
pub enum Lengths {
    Minimal,
    Long,
    Indefinite,
}

impl Lengths {
    pub fn value(self, tag: u8, parts: &[&[u8]]) -> Vec<u8> {
        let contents = parts.concat();
        let [high, low] = u16::try_from(contents.len()).unwrap().to_be_bytes();
        let length = match (self, high, low) {
            (Self::Indefinite, ..) if tag & 0x20 != 0 => {
                return [&[tag, 0x80], &contents[..], &[0, 0]].concat();
            }
            (Self::Long, ..) => vec![0x83, 0, high, low],
            (_, 0, ..0x80) => vec![low],
            (_, 0, _) => vec![0x81, low],
            _ => vec![0x82, high, low],
        };
        [vec![tag], length, contents].concat()
    }
}

pub fn der(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
    Lengths::Minimal.value(tag, parts)
}

/// The object identifier 1.2.840.113549.1.1.`last`.
pub fn pkcs1(last: u8) -> Vec<u8> {
    der(6, &[b"\x2a\x86\x48\x86\xf7\x0d\x01\x01", &[last]])
}

/// The extension 2.5.29.`last`.
pub fn extension(last: u8, critical: &[u8], value: &[u8]) -> Vec<u8> {
    der(SEQUENCE, &[&[6, 3, 0x55, 0x1d, last], critical, &der(4, &[value])])
}

pub enum Key {
    Rsa(&'static rsa::KeyPair),
    Ecc(PrivateKey),
}

impl Key {
    /// One of three, since they are slow to make.
    pub fn rsa(which: usize) -> Self {
        static KEYS: LazyLock<[rsa::KeyPair; 3]> = LazyLock::new(|| {
            [(); 3].map(|()| rsa::KeyPair::generate(rsa::KeySize::Rsa2048).unwrap())
        });
        Self::Rsa(&KEYS[which])
    }

    pub fn ecc() -> Self {
        Self::Ecc(PrivateKey::generate().unwrap())
    }

    /// Its `TPMT_PUBLIC` as an endorsement key.
    pub fn as_ek(&self) -> Vec<u8> {
        let kind = match self {
            Self::Rsa(_) => AsymmetricAlgorithmSelection::Rsa(RsaKeyBits::Rsa2048),
            Self::Ecc(_) => AsymmetricAlgorithmSelection::Ecc(EccCurve::NistP256),
        };
        let mut public = ek::create_ek_public_from_default_template_2(kind, DefaultKey).unwrap();
        let number = self.number();
        match &mut public {
            Public::Rsa { unique, .. } => *unique = number.try_into().unwrap(),
            Public::Ecc { unique, .. } => {
                let (x, y) = number[1..].split_at(32);
                *unique = EccPoint::new(x.try_into().unwrap(), y.try_into().unwrap());
            }
            _ => unreachable!(),
        }
        public.marshall().unwrap()
    }

    /// The modulus or the point.
    fn number(&self) -> Vec<u8> {
        match self {
            // After the headers of a sequence and an integer, and a zero for the sign.
            Self::Rsa(key) => key.public_key().as_ref()[9..][..256].into(),
            Self::Ecc(key) => key.public().0,
        }
    }

    fn sign(&self, message: &[u8]) -> Vec<u8> {
        match self {
            Self::Rsa(key) => {
                let mut signature = vec![0; key.public_modulus_len()];
                key.sign(&RSA_PKCS1_SHA256, &SystemRandom::new(), message, &mut signature).unwrap();
                signature
            }
            Self::Ecc(key) => key.signature(message).unwrap(),
        }
    }
}

/// `key` must be on a curve.
pub fn revocation_list(issuer: &str, key: &Key, serials: &[u8]) -> Vec<u8> {
    let algorithm = der(SEQUENCE, &[b"\x06\x08\x2a\x86\x48\xce\x3d\x04\x03\x02"]);
    let pair = |part: &str| der(SEQUENCE, &[&[6, 3, 0x55, 4, 3], &der(12, &[part.as_bytes()])]);
    let name = der(SEQUENCE, &[&der(0x31, &[&pair("maker"), &pair(issuer)])]);
    let time = der(23, &[b"200101000000Z"]);
    let entry = |serial: &u8| der(SEQUENCE, &[&[2, 2, 0, *serial], &time]);
    let entries = Vec::from_iter(serials.iter().flat_map(entry));
    let entries = if serials.is_empty() { entries } else { der(SEQUENCE, &[&entries]) };
    let to_be_signed = der(SEQUENCE, &[&[2, 1, 1], &algorithm, &name, &time, &time, &entries]);
    der(SEQUENCE, &[&to_be_signed, &algorithm, &der(3, &[&[0], &key.sign(&to_be_signed)])])
}

/// A certificate but for its keys. The byte strings are encoded values.
#[derive(Clone)]
pub struct Draft {
    pub lengths: Lengths,
    pub serial: Vec<u8>,
    pub issuer: Vec<&'static str>,
    pub subject: Vec<&'static str>,
    pub validity: [&'static str; 2],
    pub extensions: Vec<Vec<u8>>,
    /// The fields of the algorithm of an RSA key, and of an RSA signature.
    pub rsa_key: Vec<u8>,
    pub rsa_signature: Vec<u8>,
    /// What precedes an RSA key's modulus in its integer.
    pub modulus_prefix: &'static [u8],
}

impl Draft {
    pub fn ek(issuer: &'static str) -> Self {
        Self {
            lengths: Lengths::Minimal,
            serial: vec![1],
            issuer: vec!["maker", issuer],
            subject: vec!["tpm"],
            validity: ["200101000000Z", "99991231235959Z"],
            extensions: vec![extension(37, &[], &der(SEQUENCE, &[EK_PURPOSE]))],
            rsa_key: [&pkcs1(1), NULL].concat(),
            rsa_signature: [&pkcs1(11), NULL].concat(),
            modulus_prefix: &[0],
        }
    }

    pub fn ca(subject: &'static str, issuer: &'static str) -> Self {
        let extensions = vec![extension(19, TRUE, &der(SEQUENCE, &[TRUE]))];
        Self { subject: vec!["maker", subject], extensions, ..Self::ek(issuer) }
    }

    pub fn sign(&self, key: &Key, issuer: &Key) -> Vec<u8> {
        let value = |tag, parts: &[&[u8]]| self.lengths.value(tag, parts);
        let sequence = |parts: &[&[u8]]| value(SEQUENCE, parts);
        let name = |parts: &[&str]| {
            let pair =
                |part: &&str| sequence(&[&[6, 3, 0x55, 4, 3], &value(12, &[part.as_bytes()])]);
            let pairs: Vec<_> = parts.iter().flat_map(pair).collect();
            sequence(&[&if pairs.is_empty() { pairs } else { value(0x31, &[&pairs]) }])
        };
        let time = |text: &str| value(if text.len() == 15 { 24 } else { 23 }, &[text.as_bytes()]);
        let algorithm = sequence(&[match issuer {
            Key::Rsa(_) => &self.rsa_signature,
            Key::Ecc(_) => b"\x06\x08\x2a\x86\x48\xce\x3d\x04\x03\x02",
        }]);
        let (key_algorithm, bits) = match key {
            Key::Rsa(_) => {
                // An issuer's key goes to aws-lc as it is, so only an EK's may be loose.
                let lengths = if self.subject.len() == 2 { Lengths::Minimal } else { self.lengths };
                let modulus = lengths.value(2, &[self.modulus_prefix, &key.number()]);
                (self.rsa_key.clone(), lengths.value(SEQUENCE, &[&modulus, &[2, 3, 1, 0, 1]]))
            }
            Key::Ecc(_) => {
                let curve = value(6, &[b"\x2a\x86\x48\xce\x3d\x03\x01\x07"]);
                ([value(6, &[b"\x2a\x86\x48\xce\x3d\x02\x01"]), curve].concat(), key.number())
            }
        };
        let to_be_signed = sequence(&[
            &value(0xa0, &[&[2, 1, 2]]),
            &value(2, &[&self.serial]),
            &algorithm,
            &name(&self.issuer),
            &sequence(&[&time(self.validity[0]), &time(self.validity[1])]),
            &name(&self.subject),
            &sequence(&[&sequence(&[&key_algorithm]), &value(3, &[&[0], &bits])]),
            &value(0xa3, &[&sequence(&[&self.extensions.concat()])]),
        ]);
        sequence(&[&to_be_signed, &algorithm, &value(3, &[&[0], &issuer.sign(&to_be_signed)])])
    }
}
