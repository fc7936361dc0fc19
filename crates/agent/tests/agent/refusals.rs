//! Each peer that must be refused, beside a control that gets through.

use std::sync::Arc;
use std::time::SystemTime;

use authkey_agent::Agent;
use authkey_audit::Event;
use authkey_io::{AgentClient, AgentError, host};
use authkey_proto::DenyReason::{self, *};
use authkey_proto::Role::{Caller, Listener};
use authkey_proto::rpc::{Request, Response};
use authkey_proto::wire::MAX_FLIGHT;
use authkey_proto::{Method, Step};

use crate::common::*;

/// An embedded agent admits `control`, and refuses `rogue` in both directions.
#[track_caller]
fn assert_refuses(site: &Site, control: &Parts, rogue: &Parts, reason: DenyReason) {
    let (_agent, victim) = site.run("j");
    let (_agent, rogue) = site.start(rogue);
    assert_eq!(rogue.call(&victim), denied(Listener, reason));
    assert_eq!(victim.call(&rogue), denied(Caller, reason));
    let denials = victim.records(Event::Deny);
    assert_eq!(denials.iter().map(|record| record.reason).collect::<Vec<_>>(), [Some(reason); 2]);
    assert_eq!(victim.records(Event::Allow), []);
    assert_eq!(victim.records(Event::Session), []);

    let (_agent, control) = site.start(control);
    control.call(&victim).unwrap();
    victim.call(&control).unwrap();
}

#[test]
fn a_tpm_enrolled_elsewhere_is_unenrolled_even_with_a_copied_grant_and_certificate() {
    let site = Site::new();
    let real = site.parts("b", 2);
    for copy in [None, Some(real.credential.node().clone())] {
        let credential = Site::new().parts_showing("b", 2, copy).credential;
        assert_refuses(&site, &real, &Parts { credential, ..real.clone() }, Unenrolled);
    }
}

#[test]
fn an_expired_grant_is_refused_whatever_its_holders_clock_says() {
    let site = Site::new();
    let real = site.parts("b", 2);
    let issued = SystemTime::now() - GRANT_LIFETIME;
    let grant = site.grant(&real.enrolment, host::uid(), issued);
    let rogue = Parts { grant, clock: TestClock::at(issued), ..real.clone() };
    assert_refuses(&site, &real, &rogue, GrantExpired);
}

#[test]
fn a_forged_grant_or_another_nodes_is_bad() {
    let site = Site::new();
    let real = site.parts("b", 2);
    let forged = Site::new().grant(&real.enrolment, host::uid(), SystemTime::now());
    for grant in [forged, site.parts("c", 3).grant] {
        assert_refuses(&site, &real, &Parts { grant, ..real.clone() }, BadGrant);
    }
}

#[test]
fn an_address_is_checked_at_both_ends_of_every_proof() {
    let site = Site::new();
    let ((_a, a), (_b, mut b)) = (site.start(&site.parts("a", 1)), site.start(&site.parts("b", 2)));
    let session = a.call(&b).unwrap();
    b.ip = [192, 0, 2, 3].into();
    assert_eq!(b.call(&a), denied(Listener, WrongAddress));
    assert_eq!(a.call(&b), denied(Caller, WrongAddress));
    assert_eq!(b.connect(&a, session), denied(Caller, WrongAddress));
    assert_eq!(a.connect(&b, session), denied(Caller, WrongAddress));

    b.ip = [0, 0, 0, 0].into();
    let prove = |step| b.ask(Request::Prove(b.statement(&a, session, step, Caller)));
    let Response::Proof(mac) = prove(Step::Knock) else { panic!("an unbound caller may knock") };
    assert_eq!(prove(Step::Connect), WrongAddress.into());
    let knock = b.statement(&a, session, Step::Knock, Listener);
    assert_eq!(a.ask(Request::Verify(knock, mac)), WrongAddress.into());
}

#[test]
fn a_process_of_another_user_is_refused() {
    let site = Site::new();
    let parts = site.parts("a", 1);
    site.start(&parts);
    let mut config = site.config(&parts);
    config.grants = Arc::new(site.grant(&parts.enrolment, host::uid() + 1, SystemTime::now()));
    let agent = Agent::start(config).unwrap();
    assert!(matches!(AgentClient::connect(agent.socket()), Err(AgentError::Refused(WrongUser))));
    assert_eq!(records(agent.socket(), Event::Deny)[0].reason, Some(WrongUser));
    assert_eq!(records(agent.socket(), Event::Open), []);
}

#[test]
fn garbage_and_oversize_flights_end_the_handshake() {
    let site = Site::new();
    let (_agent, rank) = site.run("j");
    for flight in [vec![], vec![0x16; 100], vec![0; MAX_FLIGHT + 1]] {
        let start =
            |role, flight| rank.ask(Request::StartHandshake(9, rank.attempt(&rank, role), flight));
        assert_eq!(start(Listener, flight.clone()), HandshakeFailed.into());
        assert!(matches!(start(Caller, vec![]), Response::Flight(_)));
        assert_eq!(rank.ask(Request::ContinueHandshake(9, flight.clone())), HandshakeFailed.into());
        assert_eq!(rank.ask(Request::ContinueHandshake(9, flight)), NO_SESSION);
    }
    rank.call(&rank).unwrap();
}

#[test]
fn a_process_cannot_prove_for_its_peer_or_claim_a_tpm_allow() {
    let site = Site::new();
    let (_agent, rank) = site.run("j");
    let session = rank.call(&rank).unwrap();
    let statement = |step| rank.statement(&rank, session, step, Caller);
    assert_eq!(rank.ask(Request::Prove(statement(Step::Accept))), Malformed.into());
    assert_eq!(rank.ask(Request::Verify(statement(Step::Connect), [0; 16])), Malformed.into());
    assert_eq!(rank.ask(Request::Verify(statement(Step::Accept), [0; 16])), BadProof.into());

    let mut attempt = rank.attempt(&rank, Caller);
    assert_eq!(rank.ask(Request::Allowed(attempt)), Malformed.into());
    assert_eq!(rank.records(Event::Allow).len(), 2);
    attempt.method = Some(Method::Key);
    assert_eq!(rank.ask(Request::Allowed(attempt)), Response::Done);
    assert_eq!(rank.records(Event::Allow).len(), 3);
}
