//! Which TPMs become nodes.

use std::fs;

use authkey_authority_client::CallError;
use authkey_cluster::wire::{AdminRequest, Admission, NodeState};
use authkey_proto::DenyReason::{NotAdmitted, Unenrolled, WrongAddress, WrongTpm};
use authkey_simulator::SimulatedTpm;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::site::{LEASE, Site, address, refusal};

struct Manufacturer(CertifiedIssuer<'static, KeyPair>);

struct Ek(Vec<u8>);

impl rcgen::PublicKeyData for Ek {
    fn der_bytes(&self) -> &[u8] {
        &self.0
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        &rcgen::PKCS_ECDSA_P256_SHA256
    }
}

impl Manufacturer {
    /// All have the same name, so only their keys tell them apart.
    fn new() -> Self {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "manufacturer");
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    fn tpm(&self, serial: &str) -> SimulatedTpm {
        let mut tpm = SimulatedTpm::new(serial);
        let certificate = CertificateParams::default().signed_by(&Ek(tpm.ek_point()), &self.0);
        tpm.certificate = Some(certificate.unwrap().der().to_vec());
        tpm
    }
}

/// A site, and the one manufacturer that it trusts.
fn site() -> (Site, Manufacturer) {
    let (mut site, trusted) = (Site::stopped(), Manufacturer::new());
    let folder = &site.config.authority.manufacturers;
    fs::create_dir(folder).unwrap();
    fs::write(folder.join("root.der"), trusted.0.der()).unwrap();
    site.start().unwrap();
    (site, trusted)
}

fn approve(site: &Site, node: &str, pin: bool) -> Result<(), CallError> {
    site.admin().call(AdminRequest::Approve { nodes: node.into(), pin }).map(drop)
}

#[test]
fn a_genuine_tpm_waits_until_it_is_approved() {
    let (site, trusted) = site();
    for _ in 0..2 {
        assert_eq!(refusal(site.apply("n1", trusted.tpm("n1"), None)), NotAdmitted);
    }
    assert_eq!(site.state_of("n1"), Some(NodeState::Pending));
    assert_eq!(refusal(site.node("n1").certificate()), NotAdmitted);

    approve(&site, "n1", false).unwrap();
    assert_eq!(refusal(site.apply("n1", trusted.tpm("another"), None)), WrongTpm);
    let node = site.apply("n1", trusted.tpm("n1"), None).unwrap();
    assert!(node.certificate().unwrap().owns(address("n1")));
}

#[test]
fn of_two_applicants_for_a_name_neither_is_approved() {
    let (site, trusted) = site();
    for (name, serial) in [("n1", "a"), ("n1", "b"), ("n2", "c")] {
        assert_eq!(refusal(site.apply(name, trusted.tpm(serial), None)), NotAdmitted);
    }
    assert!(approve(&site, "n1", false).unwrap_err().to_string().contains("2 TPMs"));
    approve(&site, "n2", false).unwrap();
}

#[test]
fn a_token_admits_one_tpm_under_its_own_name() {
    let (site, trusted) = site();
    let (token, _other) = (site.token("n1", false), site.token("n2", false));
    assert_eq!(refusal(site.apply("n2", trusted.tpm("a"), Some(&token))), NotAdmitted);
    let node = site.apply("n1", trusted.tpm("a"), Some(&token)).unwrap();
    assert_eq!(refusal(site.apply("n1", trusted.tpm("b"), Some(&token))), NotAdmitted);
    node.certificate().unwrap();
}

#[test]
fn a_token_expires() {
    let (site, trusted) = site();
    let [first, second] = ["n1", "n2"].map(|name| site.token(name, false));
    site.advance(LEASE / 2);
    site.apply("n1", trusted.tpm("n1"), Some(&first)).unwrap();
    site.advance(LEASE / 2);
    assert_eq!(refusal(site.apply("n2", trusted.tpm("n2"), Some(&second))), NotAdmitted);
}

#[test]
fn a_tpm_of_no_trusted_manufacturer_needs_a_token_that_pins() {
    let (site, trusted) = site();
    let (unknown, token) = (Manufacturer::new(), site.token("n1", false));
    let mut borrower = SimulatedTpm::new("a");
    borrower.certificate = trusted.tpm("b").certificate;
    for tpm in [unknown.tpm("a"), SimulatedTpm::new("a"), borrower] {
        assert_eq!(refusal(site.apply("n1", tpm, Some(&token))), Unenrolled);
    }
    site.apply("n1", trusted.tpm("b"), Some(&token)).unwrap();
    site.apply("n2", unknown.tpm("a"), Some(&site.token("n2", true))).unwrap();
}

#[test]
fn a_tpm_of_no_trusted_manufacturer_is_approved_or_listed_only_by_a_pin() {
    let (site, _) = site();
    let unknown = Manufacturer::new();
    let apply = |name| site.apply(name, unknown.tpm(name), None);
    assert_eq!([refusal(apply("n1")), refusal(apply("n2"))], [NotAdmitted; 2]);
    assert_eq!(site.state_of("n1"), Some(NodeState::Uncertified));
    assert!(approve(&site, "n1", false).unwrap_err().to_string().contains("--pin"));
    assert_eq!(refusal(apply("n1")), NotAdmitted);

    approve(&site, "n1", true).unwrap();
    apply("n1").unwrap();
    let (name, ek) = ("n2".parse().unwrap(), Some(SimulatedTpm::new("n2").ek()));
    let listed = Admission { name, ek, addresses: Vec::new() };
    site.admin().call(AdminRequest::Admit(vec![listed])).unwrap();
    apply("n2").unwrap();
}

#[test]
fn a_tpm_or_an_address_is_one_nodes_until_that_node_gives_it_up() {
    let mut site = Site::running();
    let enrol = |site: &Site, name, serial| {
        site.apply(name, SimulatedTpm::new(serial), Some(&site.token(name, true)))
    };
    let readdress = |site: &Site, pairs: &[(&str, &str)]| {
        let admission = |(name, like): &(&str, &str)| Admission {
            name: name.parse().unwrap(),
            ek: None,
            addresses: vec![address(like)],
        };
        site.admin().call(AdminRequest::Admit(pairs.iter().map(admission).collect()))
    };
    let _ = ["n1", "n2"].map(|name| site.enrol(name));
    for _ in 0..2 {
        assert!(enrol(&site, "n3", "n1").unwrap_err().to_string().contains("both n1's and n3's"));
        assert_eq!(refusal(enrol(&site, "m1", "m1")), WrongAddress);
        site.start().unwrap();
    }

    readdress(&site, &[("n1", "n2")]).unwrap_err();
    readdress(&site, &[("n1", "n9"), ("n2", "n9")]).unwrap_err();
    readdress(&site, &[("n1", "n2"), ("n2", "n1")]).unwrap();
    assert!(enrol(&site, "m1", "m1").unwrap_err().to_string().contains("both n2's and m1's"));
    assert!(enrol(&site, "m2", "m2").unwrap_err().to_string().contains("both n1's and m2's"));
    readdress(&site, &[("n2", "n9")]).unwrap();
    enrol(&site, "m1", "m1").unwrap();

    site.admin().call(AdminRequest::Revoke("n1".into())).unwrap();
    enrol(&site, "n3", "n1").unwrap_err();
    site.admin().call(AdminRequest::Forget("n1".into())).unwrap();
    enrol(&site, "m2", "n1").unwrap();
}
