//! Manufacturers' certificate revocation lists.

use std::collections::BTreeSet;

use x509_parser::asn1_rs::Tag;

use super::ber::Values;
use super::certificate::{Certificate, Name};
use super::key::Algorithm;

/// It counts however old it is, since a site may fetch it by hand.
#[derive(Clone, Debug)]
pub struct RevocationList {
    encoded: Vec<u8>,
    serials: BTreeSet<Vec<u8>>,
}

struct Parts<'a> {
    issuer: Name<'a>,
    entries: Values<'a>,
    to_be_signed: &'a [u8],
    algorithm: Algorithm<'a>,
    signature: &'a [u8],
}

impl RevocationList {
    /// Also gives the bytes that follow it.
    pub(in crate::enrol) fn parse(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (bytes, rest) = bytes.split_at(Values(bytes).encoded()?.len());
        let serial = |entries: &mut Values| Some(entries.sequence()?.unsigned()?.to_vec());
        let serials = Parts::parse(bytes)?.entries.each(serial)?.into_iter().collect();
        Some((Self { encoded: bytes.into(), serials }, rest))
    }

    /// Manufacturers reuse names, so a list with another key's signature is another issuer's.
    pub(super) fn revokes(&self, certificate: &Certificate, issuer: &Certificate) -> bool {
        self.serials.contains(certificate.serial)
            && Parts::parse(&self.encoded).is_some_and(|list| {
                list.issuer == certificate.issuer
                    && issuer.key.signed(&list.algorithm, list.to_be_signed, list.signature)
                        != Some(false)
            })
    }
}

impl<'a> Parts<'a> {
    fn parse(bytes: &'a [u8]) -> Option<Self> {
        let mut outer = Values(bytes).sequence()?;
        let to_be_signed = outer.encoded()?;
        let (algorithm, signature) = (Algorithm::parse(outer.sequence()?)?, outer.bits()?);
        let mut fields = Values(to_be_signed).sequence()?;
        let (_version, _algorithm) = (fields.unsigned(), fields.sequence()?);
        let issuer = Name::parse(fields.sequence()?)?;
        let mut time = || fields.take(Tag::UtcTime).or_else(|| fields.take(Tag::GeneralizedTime));
        let (_this_update, _next_update) = (time()?, time());
        let entries = fields.sequence().unwrap_or(Values(&[]));
        Some(Self { issuer, entries, to_be_signed, algorithm, signature })
    }
}
