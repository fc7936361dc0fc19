//! Valid values to make seeds of. Keys and times are fixed, so that a failure can be run again.

use std::net::IpAddr;
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use authkey_policy::{Policy, Requester};
use authkey_proto::shared::{Member, SharedKey};
use authkey_proto::{Attempt, Format, Identity, JobId, Key, Method, NodeName, Role};
use authkey_trust::enrol::Enrolment;
use authkey_trust::{
    ExternalKey, Grant, NodeCertificate, NodeSigner, PublicKey, Roots, SigningAuthority,
};
use aws_lc_rs::agreement::{ECDH_P256, PrivateKey};
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair, KeyPair};

pub const HOUR: Duration = Duration::from_secs(3600);
pub const IP: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 1));

pub static NODE_KEY: LazyLock<Signer> = LazyLock::new(|| Signer::new(1));
pub static ATTESTATION_KEY: LazyLock<Signer> = LazyLock::new(|| Signer::new(2));
pub static AUTHORITY: LazyLock<SigningAuthority> = LazyLock::new(|| {
    SigningAuthority::with_external_key(Box::new(Signer::new(3)), None, now()).unwrap()
});

/// A P-256 key that everyone knows.
pub struct Signer(pub EcdsaKeyPair);

impl Signer {
    pub fn new(number: u8) -> Self {
        let private = [number; 32];
        let public = PrivateKey::from_private_key(&ECDH_P256, &private).unwrap();
        let public = public.compute_public_key().unwrap();
        let kind = &ECDSA_P256_SHA256_ASN1_SIGNING;
        Self(
            EcdsaKeyPair::from_private_key_and_public_key(kind, &private, public.as_ref()).unwrap(),
        )
    }

    pub fn point(&self) -> &[u8] {
        self.0.public_key().as_ref()
    }

    pub fn signature(&self, message: &[u8]) -> Vec<u8> {
        self.0.sign(&SystemRandom::new(), message).unwrap().as_ref().into()
    }

    /// The certificate in which this key signs `to_be_signed`, whatever that holds.
    pub fn certificate(&self, to_be_signed: &[u8]) -> Vec<u8> {
        const ECDSA_WITH_SHA256: &[u8] = b"\x30\x0a\x06\x08\x2a\x86\x48\xce\x3d\x04\x03\x02";
        let signature = der(3, &[&[0], &self.signature(to_be_signed)]);
        der(0x30, &[to_be_signed, ECDSA_WITH_SHA256, &signature])
    }
}

impl ExternalKey for Signer {
    fn public(&self) -> PublicKey {
        authkey_proto::rpc::decode(&authkey_proto::rpc::encode(&self.point())).unwrap()
    }

    fn sign(&self, message: &[u8]) -> Option<Vec<u8>> {
        Some(self.signature(message))
    }
}

impl NodeSigner for &Signer {
    type Error = ();

    fn sign(&mut self, message: &[u8]) -> Result<Vec<u8>, ()> {
        Ok(self.signature(message))
    }
}

impl rcgen::PublicKeyData for Signer {
    fn der_bytes(&self) -> &[u8] {
        self.point()
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        &rcgen::PKCS_ECDSA_P256_SHA256
    }
}

impl rcgen::SigningKey for Signer {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
        Ok(self.signature(message))
    }
}

pub fn der(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
    let contents = parts.concat();
    let length = match (contents.len() as u16).to_be_bytes() {
        [0, low @ ..0x80] => vec![low],
        [0, low] => vec![0x81, low],
        [high, low] => vec![0x82, high, low],
    };
    [vec![tag], length, contents].concat()
}

/// The part of a certificate that its signature covers.
pub fn signed_part(certificate: &[u8]) -> Vec<u8> {
    x509_parser::parse_x509_certificate(certificate).unwrap().1.tbs_certificate.as_ref().into()
}

pub fn now() -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000)
}

pub fn job() -> JobId {
    "42".parse().unwrap()
}

pub fn node() -> NodeName {
    "n1".parse().unwrap()
}

pub fn identity() -> Identity {
    Identity { job: job(), uid: 1000, node: node() }
}

pub fn shared_key() -> SharedKey {
    SharedKey::new([0xab; 16])
}

pub fn attempt() -> Attempt {
    Attempt {
        role: Role::Caller,
        caller: (IP, 40_000).into(),
        listener: "[2001:db8::2]:5000".parse().unwrap(),
        key: Key::Shared(shared_key()),
        method: Some(Method::Tpm),
        nonce: Some([1; 16]),
    }
}

pub fn enrolment() -> Enrolment {
    let format = Format { name: "enrolment record", tag: *b"AKEN", version: 1, max_len: 512 };
    let fields = (node(), [0xee_u8; 32], ATTESTATION_KEY.point(), NODE_KEY.point());
    Enrolment::from_bytes(&format.encode(&fields).unwrap()).unwrap()
}

pub fn roots() -> Roots {
    AUTHORITY.root().clone().into()
}

pub fn node_certificate() -> NodeCertificate {
    AUTHORITY.certify(&enrolment(), &[IP, attempt().listener.ip()], now(), HOUR).unwrap()
}

pub fn grant() -> Grant {
    AUTHORITY.sign_grant(&enrolment(), job(), 1000, now(), HOUR).unwrap()
}

pub fn policy() -> Policy {
    let mut policy = Policy::default();
    let by = Requester { uid: 1000, job: Some(job()) };
    policy.renew_run(&identity(), 7, now() + HOUR, now()).unwrap();
    policy.create(&by, shared_key(), HOUR, now()).unwrap();
    for member in [Member::Job(job()), Member::Uid(1001)] {
        policy.allow(&by, &shared_key(), member, None, now()).unwrap();
    }
    policy.revoke_job(1000, "41".parse().unwrap(), HOUR, now()).unwrap();
    policy
}
