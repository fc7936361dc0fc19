//! Several jobs behind one IP, knocked at as the provider does it.

use std::time::Instant;

use authkey_audit::Event;
use authkey_io::host;
use authkey_proto::DenyReason::{self, *};
use authkey_proto::caller::{ConnectParams, KnockOutcome, KnockPlan, Knocking};
use authkey_proto::listener::{self, Listener};
use authkey_proto::rpc::{Request, Response};
use authkey_proto::shared::KeyRequest;
use authkey_proto::{
    Attempt, Denial, Identity, Lease, Mac, Method, Methods, Prover, ProverError, Role, SessionId,
    Statement,
};

use crate::common::*;

impl Prover for Rank {
    fn methods(&self) -> Methods {
        Method::Tpm.into()
    }

    fn find_session(&self, attempt: &Attempt) -> Result<SessionId, ProverError> {
        match self.ask(Request::FindSession(*attempt)) {
            Response::Session(session) => Ok(session),
            other => Err(refusal(other)),
        }
    }

    fn prove(&self, statement: &Statement) -> Result<Mac, ProverError> {
        match self.ask(Request::Prove(statement.clone())) {
            Response::Proof(mac) => Ok(mac),
            other => Err(refusal(other)),
        }
    }

    fn verify(
        &self,
        statement: &Statement,
        mac: &Mac,
    ) -> Result<Option<(Identity, Lease)>, ProverError> {
        match self.ask(Request::Verify(statement.clone(), *mac)) {
            Response::Verified(peer, lease) => Ok(Some((peer, lease))),
            other => Err(refusal(other)),
        }
    }

    fn denied(&self, attempt: &Attempt, denial: Denial) {
        self.ask(Request::Denied(*attempt, denial));
    }
}

fn refusal(response: Response) -> ProverError {
    let Response::Refused(refusal) = response else { panic!("unexpected {response:?}") };
    refusal
}

/// Knocks until `to` has proved itself. Gives the numbers of knocks and of handshakes.
fn knock(from: &Rank, to: &Rank) -> Result<(u32, u32), DenyReason> {
    let Attempt { caller: source, listener, key, .. } = from.attempt(to, Role::Caller);
    let params = ConnectParams { core: "tcp".into(), source, listener, key, user_data: Vec::new() };
    let mut listening = Listener::new("tcp".into(), to.key);
    let now = Instant::now();
    let mut plan = KnockPlan::First;
    let mut handshakes = 0;
    for knocks in 1..=3 {
        let (knocking, message) =
            Knocking::start(from, &params, plan, host::random().unwrap(), now)
                .map_err(|denial| denial.reason)?;
        let (listener::KnockReply::Last(reply) | listener::KnockReply::Handshake(reply, _)) =
            listening.on_knock(to, (source, listener), &message, host::random().unwrap(), now);
        plan = match knocking.on_reply(from, source, &reply, now).map_err(|denial| denial.reason)? {
            KnockOutcome::Proved(_) => return Ok((knocks, handshakes)),
            KnockOutcome::Again(plan) => plan,
            KnockOutcome::Handshake(_) => match from.handshake(to) {
                Ok(session) => {
                    handshakes += 1;
                    KnockPlan::Session(session)
                }
                Err((_, ProverError::Denied(reason))) => return Err(reason),
                Err(other) => panic!("unexpected {other:?}"),
            },
        };
    }
    panic!("three knocks were not enough");
}

fn at(port: u16, mut rank: Rank) -> Rank {
    rank.port = port;
    rank
}

#[test]
fn two_jobs_on_one_key_need_one_handshake_for_each_pair_of_agents() {
    let site = Site::new();
    let [(_a, a), (_b, b)] = ["a", "b"].map(|job| site.run(job));
    let key = site.share(&["a", "b"]);
    let [a1, a2, b1, b2] =
        [(1, &a), (2, &a), (3, &b), (4, &b)].map(|(port, rank)| at(port, rank.using(key)));

    assert_eq!(knock(&a1, &b1), Ok((2, 1)));
    // The only session is with b, and the listener's agent knows it.
    assert_eq!(knock(&a1, &a2), Ok((2, 1)));
    assert_eq!(knock(&a2, &a1), Ok((1, 0)));
    assert_eq!(knock(&a1, &b2), Ok((2, 0)));
    assert_eq!(knock(&a2, &b2), Ok((1, 0)));
    assert_eq!(knock(&b2, &a1), Ok((1, 0)));
    // Another job now listens on the port.
    assert_eq!(knock(&a1, &at(4, a.using(key))), Ok((2, 0)));
    assert_eq!(knock(&a, &at(3, a.using(key))), Err(BadProof));
    assert_eq!(b.records(Event::Deny), []);
    assert_eq!(a.records(Event::Deny).len(), 2);
}

#[test]
fn a_session_with_one_job_never_decides_for_another() {
    let site = Site::new();
    let [(_a, own), (_b, b), (_c, c)] = ["a", "b", "c"].map(|job| site.run(job));
    let key = own.share(&["b", "c"]);
    let [a, b, c] = [&own, &b, &c].map(|rank| rank.using(key));
    assert_eq!(knock(&a, &b), Ok((2, 1)));
    assert_eq!(knock(&b, &own), Err(OtherJob));
    assert_eq!(knock(&own, &own), Ok((2, 1)));
    assert_eq!(knock(&a, &c), Ok((3, 1)));

    knock(&a, &b).unwrap();
    a.ask(Request::Keys(KeyRequest::Revoke(key, Some(job("b")))));
    assert_eq!(knock(&a, &a), Ok((1, 0)));
    assert_eq!(knock(&a, &b), Err(KeyRevoked));
    assert_eq!(knock(&a, &c), Ok((2, 0)));
}
