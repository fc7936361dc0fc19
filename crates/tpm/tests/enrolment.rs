//! Enrolment against swtpm: each refusal, beside a control that gets through.

mod common;

use std::fs;
use std::path::Path;
use std::time::SystemTime;

use authkey_tpm::{EkKind, Error, KeySeed, Tpm};
use authkey_trust::NodeSigner;
use authkey_trust::enrol::{
    Challenge, EkPolicy, EnrolError, Enrolment, PendingEnrolment, Request, Response,
};
use common::TestTpm;
use tss_esapi::attributes::{NvIndexAttributes, ObjectAttributes};
use tss_esapi::constants::CapabilityType;
use tss_esapi::constants::tss::*;
use tss_esapi::interface_types::algorithm::HashingAlgorithm;
use tss_esapi::interface_types::resource_handles::Provision;
use tss_esapi::interface_types::session_handles::AuthSession;
use tss_esapi::structures::{CapabilityData, NvPublic, Public};
use tss_esapi::traits::{Marshall, UnMarshall};
use tss_esapi::{Context, TctiNameConf};

fn begin(
    request: &Request,
    policy: &EkPolicy,
) -> Result<(PendingEnrolment, Challenge), EnrolError> {
    PendingEnrolment::begin("node".parse().unwrap(), request, policy, SystemTime::now())
}

fn request(instance: &TestTpm, kind: EkKind) -> Request {
    instance.open().enrol(kind, &KeySeed::generate().unwrap()).unwrap().request().unwrap()
}

/// A request that its TPM's own policy accepts, and that policy.
fn good_request(instance: &TestTpm) -> (Request, EkPolicy) {
    let (request, policy) = (request(instance, EkKind::P384), instance.state.ek_policy().unwrap());
    begin(&request, &policy).unwrap();
    (request, policy)
}

/// Enrols with every message passed through its encoding.
fn enrol(tpm: &mut Tpm, kind: EkKind, seed: &KeySeed, policy: Option<&EkPolicy>) -> Enrolment {
    let mut session = tpm.enrol(kind, seed).unwrap();
    let request = Request::from_bytes(&session.request().unwrap().to_bytes().unwrap()).unwrap();
    let pinned = EkPolicy::Pinned(request.ek_fingerprint().unwrap());
    let (pending, challenge) = begin(&request, policy.unwrap_or(&pinned)).unwrap();
    let challenge = Challenge::from_bytes(&challenge.to_bytes().unwrap()).unwrap();
    let response = session.activate(&challenge).unwrap().to_bytes().unwrap();
    let enrolment = pending.finish(&Response::from_bytes(&response).unwrap()).unwrap();
    Enrolment::from_bytes(&enrolment.to_bytes().unwrap()).unwrap()
}

fn without_attribute(public: &[u8], attribute: u32) -> Vec<u8> {
    let mut public = Public::unmarshall(public).unwrap();
    let Public::Ecc { object_attributes, .. } = &mut public else { panic!("not an ECC key") };
    *object_attributes = ObjectAttributes(object_attributes.0 & !attribute);
    public.marshall().unwrap()
}

#[test]
fn every_kind_of_ek_enrols_and_leaves_nothing_loaded() {
    let instance = TestTpm::start(0);
    let (policy, seed) = (instance.state.ek_policy().unwrap(), KeySeed::generate().unwrap());
    let mut tpm = instance.open();
    assert_eq!(tpm.preferred_ek().unwrap(), EkKind::P384);
    assert!("rsa".parse::<EkKind>().is_err());
    for (kind, policy) in [("rsa2048", Some(&policy)), ("p384", Some(&policy)), ("p256", None)] {
        let kind = kind.parse().unwrap();
        let enrolment = enrol(&mut tpm, kind, &seed, policy);
        assert_eq!(tpm.ek_fingerprint(kind).unwrap(), enrolment.ek());
        let mut key = tpm.node_key(&seed).unwrap();
        assert_eq!(key.public(), enrolment.node_key());
        key.sign(b"message").unwrap();
    }
    assert_eq!(tpm.signatures(), 6);

    // `tpm` is still open, so its own clean-up on drop can't hide a leak.
    let device = instance.swtpm.device().to_str().unwrap().parse().unwrap();
    let mut context = Context::new(TctiNameConf::Device(device)).unwrap();
    for first in [TPM2_TRANSIENT_FIRST, TPM2_LOADED_SESSION_FIRST] {
        let (listed, _) = context.get_capability(CapabilityType::Handles, first, 8).unwrap();
        assert!(matches!(listed, CapabilityData::Handles(handles) if handles.is_empty()));
    }
}

#[test]
fn the_node_key_needs_both_its_tpm_and_its_seed() {
    let key = |instance: TestTpm, seed: &KeySeed| {
        instance.open().node_key(seed).unwrap().public().clone()
    };
    let seed = KeySeed::generate().unwrap();
    let original = key(TestTpm::start(0), &seed);
    assert_eq!(key(TestTpm::start(0), &seed), original);
    assert_ne!(key(TestTpm::start(1), &seed), original);
    assert_ne!(key(TestTpm::start(0), &KeySeed::generate().unwrap()), original);
}

#[test]
fn a_foreign_manufacturer_is_refused() {
    let (request, _) = good_request(&TestTpm::start(0));
    let refusal = begin(&request, &TestTpm::start(1).state.ek_policy().unwrap()).unwrap_err();
    assert!(matches!(refusal, EnrolError::UntrustedEkCertificate(_)));
}

#[test]
fn a_wrong_certificate_is_refused_unless_the_ek_is_pinned() {
    let (genuine, policy) = good_request(&TestTpm::start(0));
    let (mut request, _) = good_request(&TestTpm::start(1));
    let pinned = EkPolicy::Pinned(request.ek_fingerprint().unwrap());
    for (certificate, refusal) in [
        (genuine.ek_certificate, EnrolError::CertificateForAnotherEk),
        (Some(b"junk".into()), EnrolError::UnreadableEkCertificate),
        (Some(vec![0xff; 900]), EnrolError::NoEkCertificate),
    ] {
        request.ek_certificate = certificate;
        assert_eq!(begin(&request, &policy).unwrap_err(), refusal);
        begin(&request, &pinned).unwrap();
    }
}

#[test]
fn a_certificate_may_be_padded_and_only_a_pin_replaces_it() {
    let (mut request, policy) = good_request(&TestTpm::start(0));
    request.ek_certificate.as_mut().unwrap().extend([0xff; 300]);
    begin(&request, &policy).unwrap();
    request.ek_certificate = None;
    assert_eq!(begin(&request, &policy).unwrap_err(), EnrolError::NoEkCertificate);

    let pinned = EkPolicy::Pinned(request.ek_fingerprint().unwrap());
    begin(&request, &pinned).unwrap();
    let (other, _) = good_request(&TestTpm::start(1));
    assert!(matches!(begin(&other, &pinned).unwrap_err(), EnrolError::EkNotPinned(_)));
}

#[test]
fn keys_in_another_tpm_cannot_borrow_a_genuine_ek() {
    let (genuine, rogue) = (TestTpm::start(0), TestTpm::start(1));
    let (Request { ek_public, ek_certificate, .. }, policy) = good_request(&genuine);
    let seed = KeySeed::generate().unwrap();
    let own = rogue.open().enrol(EkKind::P384, &seed).unwrap().request().unwrap();
    let (pending, challenge) =
        begin(&Request { ek_public, ek_certificate, ..own }, &policy).unwrap();
    // One TPM lacks the endorsement key, the other the attestation key.
    for instance in [rogue, genuine] {
        let answer = instance.open().enrol(EkKind::P384, &seed).unwrap().activate(&challenge);
        assert!(matches!(answer, Err(Error::Activation(_))));
    }
    assert_eq!(pending.finish(&Response::new(&[0; 32])).unwrap_err(), EnrolError::WrongResponse);
}

#[test]
fn exportable_or_unrestricted_keys_are_refused() {
    let (good, policy) = good_request(&TestTpm::start(0));
    let confining =
        [TPMA_OBJECT_FIXEDTPM, TPMA_OBJECT_FIXEDPARENT, TPMA_OBJECT_SENSITIVEDATAORIGIN];
    for attribute in confining {
        let node_public = without_attribute(&good.node_public, attribute);
        let refusal = begin(&Request { node_public, ..good.clone() }, &policy).unwrap_err();
        assert_eq!(refusal, EnrolError::WeakNodeKey);
    }
    for attribute in confining.into_iter().chain([TPMA_OBJECT_RESTRICTED]) {
        let ak_public = without_attribute(&good.ak_public, attribute);
        let refusal = begin(&Request { ak_public, ..good.clone() }, &policy).unwrap_err();
        assert_eq!(refusal, EnrolError::WeakAttestationKey);
    }
}

#[test]
fn an_uncertified_node_key_is_refused() {
    let instance = TestTpm::start(0);
    let ((good, policy), (other, _)) = (good_request(&instance), good_request(&instance));
    for request in [
        Request { node_public: other.node_public.clone(), ..good.clone() },
        Request { signature: other.signature.clone(), ..good.clone() },
        Request { ak_public: good.ak_public.clone(), ..other },
    ] {
        assert_eq!(begin(&request, &policy).unwrap_err(), EnrolError::NodeKeyNotCertified);
    }
}

#[test]
fn damaged_requests_do_not_panic_or_change_what_is_signed() {
    let (good, policy) = good_request(&TestTpm::start(0));
    let bytes = good.to_bytes().unwrap();
    for at in 0..bytes.len() {
        let mut bytes = bytes.clone();
        bytes[at] ^= 0x11;
        if let Ok(request) = Request::from_bytes(&bytes)
            && begin(&request, &policy).is_ok()
        {
            assert_eq!(request.ek_fingerprint(), good.ek_fingerprint());
            assert_eq!(request.node_public, good.node_public);
            assert_eq!(request.attestation, good.attestation);
        }
    }
}

#[test]
fn a_pinned_ek_enrols_when_its_certificate_was_never_written() {
    let instance = TestTpm::start(0);
    let device = instance.swtpm.device().to_str().unwrap().parse().unwrap();
    let index = NvPublic::builder()
        .with_nv_index(0x01c0_000a.try_into().unwrap())
        .with_index_name_algorithm(HashingAlgorithm::Sha256)
        .with_index_attributes(
            NvIndexAttributes::builder()
                .with_owner_read(true)
                .with_owner_write(true)
                .build()
                .unwrap(),
        )
        .with_data_area_size(600)
        .build()
        .unwrap();
    Context::new(TctiNameConf::Device(device))
        .unwrap()
        .execute_with_session(Some(AuthSession::Password), |context| {
            context.nv_define_space(Provision::Owner, None, index)
        })
        .unwrap();
    assert_eq!(request(&instance, EkKind::P256).ek_certificate, None);
    enrol(&mut instance.open(), EkKind::P256, &KeySeed::generate().unwrap(), None);
}

#[test]
fn an_enrolment_without_a_policy_skips_only_the_trust_in_the_ek() {
    let (good, _) = good_request(&TestTpm::start(0));
    let begin = |request| PendingEnrolment::begin_without_policy("node".parse().unwrap(), &request);
    begin(Request { ek_certificate: None, ..good.clone() }).unwrap();
    let unsigned = Request { signature: vec![], ..good };
    assert_eq!(begin(unsigned).unwrap_err(), EnrolError::NodeKeyNotCertified);
}

#[test]
fn manufacturers_are_read_from_untidy_files() {
    let instance = TestTpm::start(0);
    let (request, policy) = good_request(&instance);
    let EkPolicy::Certified { roots, intermediates, .. } = policy else { panic!("a pin") };
    let ca = Path::new(env!("CARGO_TARGET_TMPDIR")).join("swtpm-0/ca");
    let pem = |name| fs::read_to_string(ca.join(name)).unwrap();
    let (root, issuer) = (pem("swtpm-localca-rootca-cert.pem"), pem("issuer.pem"));
    let check = |files: &[&[u8]]| {
        EkPolicy::from_files(files.iter().map(|&file| ("maker.crt", file)))
            .map(|policy| policy.check(&request, SystemTime::now()))
            .map_err(|error| error.to_string())
    };
    assert_eq!(check(&[&intermediates[0], &roots[0]]), Ok(Ok(())));
    assert_eq!(check(&[&[&roots[0][..], b"\0\n"].concat(), issuer.as_bytes()]), Ok(Ok(())));
    for bundle in [
        format!("\u{feff}{issuer}\u{feff}{root}").replace('\n', "\r\n"),
        format!("subject=issuer\n{issuer}\n# The root:\n{root}The end."),
        format!("{}{}", root.trim(), issuer.trim()),
        format!("{}{issuer}", root.repeat(100)),
    ] {
        assert_eq!(check(&[bundle.as_bytes()]), Ok(Ok(())), "{bundle}");
    }

    assert_eq!(check(&[]), Ok(Err(EnrolError::NoManufacturers)));
    assert_eq!(check(&[issuer.as_bytes()]), Ok(Err(EnrolError::NoManufacturers)));
    let missing = check(&[root.as_bytes()]).unwrap().unwrap_err().to_string();
    assert!(missing.contains(r#"the issuer "swtpm-localca" is missing"#), "{missing}");
    for (file, problem) in [
        (vec![], "not whole"),
        (b"<html>".into(), "not whole"),
        (roots[0][..300].into(), "not whole"),
        ([&roots[0][..], &intermediates[0]].concat(), "not whole"),
        (format!("{}\n{issuer}", &root[..300]).into(), "not whole"),
        (root.repeat(4097).into(), "more than 4096"),
        (vec![b' '; 9 << 20], "larger than 8 MiB"),
    ] {
        let error = check(&[&file]).unwrap_err();
        assert!(error.starts_with(&format!("maker.crt: {problem}")), "{error}");
    }
}
