//! Our own certificates, grants and stored formats, and the handshake that shows them.

use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use authkey_policy::Policy;
use authkey_proto::{Clock, Key, rpc};
use authkey_trust::boot::PcrValues;
use authkey_trust::enrol::{Challenge, Enrolment, Request, Response};
use authkey_trust::handshake::TlsEndpoint;
use authkey_trust::mtls::{Claim, ClientIdentity};
use authkey_trust::{Grant, JobCredential, NodeCertificate, Root, Roots, SigningAuthority};

use crate::samples::*;
use crate::{Target, contains, enrolment, member, texts};

/// A parser for a type with `from_bytes` and `to_bytes`, seeded with one value.
macro_rules! stored {
    ($type:ty, $seed:expr) => {{
        fn check(bytes: &[u8]) -> Option<()> {
            let again = <$type>::from_bytes(bytes).ok()?.to_bytes().unwrap();
            assert_eq!(<$type>::from_bytes(&again).unwrap().to_bytes().unwrap(), again);
            Some(())
        }
        (check, || vec![$seed.to_bytes().unwrap().to_vec()])
    }};
}

pub const TARGET: Target = Target(&[
    (signed_grant, || vec![grant().to_bytes().unwrap()]),
    (node_der, || texts(&[node_certificate().der()])),
    (root_der, || texts(&[AUTHORITY.root().der()])),
    (roots_pem, || texts(&[roots().and(AUTHORITY.root().clone()).to_pem()])),
    (identity_pem, || texts(&[ClientIdentity::generate(roots()).unwrap().to_pem().unwrap()])),
    (client_certificate, || vec![self_signed("badge"), self_signed("agent:n1")]),
    (first_flight, || vec![ENDPOINT.call(IP).unwrap().1]),
    (job_claim, || vec![member::honest_claim()]),
    (ledger_body, || vec![rpc::encode(&policy())]),
    stored!(Policy, policy()),
    stored!(SigningAuthority, SigningAuthority::generate(now()).unwrap()),
    stored!(Enrolment, enrolment()),
    stored!(Request, enrolment::request()),
    stored!(Challenge, Challenge { credential_blob: vec![1; 68], encrypted_seed: vec![2; 68] }),
    stored!(Response, Response::new(&[3; 32])),
    stored!(PcrValues, enrolment::boot_state()),
]);

static ENDPOINT: LazyLock<TlsEndpoint> = LazyLock::new(|| {
    let credential = JobCredential::new(node_certificate(), &mut &*NODE_KEY, job(), 1000, now());
    TlsEndpoint::new(credential.unwrap(), roots(), authkey_trust::Grace::NONE, Arc::new(FixedClock))
        .unwrap()
});

#[derive(Debug)]
struct FixedClock;

impl Clock for FixedClock {
    fn now(&self) -> SystemTime {
        now()
    }
}

/// The authority has signed one grant, so any that passes must say the same.
fn signed_grant(bytes: &[u8]) -> Option<()> {
    let grant = Grant::from_bytes(bytes).ok()?;
    assert_eq!(Grant::from_bytes(&grant.to_bytes().unwrap()).unwrap(), grant);
    let times = (grant.issued(), grant.expires(), grant.remaining(now()));
    grant.is_signed_by(&roots()).then(|| {
        assert!(grant.is_for(&identity(), enrolment().node_key()));
        assert_eq!(times, (now(), now() + HOUR, HOUR));
    })
}

fn node_der(bytes: &[u8]) -> Option<()> {
    let node = NodeCertificate::from_der(bytes).ok()?;
    assert!(node.addresses().iter().all(|ip| node.owns(*ip)));
    Some(())
}

fn root_der(bytes: &[u8]) -> Option<()> {
    let roots = Roots::from(Root::from_der(bytes).ok()?);
    assert_eq!(Roots::from_pem(roots.to_pem().as_bytes()), Ok(roots));
    Some(())
}

fn roots_pem(bytes: &[u8]) -> Option<()> {
    let roots = Roots::from_pem(bytes).ok()?;
    assert_eq!(Roots::from_pem(roots.to_pem().as_bytes()), Ok(roots));
    Some(())
}

fn identity_pem(bytes: &[u8]) -> Option<()> {
    let identity = ClientIdentity::from_pem(bytes).ok()?;
    let again = ClientIdentity::from_pem(identity.to_pem().unwrap().as_bytes()).unwrap();
    assert_eq!((again.fingerprint(), again.roots()), (identity.fingerprint(), identity.roots()));
    Some(())
}

fn client_certificate(bytes: &[u8]) -> Option<()> {
    (!matches!(Claim::read(Some(&[bytes.into()])), Claim::Anonymous)).then_some(())
}

fn self_signed(title: &str) -> Vec<u8> {
    let mut params = rcgen::CertificateParams::default();
    let uri = format!("authkey:v1:link:{title}").try_into().unwrap();
    params.subject_alt_names = vec![rcgen::SanType::URI(uri)];
    params.self_signed(&*NODE_KEY).unwrap().der().to_vec()
}

fn first_flight(bytes: &[u8]) -> Option<()> {
    ENDPOINT.answer(IP, bytes).ok().map(drop)
}

/// Whatever a node signs, it speaks only for the job in its grant.
fn job_claim(bytes: &[u8]) -> Option<()> {
    assert_eq!(*member::call(&ENDPOINT, bytes).ok()?.peer(), identity());
    assert!(contains(bytes, b"authkey:v1:job:42:"));
    Some(())
}

/// A ledger without the checksum that would reject every mutation.
fn ledger_body(bytes: &[u8]) -> Option<()> {
    let policy: Policy = rpc::decode(bytes)?;
    assert_eq!(rpc::decode(&rpc::encode(&policy)).as_ref(), Some(&policy));
    let (key, granted) = (Key::Shared(shared_key()), now() + HOUR);
    let until = policy.authorize((&identity(), granted), &key, None, now()).ok()?;
    assert!(now() < until && until <= granted);
    Some(())
}
