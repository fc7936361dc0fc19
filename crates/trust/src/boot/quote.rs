//! A TPM's signed statement of its PCRs.

use aws_lc_rs::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};
use tss_esapi::constants::tss::TPM2_GENERATED_VALUE;
use tss_esapi::interface_types::algorithm::HashingAlgorithm;
use tss_esapi::structures::{Attest, AttestInfo, PcrSelectionList};

use super::{PcrSelection, PcrValues};
use crate::enrol::{Enrolment, unmarshal};

/// A node's answer when asked for its PCRs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Quote {
    /// The `TPMS_ATTEST` from `TPM2_Quote`.
    pub attestation: Vec<u8>,
    /// The attestation key's DER-encoded ECDSA signature of it.
    pub signature: Vec<u8>,
    /// The values of the quoted PCRs, in ascending order of their numbers.
    pub values: Vec<[u8; 32]>,
}

impl Quote {
    /// Checks that `node`'s TPM made this quote of exactly `selection`, after `nonce` was chosen.
    pub fn verify(
        &self,
        node: &Enrolment,
        nonce: &[u8; 32],
        selection: PcrSelection,
    ) -> Result<PcrValues, BadQuote> {
        if !node.attestation_key.signed(&self.attestation, &self.signature) {
            return Err(BadQuote::Signature);
        }
        // A restricted key signs outside data too, but never data that starts with this value.
        if !self.attestation.starts_with(&TPM2_GENERATED_VALUE.to_be_bytes()) {
            return Err(BadQuote::NotAQuote);
        }
        let attest: Attest =
            unmarshal(&self.attestation, "quote").map_err(|_| BadQuote::NotAQuote)?;
        let AttestInfo::Quote { info } = attest.attested() else {
            return Err(BadQuote::NotAQuote);
        };
        if attest.extra_data().value() != nonce {
            return Err(BadQuote::Nonce);
        }
        if sha256_mask(info.pcr_selection()) != Some(selection.into()) {
            return Err(BadQuote::Selection(selection));
        }
        if digest(&SHA256, self.values.as_flattened()).as_ref() != info.pcr_digest().value() {
            return Err(BadQuote::Values);
        }
        PcrValues::new(selection, &self.values).ok_or(BadQuote::Values)
    }
}

/// The PCRs in `list`, provided that it names the SHA-256 bank once and no other.
fn sha256_mask(list: &PcrSelectionList) -> Option<u32> {
    match list.get_selections() {
        [bank] if bank.hashing_algorithm() == HashingAlgorithm::Sha256 => {
            Some(bank.selected().into_iter().map(u32::from).sum())
        }
        _ => None,
    }
}

/// Why a quote proves nothing.
#[derive(Clone, Copy, Debug, Eq, PartialEq, thiserror::Error)]
pub enum BadQuote {
    #[error(
        "the quote is not signed by the node's enrolled attestation key; \
         enrol the node again if its TPM was replaced"
    )]
    Signature,
    #[error("what the attestation key signed is not a quote made by its TPM")]
    NotAQuote,
    #[error("the quote answers another request, so it may be an old one")]
    Nonce,
    #[error("the quote does not cover exactly PCRs {0} of the SHA-256 bank")]
    Selection(PcrSelection),
    #[error("the PCR values are not the ones that the TPM quoted")]
    Values,
}

#[cfg(test)]
mod tests {
    use tss_esapi::constants::tss::*;

    use super::*;
    use crate::key::PrivateKey;

    /// A software key signs what a TPM would refuse to.
    #[test]
    fn only_a_tpms_own_quote_of_the_sha256_bank_counts() {
        let key = PrivateKey::generate().unwrap();
        let node = Enrolment {
            name: "node".parse().unwrap(),
            ek: key.public().fingerprint(),
            attestation_key: key.public(),
            node_key: key.public(),
        };
        let (nonce, values) = ([7; 32], vec![[1; 32]; 8]);
        let verify = |magic: u32, kind: u16, body: &[u8]| {
            // No signer, the nonce, then no clock or firmware.
            let common = [&[0, 0, 0, 32][..], &nonce, &[0; 25]].concat();
            let attestation =
                [&magic.to_be_bytes()[..], &kind.to_be_bytes(), &common, body].concat();
            let signature = key.signature(&attestation).unwrap();
            let quote = Quote { attestation, signature, values: values.clone() };
            quote.verify(&node, &nonce, PcrSelection::default()).err()
        };
        let of = |banks: &[u16]| {
            let mut body = (banks.len() as u32).to_be_bytes().to_vec();
            for bank in banks {
                body.extend(bank.to_be_bytes().into_iter().chain([3, 0xff, 0, 0]));
            }
            [&body[..], &[0, 32], digest(&SHA256, values.as_flattened()).as_ref()].concat()
        };
        let (magic, quote, good) =
            (TPM2_GENERATED_VALUE, TPM2_ST_ATTEST_QUOTE, of(&[TPM2_ALG_SHA256]));
        assert_eq!(verify(magic, quote, &good), None);
        assert_eq!(verify(magic - 1, quote, &good), Some(BadQuote::NotAQuote));
        assert_eq!(verify(magic, TPM2_ST_ATTEST_CERTIFY, &[0; 4]), Some(BadQuote::NotAQuote));
        for banks in [&[][..], &[TPM2_ALG_SM3_256], &[TPM2_ALG_SHA256, TPM2_ALG_SHA1]] {
            let refused = Some(BadQuote::Selection(PcrSelection::default()));
            assert_eq!(verify(magic, quote, &of(banks)), refused);
        }
    }
}
