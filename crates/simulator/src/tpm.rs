//! The few commands of a TPM that the authority sees the results of (TPM 2.0 Library, Part 2).

use aws_lc_rs::agreement::{self, ECDH_P256, UnparsedPublicKey};
use aws_lc_rs::cipher::{AES_128, DecryptingKey, DecryptionContext, UnboundCipherKey};
use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::error::Unspecified;
use aws_lc_rs::kdf::{self, KbkdfCtrHmacAlgorithmId, SskdfDigestAlgorithmId};
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair, KeyPair};

use authkey_cluster::wire::QuoteChallenge;
use authkey_trust::boot::Quote;
use authkey_trust::enrol::{self, Challenge};
use authkey_trust::{Fingerprint, NodeSigner};

const ALG_SHA256: [u8; 2] = [0, 0x0b];
/// `fixedTPM`, `fixedParent`, `sensitiveDataOrigin`, `userWithAuth`, `noDA` and `sign`.
const SIGNING: u32 = 0x0004_0472;
const RESTRICTED: u32 = 0x0001_0000;
const ATTEST_CERTIFY: u16 = 0x8017;
const ATTEST_QUOTE: u16 = 0x8018;

/// A TPM in memory. Its keys follow from its serial, so they are no secret.
#[derive(Debug)]
pub struct SimulatedTpm {
    ek: agreement::PrivateKey,
    ak: EcdsaKeyPair,
    node: EcdsaKeyPair,
    /// Its manufacturer's certificate for its endorsement key.
    pub certificate: Option<Vec<u8>>,
    /// What each of its PCRs holds.
    pub pcr: [u8; 32],
}

impl SimulatedTpm {
    pub fn new(serial: &str) -> Self {
        let derive = |role| {
            let scalar = digest(&SHA256, format!("{role} {serial}").as_bytes());
            let key = agreement::PrivateKey::from_private_key(&ECDH_P256, scalar.as_ref());
            (scalar, key.expect("all but one digest in 2^32 is a scalar"))
        };
        let signing = |role| {
            let (scalar, key) = derive(role);
            let algorithm = &ECDSA_P256_SHA256_ASN1_SIGNING;
            EcdsaKeyPair::from_private_key_and_public_key(algorithm, scalar.as_ref(), &point(&key))
                .expect("the halves match")
        };
        let (ek, ak, node) = (derive("ek").1, signing("ak"), signing("node"));
        Self { ek, ak, node, certificate: None, pcr: [1; 32] }
    }

    /// Its endorsement key, as an uncompressed point.
    pub fn ek_point(&self) -> Vec<u8> {
        point(&self.ek)
    }

    pub fn ek(&self) -> Fingerprint {
        enrol::ek_fingerprint(&self.ek_public()).expect("it is a P-256 key")
    }

    pub fn request(&self) -> enrol::Request {
        let node_public = public_area(SIGNING, self.node.public_key().as_ref());
        let certified = [sized(&name(&node_public)), sized(&[])].concat();
        let (attestation, signature) = self.attest(ATTEST_CERTIFY, &[], &certified);
        enrol::Request {
            ek_public: self.ek_public(),
            ek_certificate: self.certificate.clone(),
            ek_issuers: Vec::new(),
            ak_public: self.ak_public(),
            node_public,
            attestation,
            signature,
        }
    }

    /// `TPM2_ActivateCredential`, without its check of the challenge's integrity.
    pub fn activate(&self, challenge: &Challenge) -> Option<enrol::Response> {
        let (x, rest) = split_sized(&challenge.encrypted_seed)?;
        let theirs = UnparsedPublicKey::new(&ECDH_P256, [&[4], x, split_sized(rest)?.0].concat());
        let (mut seed, mut key) = ([0; 32], [0; 16]);
        let kdf_e = kdf::get_sskdf_digest_algorithm(SskdfDigestAlgorithmId::Sha256)?;
        let parties = [b"IDENTITY\0", x, &self.ek_point()[1..33]].concat();
        agreement::agree(&self.ek, theirs, Unspecified, |shared| {
            kdf::sskdf_digest(kdf_e, shared, &parties, &mut seed)
        })
        .ok()?;
        let kdf_a = kdf::get_kbkdf_ctr_hmac_algorithm(KbkdfCtrHmacAlgorithmId::Sha256)?;
        let context = [&b"STORAGE\0"[..], &name(&self.ak_public()), &128u32.to_be_bytes()].concat();
        kdf::kbkdf_ctr_hmac(kdf_a, &seed, &context, &mut key).ok()?;
        let mut secret = split_sized(&challenge.credential_blob)?.1.to_vec();
        let cipher = DecryptingKey::cfb128(UnboundCipherKey::new(&AES_128, &key).ok()?).ok()?;
        cipher.decrypt(&mut secret, DecryptionContext::Iv128([0; 16].into())).ok()?;
        Some(enrol::Response::new(split_sized(&secret)?.0))
    }

    /// `TPM2_Quote`.
    pub fn quote(&self, QuoteChallenge { nonce, selection }: QuoteChallenge) -> Quote {
        let values = vec![self.pcr; selection.indexes().count()];
        let mask = u32::from(selection).to_le_bytes();
        let summary = sized(digest(&SHA256, values.as_flattened()).as_ref());
        let body = [&1u32.to_be_bytes()[..], &ALG_SHA256, &[3], &mask[..3], &summary].concat();
        let (attestation, signature) = self.attest(ATTEST_QUOTE, &nonce, &body);
        Quote { attestation, signature, values }
    }

    /// A `TPMS_ATTEST` with no signer, clock or firmware, and its signature.
    fn attest(&self, kind: u16, extra: &[u8], body: &[u8]) -> (Vec<u8>, Vec<u8>) {
        let head = [&b"\xffTCG"[..], &kind.to_be_bytes(), &sized(&[]), &sized(extra), &[0; 25]];
        let attestation = [&head.concat(), body].concat();
        let signature = sign(&self.ak, &attestation).expect("there is randomness");
        (attestation, signature)
    }

    /// Nothing vouches for an endorsement key's attributes, so the authority reads none.
    fn ek_public(&self) -> Vec<u8> {
        public_area(SIGNING, &self.ek_point())
    }

    fn ak_public(&self) -> Vec<u8> {
        public_area(SIGNING | RESTRICTED, self.ak.public_key().as_ref())
    }
}

impl NodeSigner for &SimulatedTpm {
    type Error = Unspecified;

    fn sign(&mut self, message: &[u8]) -> Result<Vec<u8>, Unspecified> {
        sign(&self.node, message)
    }
}

fn sign(key: &EcdsaKeyPair, message: &[u8]) -> Result<Vec<u8>, Unspecified> {
    Ok(key.sign(&SystemRandom::new(), message)?.as_ref().into())
}

fn point(key: &agreement::PrivateKey) -> Vec<u8> {
    key.compute_public_key().expect("it is a P-256 key").as_ref().into()
}

/// The `TPMT_PUBLIC` of a key for ECDSA on P-256 with SHA-256.
fn public_area(attributes: u32, point: &[u8]) -> Vec<u8> {
    const ECC: [u8; 2] = [0, 0x23];
    const NULL: [u8; 2] = [0, 0x10];
    const ECDSA: [u8; 2] = [0, 0x18];
    const P256: [u8; 2] = [0, 3];
    let parameters = [NULL, ECDSA, ALG_SHA256, P256, NULL];
    let (policy, x, y) = (sized(&[]), sized(&point[1..33]), sized(&point[33..]));
    [&ECC[..], &ALG_SHA256, &attributes.to_be_bytes(), &policy, parameters.as_flattened(), &x, &y]
        .concat()
}

fn name(public_area: &[u8]) -> Vec<u8> {
    [&ALG_SHA256, digest(&SHA256, public_area).as_ref()].concat()
}

/// A `TPM2B`.
fn sized(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u16).to_be_bytes(), bytes].concat()
}

/// The contents of the `TPM2B` that `bytes` start with, and what follows it.
fn split_sized(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (len, rest) = bytes.split_first_chunk()?;
    rest.split_at_checked(u16::from_be_bytes(*len).into())
}
