use std::net::Ipv4Addr;
use std::time::{Duration, SystemTime};

use rustls::pki_types::{ServerName, UnixTime};
use rustls::{ClientConnection, Connection, ServerConnection};

use super::*;
use crate::certificate::Issuer;
use crate::enrol::Enrolment;
use crate::tls::ChainCheck;

fn authority() -> SigningAuthority {
    SigningAuthority::generate(SystemTime::now()).unwrap()
}

fn enrolment(name: &str, key: &PrivateKey) -> Enrolment {
    let (name, key) = (name.parse().unwrap(), key.public());
    Enrolment { name, ek: key.fingerprint(), attestation_key: key.clone(), node_key: key }
}

fn name() -> ServerName<'static> {
    Ipv4Addr::LOCALHOST.into()
}

fn handshake(client: ClientConfig, server: ServerConfig) -> Result<Claim, rustls::Error> {
    let mut ends: [Connection; 2] = [
        ClientConnection::new(client.into(), name())?.into(),
        ServerConnection::new(server.into())?.into(),
    ];
    for turn in 0..3 {
        let mut flight = Vec::new();
        while ends[turn % 2].wants_write() {
            ends[turn % 2].write_tls(&mut flight).unwrap();
        }
        let (mut rest, receiver) = (&flight[..], &mut ends[1 - turn % 2]);
        while !rest.is_empty() {
            receiver.read_tls(&mut rest).unwrap();
            receiver.process_new_packets()?;
        }
    }
    assert!(!ends[1].is_handshaking());
    Ok(Claim::read(ends[1].peer_certificates()))
}

fn trusting(authority: &SigningAuthority) -> ClientConfig {
    client(&authority.root().clone().into(), None).unwrap()
}

#[test]
fn a_client_follows_rotations_and_never_goes_back() {
    let [first, second, third, other] = [(); 4].map(|()| authority());
    let succession = [(&first, &second), (&second, &third)]
        .map(|(old, new)| old.certify_successor(new.root()).unwrap());
    for known in [&first, &second, &third] {
        assert!(handshake(trusting(known), third.server(&succession).unwrap()).is_ok());
    }
    assert!(handshake(trusting(&first), third.server(&succession[1..]).unwrap()).is_err());
    assert!(handshake(trusting(&first), other.server(&succession).unwrap()).is_err());
    assert!(handshake(trusting(&third), first.server(&[]).unwrap()).is_err());
}

#[test]
fn nothing_else_that_the_authority_signs_makes_a_successor() {
    let (real, key) = (authority(), PrivateKey::generate().unwrap());
    let (public, now) = (key.public(), SystemTime::now());
    let node = real.certify(&enrolment("n", &key), &[], now, Duration::MAX).unwrap();
    let titled = |title| {
        TitledCertificate::issue(title, &public, &Root::issuer(&real.key)).unwrap().to_vec()
    };
    let certificates =
        [(titled(SUCCESSOR), true), (titled(AUTHORITY), false), (node.der().into(), false)];
    let server = TitledCertificate::issue(
        AUTHORITY,
        &public,
        &Issuer::new("n", key.public(), |bytes| key.signature(bytes).ok()),
    );
    let (server, verifier) = (server.unwrap(), Succession(real.root().clone().into()));
    for (certificate, good) in certificates {
        let verdict = verifier.check(
            (&server, &[certificate.into()]),
            webpki::KeyUsage::server_auth(),
            UnixTime::now(),
        );
        assert_eq!(verdict.is_ok(), good);
    }
}

#[test]
fn a_claim_is_true_only_for_the_enrolled_key_and_name() {
    let (real, mut key) = (authority(), PrivateKey::generate().unwrap());
    let roots = real.root().clone().into();
    let claim = |ours| handshake(client(&roots, ours).unwrap(), real.server(&[]).unwrap());
    let credential =
        ClientCredential::for_node(&"n".parse().unwrap(), &key.public(), &mut key).unwrap();
    let Ok(Claim::Node(node)) = claim(Some(&credential)) else { panic!() };
    assert!(node.is_certified_by(&enrolment("n", &key)));
    assert!(!node.is_certified_by(&enrolment("m", &key)));
    assert!(!node.is_certified_by(&enrolment("n", &PrivateKey::generate().unwrap())));
    assert!(matches!(claim(None), Ok(Claim::Anonymous)));

    let client_identity = ClientIdentity::generate(roots.clone()).unwrap();
    let shown = ClientIdentity::from_pem(client_identity.to_pem().unwrap().as_bytes())
        .unwrap()
        .credential()
        .unwrap();
    assert!(
        matches!(claim(Some(&shown)), Ok(Claim::ClientIdentity(key)) if key == client_identity.fingerprint())
    );
    let copied = ClientCredential(certified_key(&key, shown.0.cert.clone()).unwrap());
    assert!(claim(Some(&copied)).is_err());
}
