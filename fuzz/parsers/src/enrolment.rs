//! What anyone may send to be enrolled: TPM structures, and manufacturers' certificates.
//!
//! Some parsers run only once a signature contains, so their inputs are signed here first.

use std::sync::LazyLock;

use authkey_trust::boot::{PcrSelection, PcrValues, Quote};
use authkey_trust::enrol::{EkPolicy, PendingEnrolment, Request};
use aws_lc_rs::digest::{SHA256, digest};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyUsagePurpose, PublicKeyData,
};

use crate::samples::*;
use crate::{Target, contains, texts};

const NONCE: [u8; 32] = [7; 32];
const PCRS: [[u8; 32]; 8] = [[1; 32]; 8];
const MODULUS: [u8; 256] = [0xc5; 256];

pub const TARGET: Target = Target(&[
    (endorsement_key, || vec![ecc_ek(), rsa_ek()]),
    (attestation_key, || vec![request().ak_public]),
    (node_key, || vec![request().node_public]),
    (certification, || vec![request().attestation]),
    (quoted, || vec![quote().attestation]),
    (stored_certificate, stored_certificates),
    (signed_ek, || MANUFACTURER.eks.iter().flat_map(|ek| both_lengths(&signed_part(ek))).collect()),
    (signed_ca, || both_lengths(&signed_part(&MANUFACTURER.ca)).into()),
    (manufacturers, || texts(&[&MANUFACTURER.root[..], roots().to_pem().as_bytes()])),
]);

static EK: LazyLock<Signer> = LazyLock::new(|| Signer::new(4));
static MANUFACTURER: LazyLock<Manufacturer> = LazyLock::new(Manufacturer::new);
static REQUEST: LazyLock<Request> = LazyLock::new(|| {
    let node_public = signing_key(&NODE_KEY, "00040472");
    let attestation = attestation("8017", &[&sized(&tpm_name(&node_public)), &sized(&[])]);
    Request {
        ek_public: ecc_ek(),
        ek_certificate: Some(MANUFACTURER.eks[0].clone()),
        ek_issuers: Vec::new(),
        ak_public: signing_key(&ATTESTATION_KEY, "00050472"),
        node_public,
        signature: ATTESTATION_KEY.signature(&attestation),
        attestation,
    }
});

/// A root, a CA below it, and that CA's certificates for an ECC and an RSA endorsement key.
struct Manufacturer {
    root_key: Signer,
    ca_key: Signer,
    root: Vec<u8>,
    ca: Vec<u8>,
    eks: [Vec<u8>; 2],
}

struct RsaKey(Vec<u8>);

impl PublicKeyData for RsaKey {
    fn der_bytes(&self) -> &[u8] {
        &self.0
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        &rcgen::PKCS_RSA_SHA256
    }
}

impl Manufacturer {
    fn new() -> Self {
        let [mut root, mut ca, mut ek] = ["root", "ca", "tpm"].map(|name| {
            let mut params = CertificateParams::new([name.to_owned()]).unwrap();
            params.distinguished_name.push(DnType::CommonName, name);
            params.distinguished_name.push(DnType::OrganizationName, "maker");
            params
        });
        for (params, below) in [(&mut root, 1), (&mut ca, 0)] {
            params.is_ca = IsCa::Ca(BasicConstraints::Constrained(below));
            params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        }
        ek.extended_key_usages = vec![ExtendedKeyUsagePurpose::Other(vec![2, 23, 133, 8, 1])];
        let rsa = RsaKey(der(0x30, &[&der(2, &[&[0], &MODULUS]), &der(2, &[&[1, 0, 1]])]));
        let (root_key, ca_key) = (Signer::new(5), Signer::new(6));
        let (by_root, by_ca) =
            (Issuer::from_params(&root, &root_key), Issuer::from_params(&ca, &ca_key));
        let bytes = |made: Result<rcgen::Certificate, _>| made.unwrap().der().to_vec();
        Self {
            root: bytes(root.self_signed(&root_key)),
            ca: bytes(ca.signed_by(&ca_key, &by_root)),
            eks: [ek.signed_by(&*EK, &by_ca), ek.signed_by(&rsa, &by_ca)].map(bytes),
            root_key,
            ca_key,
        }
    }

    /// Which of the two endorsement keys `certificate` vouches for, under the root and `ca`.
    fn vouches(&self, ca: &[u8], certificate: &[u8]) -> Option<usize> {
        let policy = EkPolicy::Certified {
            roots: vec![self.root.clone().into()],
            intermediates: vec![ca.to_vec().into()],
            revocation_lists: Vec::new(),
        };
        [ecc_ek(), rsa_ek()].into_iter().position(|ek_public| {
            let request =
                Request { ek_public, ek_certificate: Some(certificate.into()), ..request() };
            let refusal = policy.check(&request, now()).err().map(|why| why.to_string());
            refusal.inspect(|why| assert!(!why.contains(char::is_control))).is_none()
        })
    }
}

pub(crate) fn request() -> Request {
    REQUEST.clone()
}

pub(crate) fn quote() -> Quote {
    let first_eight = hex::decode("00000001000b03ff0000").unwrap();
    let values = sized(digest(&SHA256, PCRS.as_flattened()).as_ref());
    signed_quote(&attestation("8018", &[&first_eight, &values]))
}

pub(crate) fn boot_state() -> PcrValues {
    quote().verify(&enrolment(), &NONCE, PcrSelection::default()).unwrap()
}

fn begin(request: Request) -> Option<()> {
    PendingEnrolment::begin_without_policy(node(), &request).ok().map(drop)
}

fn endorsement_key(bytes: &[u8]) -> Option<()> {
    begin(Request { ek_public: bytes.into(), ..request() })
}

fn attestation_key(bytes: &[u8]) -> Option<()> {
    begin(Request { ak_public: bytes.into(), ..request() })?;
    // Restricted, signing, and confined to its TPM.
    assert_eq!(u32::from_be_bytes(bytes[4..8].try_into().unwrap()) & 0x7_0032, 0x5_0032);
    Some(())
}

fn node_key(bytes: &[u8]) -> Option<()> {
    begin(Request { node_public: bytes.into(), ..request() })?;
    assert_eq!(bytes, REQUEST.node_public);
    Some(())
}

fn certification(bytes: &[u8]) -> Option<()> {
    let signature = ATTESTATION_KEY.signature(bytes);
    begin(Request { attestation: bytes.into(), signature, ..request() })?;
    assert!(
        bytes.starts_with(b"\xffTCG\x80\x17") && contains(bytes, &tpm_name(&REQUEST.node_public))
    );
    Some(())
}

fn quoted(bytes: &[u8]) -> Option<()> {
    signed_quote(bytes).verify(&enrolment(), &NONCE, PcrSelection::default()).ok()?;
    assert!(bytes.starts_with(b"\xffTCG\x80\x18") && contains(bytes, &NONCE));
    assert!(bytes.ends_with(digest(&SHA256, PCRS.as_flattened()).as_ref()));
    Some(())
}

/// However loosely it is wrapped, only what the CA signed may pass.
fn stored_certificate(bytes: &[u8]) -> Option<()> {
    let which = MANUFACTURER.vouches(&MANUFACTURER.ca, bytes)?;
    assert!(contains(bytes, &signed_part(&MANUFACTURER.eks[which])));
    Some(())
}

fn stored_certificates() -> Vec<Vec<u8>> {
    let [ecc, rsa] = &MANUFACTURER.eks;
    vec![rsa.clone(), [b"\x10\x01\0\0\0\x10\x02", &ecc[..], &[0xff; 8]].concat()]
}

fn signed_ek(bytes: &[u8]) -> Option<()> {
    let which = MANUFACTURER.vouches(&MANUFACTURER.ca, &MANUFACTURER.ca_key.certificate(bytes))?;
    assert!(contains(bytes, [EK.point(), &MODULUS][which]));
    Some(())
}

fn signed_ca(bytes: &[u8]) -> Option<()> {
    MANUFACTURER.vouches(&MANUFACTURER.root_key.certificate(bytes), &MANUFACTURER.eks[0])?;
    let (x, basic_constraints) = (&MANUFACTURER.ca_key.point()[1..33], b"\x55\x1d\x13");
    assert!(contains(bytes, x) && contains(bytes, basic_constraints));
    Some(())
}

fn manufacturers(bytes: &[u8]) -> Option<()> {
    EkPolicy::from_files([("file", bytes)]).ok().map(drop)
}

/// A sequence of more than 255 bytes as it is, and with an indefinite length.
fn both_lengths(sequence: &[u8]) -> [Vec<u8>; 2] {
    [sequence.into(), [&[0x30, 0x80], &sequence[4..], &[0, 0]].concat()]
}

/// A `TPM2B`.
fn sized(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u16).to_be_bytes(), bytes].concat()
}

fn tpm_name(public: &[u8]) -> Vec<u8> {
    [&[0, 0x0b], digest(&SHA256, public).as_ref()].concat()
}

/// A `TPMT_PUBLIC` on P-256 with no policy. Its `attributes` and `algorithms` are in hex.
fn ecc_key(key: &Signer, attributes: &str, algorithms: &str) -> Vec<u8> {
    let head = hex::decode(format!("0023000b{attributes}0000{algorithms}00030010")).unwrap();
    let (x, y) = key.point()[1..].split_at(32);
    [head, sized(x), sized(y)].concat()
}

/// No cipher; ECDSA with SHA-256.
fn signing_key(key: &Signer, attributes: &str) -> Vec<u8> {
    ecc_key(key, attributes, "00100018000b")
}

/// AES-128 in CFB mode; no scheme.
fn ecc_ek() -> Vec<u8> {
    ecc_key(&EK, "000300b2", "0006008000430010")
}

fn rsa_ek() -> Vec<u8> {
    let head = hex::decode("0001000b000300b200000006008000430010080000000000").unwrap();
    [head, sized(&MODULUS)].concat()
}

/// A `TPMS_ATTEST` with no signer, clock or firmware. Its `kind` is in hex.
fn attestation(kind: &str, body: &[&[u8]]) -> Vec<u8> {
    let head = hex::decode(format!("ff544347{kind}0000")).unwrap();
    [head, sized(&NONCE), vec![0; 25], body.concat()].concat()
}

fn signed_quote(attestation: &[u8]) -> Quote {
    let signature = ATTESTATION_KEY.signature(attestation);
    Quote { attestation: attestation.into(), signature, values: PCRS.into() }
}
