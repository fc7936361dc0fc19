//! Software keys stand in for TPMs here, so that a node can also misuse its key.

#[path = "../../../proto/tests/disturbed/faults.rs"]
mod faults;

use std::net::Ipv6Addr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use authkey_proto::DenyReason::*;
use authkey_proto::fragments::Fragments;
use authkey_proto::wire::{MAX_FLIGHT, Message};
use authkey_proto::{Attempt, CLOCK_SKEW, Identity, Key, Method, Role, Statement, Step};
use aws_lc_rs::error::Unspecified;
use proptest::prelude::{prop, prop_assert, prop_assert_eq, proptest};
use rustls::sign::CertifiedKey;

use self::faults::{Fault, fault, seeded};
use super::*;
use crate::enrol::Enrolment;
use crate::key::{PrivateKey, Signer};
use crate::{NodeCertificate, NodeSigner, Root, SigningAuthority};

const MINUTE: Duration = Duration::from_secs(60);
const MOMENT: Duration = Duration::from_millis(1);

fn now() -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(1_800_000_000)
}

#[derive(Debug)]
struct Stopped(SystemTime);

impl Clock for Stopped {
    fn now(&self) -> SystemTime {
        self.0
    }
}

impl NodeSigner for PrivateKey {
    type Error = Unspecified;

    fn sign(&mut self, message: &[u8]) -> Result<Vec<u8>, Unspecified> {
        self.signature(message)
    }
}

/// An honest member of job `j`, whose parts a test may swap.
struct Peer {
    key: PrivateKey,
    enrolment: Enrolment,
    credential: JobCredential,
    grant: Grant,
    root: Root,
    ip: IpAddr,
    grace: Grace,
    now: SystemTime,
}

impl Peer {
    fn new(authority: &SigningAuthority, name: &str, host: u8) -> Self {
        let mut key = PrivateKey::generate().unwrap();
        let enrolment = Enrolment {
            name: name.parse().unwrap(),
            ek: key.public().fingerprint(),
            attestation_key: key.public(),
            node_key: key.public(),
        };
        let ip = IpAddr::from([192, 0, 2, host]);
        let node = authority.certify(&enrolment, &[ip], now(), MINUTE).unwrap();
        let job = || "j".parse().unwrap();
        Self {
            credential: JobCredential::new(node, &mut key, job(), 1000, now()).unwrap(),
            grant: authority.sign_grant(&enrolment, job(), 1000, now(), MINUTE).unwrap(),
            root: authority.root().clone(),
            key,
            enrolment,
            ip,
            grace: Grace::NONE,
            now: now(),
        }
    }

    fn sign_job(&mut self, node: &NodeCertificate, job: &str, uid: u32) {
        self.credential =
            JobCredential::new(node.clone(), &mut self.key, job.parse().unwrap(), uid, now())
                .unwrap();
    }

    fn get_grant(&mut self, authority: &SigningAuthority, job: &str, uid: u32, issued: SystemTime) {
        self.grant = authority
            .sign_grant(&self.enrolment, job.parse().unwrap(), uid, issued, MINUTE)
            .unwrap();
    }

    fn show_chain(&mut self, chain: &[&[u8]]) {
        let chain = chain.iter().map(|der| der.to_vec().into()).collect();
        let key = self.credential.certified.key.clone();
        self.credential.certified = Arc::new(CertifiedKey::new(chain, key));
    }

    fn check_peer(&self) -> impl PeerCheck {
        |peer: &Identity| peer.same_job(self.credential.identity()).then_some(()).ok_or(OtherJob)
    }

    fn endpoint(&self) -> TlsEndpoint {
        TlsEndpoint::new(
            self.credential.clone(),
            self.root.clone(),
            self.grace,
            Arc::new(Stopped(self.now)),
        )
        .unwrap()
    }
}

/// An authority and two of its nodes, which are first seen to admit each other.
fn authority_and_two_nodes() -> (SigningAuthority, Peer, Peer) {
    let authority = SigningAuthority::generate(now()).unwrap();
    let (a, b) = (Peer::new(&authority, "a", 1), Peer::new(&authority, "b", 2));
    handshake(&a, &b).unwrap();
    (authority, a, b)
}

#[test]
fn a_grace_serves_only_the_present_run_of_our_own_job() {
    let outcome = |elapsed: Duration, change: fn(&SigningAuthority, &mut Peer)| {
        let (authority, mut a, mut b) = authority_and_two_nodes();
        for peer in [&mut a, &mut b] {
            peer.now += elapsed;
            peer.grace = Grace { length: 60 * MINUTE, since: now() };
        }
        // The caller's agent has been restarted, and so has a new key for the job.
        let node = a.credential.node().clone();
        a.credential =
            JobCredential::new(node, &mut a.key, "j".parse().unwrap(), 1000, a.now).unwrap();
        change(&authority, &mut a);
        let sessions = handshake(&a, &b).map_err(|(_, reason)| reason)?;
        assert!(sessions.0.is_live(a.now) && !sessions.0.is_live(now() + 61 * MINUTE));
        Ok(())
    };
    assert_eq!(outcome(60 * MINUTE, |_, _| ()), Ok(()));
    assert_eq!(outcome(61 * MINUTE, |_, _| ()), Err(GrantExpired));
    assert_eq!(outcome(62 * MINUTE, |_, _| ()), Err(HandshakeFailed));
    let of_an_earlier_run = |authority: &SigningAuthority, peer: &mut Peer| {
        peer.get_grant(authority, "j", 1000, now() - MOMENT)
    };
    assert_eq!(outcome(MINUTE / 2, of_an_earlier_run), Ok(()));
    assert_eq!(outcome(30 * MINUTE, of_an_earlier_run), Err(GrantExpired));

    // Another job gets as far as the check of its key only while its certificate is in date.
    let of_another_job = |authority: &SigningAuthority, peer: &mut Peer| {
        peer.sign_job(&peer.credential.node().clone(), "k", 1000);
        peer.get_grant(authority, "k", 1000, peer.now);
    };
    assert_eq!(outcome(MINUTE / 2, of_another_job), Err(OtherJob));
    assert_eq!(outcome(30 * MINUTE, of_another_job), Err(HandshakeFailed));
}

type Outcome = Result<(Session, Session), (Role, DenyReason)>;

fn handshake(caller: &Peer, listener: &Peer) -> Outcome {
    handshake_through(caller, listener, |_, flight| flight)
}

fn handshake_through(
    caller: &Peer,
    listener: &Peer,
    path: impl Fn(usize, Vec<u8>) -> Vec<u8>,
) -> Outcome {
    let by = |role| move |reason| (role, reason);
    let (ours, theirs) = (caller.endpoint(), listener.endpoint());
    let (calling, first) = ours.call(listener.ip).unwrap();
    let (answering, second) =
        theirs.answer(caller.ip, &path(1, first)).map_err(by(Role::Listener))?;
    let (called, third) =
        calling.reply(&path(2, second), caller.grant.clone()).map_err(by(Role::Caller))?;
    let (accepted, fourth) = answering
        .finish(&theirs, &path(3, third), listener.grant.clone(), listener.check_peer())
        .map_err(by(Role::Listener))?;
    Ok((
        called.finish(&ours, &path(4, fourth), caller.check_peer()).map_err(by(Role::Caller))?,
        accepted,
    ))
}

#[track_caller]
fn assert_refuses(honest: &Peer, rogue: &Peer, reason: DenyReason) {
    assert_eq!(handshake(rogue, honest).unwrap_err(), (Role::Listener, reason));
    assert_eq!(handshake(honest, rogue).unwrap_err(), (Role::Caller, reason));
}

fn statement() -> Statement {
    let address = "192.0.2.1:1".parse().unwrap();
    Statement {
        step: Step::Knock,
        attempt: Attempt {
            role: Role::Caller,
            caller: address,
            listener: address,
            key: Key::Default,
            method: Some(Method::Tpm),
            nonce: None,
        },
        offered: Method::Tpm.into(),
        session: [1; 16],
        core: "tcp".into(),
        ticket: Default::default(),
        previous: Default::default(),
        user_data: Vec::new(),
    }
}

#[test]
fn a_session_works_both_ways_but_not_reflected_or_in_another() {
    let (_, a, b) = authority_and_two_nodes();
    let (ab, ba) = handshake(&a, &b).unwrap();
    let statement = statement();
    assert_eq!(ab.id(), ba.id());
    assert_eq!(ba.verify(&statement, &ab.prove(&statement)), Ok(()));
    assert_eq!(ab.verify(&statement, &ba.prove(&statement)), Ok(()));
    assert_eq!(ab.verify(&statement, &ab.prove(&statement)), Err(BadProof));
    let (again, _) = handshake(&a, &b).unwrap();
    assert_ne!(again.id(), ab.id());
    assert_eq!(ba.verify(&statement, &again.prove(&statement)), Err(BadProof));
}

#[test]
fn either_half_of_a_session_with_oneself_serves_as_both() {
    let (_, a, _) = authority_and_two_nodes();
    let (half, _) = handshake(&a, &a).unwrap();
    assert_eq!(half.verify(&statement(), &half.prove(&statement())), Ok(()));
}

#[test]
fn a_node_of_another_authority_is_unenrolled() {
    let (_, a, b) = authority_and_two_nodes();
    let mut rogue = Peer::new(&SigningAuthority::generate(now()).unwrap(), "b", 2);
    (rogue.root, rogue.grant) = (b.root, b.grant);
    assert_refuses(&a, &rogue, Unenrolled);
}

#[test]
fn a_node_cannot_sign_for_another() {
    let (authority, a, b) = authority_and_two_nodes();
    let mut rogue = Peer::new(&authority, "c", 3);
    rogue.sign_job(b.credential.node(), "j", 1000);
    (rogue.ip, rogue.grant) = (b.ip, b.grant);
    assert_refuses(&a, &rogue, Unenrolled);
}

#[test]
fn a_node_cannot_issue_a_node_certificate() {
    let (_, a, mut b) = authority_and_two_nodes();
    let real = b.credential.node().clone();
    b.ip = [192, 0, 2, 99].into();
    let misused = PrivateKey::from_pkcs8(b.key.0.to_pkcs8v1().unwrap().as_ref()).unwrap();
    let minted =
        NodeCertificate::issue(&Signer::Memory(misused), &b.enrolment, &[b.ip], now(), MINUTE)
            .unwrap();
    b.sign_job(&minted, "j", 1000);
    let job = b.credential.certified.cert[0].clone();
    for chain in [
        &[&job, minted.der()][..],
        &[&job, minted.der(), real.der()],
        &[&job, real.der(), minted.der()],
        &[&job],
    ] {
        b.show_chain(chain);
        assert_refuses(&a, &b, Unenrolled);
    }
}

#[test]
fn a_copied_chain_is_useless_without_its_key() {
    let (authority, a, b) = authority_and_two_nodes();
    let mut rogue = Peer::new(&authority, "c", 2);
    rogue.show_chain(&[&b.credential.certified.cert[0], b.credential.node().der()]);
    rogue.grant = b.grant;
    assert_refuses(&a, &rogue, HandshakeFailed);
}

#[test]
fn an_expired_node_certificate_is_refused() {
    let (authority, a, mut b) = authority_and_two_nodes();
    let old = authority.certify(&b.enrolment, &[b.ip], now() - 2 * MINUTE, MINUTE).unwrap();
    b.sign_job(&old, "j", 1000);
    assert_refuses(&a, &b, HandshakeFailed);
}

#[test]
fn a_forged_grant_is_bad() {
    let (_, a, mut b) = authority_and_two_nodes();
    b.get_grant(&SigningAuthority::generate(now()).unwrap(), "j", 1000, now());
    assert_refuses(&a, &b, BadGrant);
}

#[test]
fn no_byte_of_a_grant_can_be_changed() {
    let (_, a, b) = authority_and_two_nodes();
    let bytes = b.grant.to_bytes().unwrap();
    assert!(Grant::from_bytes(&bytes).unwrap().is_signed_by(&a.root.clone().into()));
    for at in 0..bytes.len() {
        let mut bytes = bytes.clone();
        bytes[at] ^= 1;
        assert!(
            !Grant::from_bytes(&bytes)
                .is_ok_and(|grant| grant.is_signed_by(&a.root.clone().into()))
        );
    }
}

#[test]
fn a_grant_for_another_node_key_job_or_user_is_bad() {
    let (authority, a, mut b) = authority_and_two_nodes();
    for other in [Peer::new(&authority, "c", 2), Peer::new(&authority, "b", 2)] {
        b.grant = other.grant;
        assert_refuses(&a, &b, BadGrant);
    }
    for (job, uid) in [("k", 1000), ("j", 1001)] {
        b.get_grant(&authority, job, uid, now());
        assert_refuses(&a, &b, BadGrant);
    }
}

#[test]
fn a_grant_is_live_from_a_little_before_its_issue_until_its_expiry() {
    let (authority, a, mut b) = authority_and_two_nodes();
    for issued in [now() - MINUTE + MOMENT, now() + CLOCK_SKEW] {
        b.get_grant(&authority, "j", 1000, issued);
        handshake(&a, &b).unwrap();
    }
    for issued in [now() - MINUTE, now() + CLOCK_SKEW + MOMENT] {
        b.get_grant(&authority, "j", 1000, issued);
        assert_refuses(&a, &b, GrantExpired);
    }
}

#[test]
fn the_peer_check_gets_the_proved_job_and_user() {
    let (authority, a, mut b) = authority_and_two_nodes();
    for (job, uid) in [("k", 1000), ("j", 1001)] {
        b.sign_job(&b.credential.node().clone(), job, uid);
        b.get_grant(&authority, job, uid, now());
        handshake(&b, &b).unwrap();
        assert_eq!(handshake(&a, &b).unwrap_err(), (Role::Listener, OtherJob));
        assert_eq!(handshake(&b, &a).unwrap_err(), (Role::Listener, OtherJob));
    }
}

#[test]
fn an_unlisted_address_is_refused() {
    let (_, a, mut b) = authority_and_two_nodes();
    b.ip = "::ffff:192.0.2.2".parse().unwrap();
    handshake(&a, &b).unwrap();
    b.ip = a.ip;
    assert_refuses(&a, &b, WrongAddress);
}

#[test]
fn the_largest_certificate_fits_in_a_flight() {
    let (authority, a, _) = authority_and_two_nodes();
    let mut b = Peer::new(&authority, &"n".repeat(64), 2);
    let addresses: Vec<IpAddr> =
        (0..=256).map(|host| Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, host).into()).collect();
    let certify = |addresses| authority.certify(&b.enrolment, addresses, now(), Duration::MAX);
    assert!(matches!(certify(&addresses), Err(Error::TooManyAddresses(257, 256))));
    let node = certify(&addresses[1..]).unwrap();
    b.sign_job(&node, "j", 1000);
    b.ip = addresses[256];
    handshake(&a, &b).unwrap();
    handshake(&b, &a).unwrap();
}

#[test]
fn damaged_flights_fail_where_they_arrive() {
    let (_, a, b) = authority_and_two_nodes();
    let damages: [fn(Vec<u8>) -> Vec<u8>; 5] = [
        |_| Vec::new(),
        |_| b"GET / HTTP/1.1\r\n\r\n".to_vec(),
        |flight| flight[..flight.len() - 1].to_vec(),
        |flight| flight.repeat(2),
        |flight| [flight, vec![0; MAX_FLIGHT]].concat(),
    ];
    for (target, receiver) in (1..=4).zip([Role::Listener, Role::Caller].repeat(2)) {
        for damage in damages {
            let path = |at, flight| if at == target { damage(flight) } else { flight };
            assert_eq!(handshake_through(&a, &b, path).unwrap_err(), (receiver, HandshakeFailed));
        }
    }
}

#[test]
fn a_stored_authority_is_the_same_authority() {
    let (authority, a, _) = authority_and_two_nodes();
    let stored = authority.to_bytes().unwrap();
    handshake(&a, &Peer::new(&SigningAuthority::from_bytes(&stored).unwrap(), "c", 3)).unwrap();
    assert!(SigningAuthority::from_bytes(&stored[..stored.len() - 1]).is_err());
}

/// Carries `flight` in fragments, as connection data does, and gives the first message to arrive.
fn in_fragments(flight: Vec<u8>, faults: &[&Fault]) -> Vec<u8> {
    let (mut sender, mut receiver) = (Fragments::new([1; 16]), Fragments::new([1; 16]));
    sender.queue(flight);
    let mut queue =
        Vec::from_iter(std::iter::from_fn(|| sender.has_more().then(|| sender.next_fragment())));
    for fault in faults {
        fault.strike(&mut queue);
    }
    let mut taken = queue.iter().map_while(|bytes| match Message::decode(bytes) {
        Ok(Message::Fragment(fragment)) => receiver.receive(fragment).ok(),
        _ => None,
    });
    taken.find_map(|whole| whole).unwrap_or_default()
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn disturbed_flights_give_members_one_session_or_none_and_strangers_none(
        faults in prop::collection::vec((1..=4_usize, fault()), 1..3),
    ) {
        let path = |number, flight| {
            let faults = faults.iter().filter(|(at, _)| *at == number).map(|(_, fault)| fault);
            in_fragments(flight, &Vec::from_iter(faults))
        };
        let (_, a, b) = authority_and_two_nodes();
        handshake_through(&a, &b, |_, flight| in_fragments(flight, &[])).unwrap();
        if let Ok((caller, listener)) = handshake_through(&a, &b, path) {
            prop_assert_eq!(caller.id(), listener.id());
            prop_assert_eq!((caller.peer_grant(), listener.peer_grant()), (&b.grant, &a.grant));
        }
        // It has a member's grant and certificates, but not the key.
        let mut stranger = Peer { grant: a.grant.clone(), root: a.root.clone(), ..authority_and_two_nodes().1 };
        let chain: Vec<_> = a.credential.certified.cert.iter().map(|der| &der[..]).collect();
        stranger.show_chain(&chain);
        prop_assert!(handshake_through(&stranger, &b, path).is_err());
        prop_assert!(handshake_through(&b, &stranger, path).is_err());
    }
}
