//! Which TPMs become nodes.

use std::fs;

use authkey_authority_client::CallError;
use authkey_cluster::wire::{AdminRequest, Admission, NodeState};
use authkey_proto::DenyReason::{NotAdmitted, Unenrolled, WrongAddress, WrongTpm};
use authkey_simulator::SimulatedTpm;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::cluster::{LEASE, TestCluster, address, refusal};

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

/// A cluster, and the one manufacturer that it trusts.
fn cluster() -> (TestCluster, Manufacturer) {
    let (mut cluster, trusted) = (TestCluster::stopped(), Manufacturer::new());
    let folder = &cluster.config.authority.manufacturers;
    fs::create_dir(folder).unwrap();
    fs::write(folder.join("root.der"), trusted.0.der()).unwrap();
    cluster.start().unwrap();
    (cluster, trusted)
}

fn approve(cluster: &TestCluster, node: &str, pin: bool) -> Result<(), CallError> {
    cluster.admin().call(AdminRequest::Approve { nodes: node.into(), pin }).map(drop)
}

#[test]
fn a_genuine_tpm_waits_until_it_is_approved() {
    let (cluster, trusted) = cluster();
    for _ in 0..2 {
        assert_eq!(refusal(cluster.apply("n1", trusted.tpm("n1"), None)), NotAdmitted);
    }
    assert_eq!(cluster.state_of("n1"), Some(NodeState::Pending));
    assert_eq!(refusal(cluster.node("n1").certificate()), NotAdmitted);

    approve(&cluster, "n1", false).unwrap();
    assert_eq!(refusal(cluster.apply("n1", trusted.tpm("another"), None)), WrongTpm);
    let node = cluster.apply("n1", trusted.tpm("n1"), None).unwrap();
    assert!(node.certificate().unwrap().owns(address("n1")));
}

#[test]
fn of_two_tpms_that_ask_for_a_name_neither_is_approved() {
    let (cluster, trusted) = cluster();
    for (name, serial) in [("n1", "a"), ("n1", "b"), ("n2", "c")] {
        assert_eq!(refusal(cluster.apply(name, trusted.tpm(serial), None)), NotAdmitted);
    }
    assert!(approve(&cluster, "n1", false).unwrap_err().to_string().contains("2 TPMs"));
    approve(&cluster, "n2", false).unwrap();
}

#[test]
fn a_token_admits_one_tpm_under_its_own_name() {
    let (cluster, trusted) = cluster();
    let (token, _other) = (cluster.token("n1", false), cluster.token("n2", false));
    assert_eq!(refusal(cluster.apply("n2", trusted.tpm("a"), Some(&token))), NotAdmitted);
    let node = cluster.apply("n1", trusted.tpm("a"), Some(&token)).unwrap();
    assert_eq!(refusal(cluster.apply("n1", trusted.tpm("b"), Some(&token))), NotAdmitted);
    node.certificate().unwrap();
}

#[test]
fn a_token_expires() {
    let (cluster, trusted) = cluster();
    let [first, second] = ["n1", "n2"].map(|name| cluster.token(name, false));
    cluster.advance(LEASE / 2);
    cluster.apply("n1", trusted.tpm("n1"), Some(&first)).unwrap();
    cluster.advance(LEASE / 2);
    assert_eq!(refusal(cluster.apply("n2", trusted.tpm("n2"), Some(&second))), NotAdmitted);
}

#[test]
fn a_tpm_of_no_trusted_manufacturer_needs_a_token_that_pins() {
    let (cluster, trusted) = cluster();
    let (unknown, token) = (Manufacturer::new(), cluster.token("n1", false));
    let mut borrower = SimulatedTpm::new("a");
    borrower.certificate = trusted.tpm("b").certificate;
    for tpm in [unknown.tpm("a"), SimulatedTpm::new("a"), borrower] {
        assert_eq!(refusal(cluster.apply("n1", tpm, Some(&token))), Unenrolled);
    }
    cluster.apply("n1", trusted.tpm("b"), Some(&token)).unwrap();
    cluster.apply("n2", unknown.tpm("a"), Some(&cluster.token("n2", true))).unwrap();
}

#[test]
fn a_tpm_of_no_trusted_manufacturer_is_approved_or_listed_only_by_a_pin() {
    let (cluster, _) = cluster();
    let unknown = Manufacturer::new();
    let apply = |name| cluster.apply(name, unknown.tpm(name), None);
    assert_eq!([refusal(apply("n1")), refusal(apply("n2"))], [NotAdmitted; 2]);
    assert_eq!(cluster.state_of("n1"), Some(NodeState::Uncertified));
    assert!(approve(&cluster, "n1", false).unwrap_err().to_string().contains("--pin"));
    assert_eq!(refusal(apply("n1")), NotAdmitted);

    approve(&cluster, "n1", true).unwrap();
    apply("n1").unwrap();
    let (name, ek) = ("n2".parse().unwrap(), Some(SimulatedTpm::new("n2").ek()));
    let listed = Admission { name, ek, addresses: Vec::new() };
    cluster.admin().call(AdminRequest::Admit(vec![listed])).unwrap();
    apply("n2").unwrap();
}

#[test]
fn a_tpm_or_an_address_is_one_nodes_until_that_node_gives_it_up() {
    let mut cluster = TestCluster::running();
    let enrol = |cluster: &TestCluster, name, serial| {
        cluster.apply(name, SimulatedTpm::new(serial), Some(&cluster.token(name, true)))
    };
    let readdress = |cluster: &TestCluster, pairs: &[(&str, &str)]| {
        let admission = |(name, like): &(&str, &str)| Admission {
            name: name.parse().unwrap(),
            ek: None,
            addresses: vec![address(like)],
        };
        cluster.admin().call(AdminRequest::Admit(pairs.iter().map(admission).collect()))
    };
    let _ = ["n1", "n2"].map(|name| cluster.enrol(name));
    for _ in 0..2 {
        assert!(
            enrol(&cluster, "n3", "n1").unwrap_err().to_string().contains("both n1's and n3's")
        );
        assert_eq!(refusal(enrol(&cluster, "m1", "m1")), WrongAddress);
        cluster.start().unwrap();
    }

    for clash in [&[("n1", "n2")][..], &[("n1", "n9"), ("n2", "n9")]] {
        assert!(readdress(&cluster, clash).unwrap_err().to_string().contains("can't be both"));
    }
    readdress(&cluster, &[("n1", "n2"), ("n2", "n1")]).unwrap();
    assert!(enrol(&cluster, "m1", "m1").unwrap_err().to_string().contains("both n2's and m1's"));
    assert!(enrol(&cluster, "m2", "m2").unwrap_err().to_string().contains("both n1's and m2's"));
    readdress(&cluster, &[("n2", "n9")]).unwrap();
    enrol(&cluster, "m1", "m1").unwrap();

    cluster.admin().call(AdminRequest::Revoke("n1".into())).unwrap();
    assert!(enrol(&cluster, "n3", "n1").unwrap_err().to_string().contains("both n1's and n3's"));
    cluster.admin().call(AdminRequest::Forget("n1".into())).unwrap();
    enrol(&cluster, "m2", "n1").unwrap();
}
