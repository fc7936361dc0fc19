//! The answer to each request.

use std::sync::{Arc, Mutex};

use authkey_io::AuditLog;
use authkey_proto::audit::Event;
use authkey_proto::rpc::{self, HandshakeId, Request, Response};
use authkey_proto::{
    Attempt, Denial, DenyReason, Key, Lease, Mac, Method, Refusal, Role, Statement, Step,
};
use authkey_trust::handshake::{Endpoint, Session};
use authkey_trust::{Clock, Grant, JobCredential, Root};

use crate::auditor::{Auditor, Subject};
use crate::client::ClientId;
use crate::handshakes::{Handshake, Handshakes, State};
use crate::sessions::Sessions;
use crate::{Error, GrantSource, lock};

const NO_SESSION: Response = Response::Refused(Refusal::NoSession);

/// An error is a denial that has yet to be audited.
type Outcome = Result<Response, DenyReason>;

/// What all of an agent's clients share.
#[derive(Debug)]
pub(crate) struct Service {
    endpoint: Endpoint,
    grants: Arc<dyn GrantSource>,
    clock: Arc<dyn Clock>,
    auditor: Auditor,
    sessions: Mutex<Sessions>,
    handshakes: Mutex<Handshakes>,
}

impl Service {
    pub(crate) fn new(
        credential: JobCredential,
        grants: Arc<dyn GrantSource>,
        root: Root,
        clock: Arc<dyn Clock>,
        audit: Arc<AuditLog>,
    ) -> Result<Self, Error> {
        Ok(Self {
            auditor: Auditor::new(audit, credential.identity(), clock.clone())?,
            endpoint: Endpoint::new(credential, root, clock.clone())?,
            grants,
            clock,
            sessions: Mutex::default(),
            handshakes: Mutex::default(),
        })
    }

    pub(crate) fn audit_log(&self) -> &AuditLog {
        &self.auditor.log
    }

    /// Whether `uid` is the job's user.
    pub(crate) fn serves(&self, uid: u32) -> bool {
        self.grants.current(self.clock.now()).identity().uid == uid
    }

    /// Answers the first request of a process that runs as `uid`.
    pub(crate) fn greet(&self, uid: u32, request: &Request) -> Response {
        self.audited(|subject| {
            require(self.serves(uid), DenyReason::WrongUser)?;
            let Request::Hello { version } = *request else { return Err(DenyReason::Malformed) };
            require(version == rpc::VERSION, DenyReason::Version)?;
            let grant = self.live_grant()?;
            self.auditor.permit(Event::Open, subject)?;
            Ok(Response::Welcome(grant.identity().job.clone()))
        })
    }

    /// Answers any later request.
    pub(crate) fn answer(&self, client: ClientId, request: Request) -> Response {
        self.audited(|subject| match request {
            Request::Hello { .. } | Request::Watch { .. } | Request::Cut(..) | Request::Keys(_) => {
                Err(DenyReason::Malformed)
            }
            Request::Use(key) | Request::Renew(key, _) => {
                require(!matches!(key, Key::Shared(_)), DenyReason::NotListed)?;
                self.lease().map(Response::Lease)
            }
            Request::FindSession(attempt) => self.find_session(attempt, subject),
            Request::Prove(statement) => self.prove(&statement, subject),
            Request::Verify(statement, mac) => self.verify(&statement, &mac, subject),
            Request::StartHandshake(id, attempt, flight) => {
                self.start_handshake(client, id, attempt, &flight, subject)
            }
            Request::ContinueHandshake(id, flight) => {
                self.continue_handshake(client, id, &flight, subject)
            }
            Request::AbandonHandshake(id) => {
                lock(&self.handshakes).take(client, id, self.clock.now());
                Ok(Response::Done)
            }
            Request::Allowed(attempt) => self.allowed(attempt, subject),
            Request::Denied(attempt, denial) => {
                subject.attempt = Some(attempt);
                self.auditor.deny(denial, subject);
                Ok(Response::Done)
            }
        })
    }

    /// Drops what a departed client left unfinished.
    pub(crate) fn forget(&self, client: ClientId) {
        lock(&self.handshakes).forget(client);
    }

    /// The one place where a denial becomes a response, so that none goes unrecorded.
    fn audited(&self, decide: impl FnOnce(&mut Subject) -> Outcome) -> Response {
        let mut subject = Subject::default();
        decide(&mut subject).unwrap_or_else(|reason| {
            self.auditor.deny(Denial::ours(reason), &subject);
            reason.into()
        })
    }

    fn live_grant(&self) -> Result<Grant, DenyReason> {
        let now = self.clock.now();
        let grant = self.grants.current(now);
        grant.check_live(now).map(|()| grant)
    }

    fn find_session(&self, attempt: Attempt, subject: &mut Subject) -> Outcome {
        subject.attempt = Some(attempt);
        self.live_grant()?;
        let found = lock(&self.sessions).find(attempt.peer().ip(), self.clock.now());
        Ok(found.map_or(NO_SESSION, Response::Session))
    }

    fn prove(&self, statement: &Statement, subject: &mut Subject) -> Outcome {
        subject.attempt = Some(statement.attempt);
        require(statement.step.sender() == statement.attempt.role, DenyReason::Malformed)?;
        let Some(session) = self.session_for(statement, subject)? else { return Ok(NO_SESSION) };
        Ok(Response::Proof(session.prove(statement)))
    }

    fn verify(&self, statement: &Statement, mac: &Mac, subject: &mut Subject) -> Outcome {
        subject.attempt = Some(statement.attempt);
        require(statement.step.sender() != statement.attempt.role, DenyReason::Malformed)?;
        let Some(session) = self.session_for(statement, subject)? else { return Ok(NO_SESSION) };
        // Anyone can name a session, so a proof that fails says nothing of the peer's node.
        session.verify(statement, mac).inspect_err(|_| subject.peer_node = None)?;
        if statement.step.is_decisive() {
            self.auditor.permit(Event::Allow, subject)?;
        }
        Ok(Response::Verified(session.peer_grant().identity().clone(), self.lease()?))
    }

    fn lease(&self) -> Result<Lease, DenyReason> {
        let now = self.clock.now();
        Ok(Lease { until: now + self.live_grant()?.remaining(now), epoch: 0 })
    }

    /// The conditions of every proof, ours or the peer's.
    fn session_for(
        &self,
        statement: &Statement,
        subject: &mut Subject,
    ) -> Result<Option<Arc<Session>>, DenyReason> {
        let attempt = &statement.attempt;
        require(attempt.method == Some(Method::Tpm), DenyReason::Malformed)?;
        self.live_grant()?;
        let Some(session) = lock(&self.sessions).get(&statement.session, self.clock.now()) else {
            return Ok(None);
        };
        let our_ip = attempt.local().ip().to_canonical();
        let unbound = (statement.step, attempt.role) == (Step::Knock, Role::Caller)
            && our_ip.is_unspecified();
        require(
            unbound || self.endpoint.credential().node().owns(our_ip),
            DenyReason::WrongAddress,
        )?;
        require(session.peer_node().owns(attempt.peer().ip()), DenyReason::WrongAddress)?;
        subject.peer_node = Some(session.peer_node().name().clone());
        Ok(Some(session))
    }

    fn allowed(&self, attempt: Attempt, subject: &mut Subject) -> Outcome {
        subject.attempt = Some(attempt);
        // Only the agent itself may say that a peer proved itself under `tpm`.
        require(attempt.method.is_some_and(|method| method != Method::Tpm), DenyReason::Malformed)?;
        self.auditor.permit(Event::Allow, subject)?;
        Ok(Response::Done)
    }

    fn start_handshake(
        &self,
        client: ClientId,
        id: HandshakeId,
        attempt: Attempt,
        flight: &[u8],
        subject: &mut Subject,
    ) -> Outcome {
        subject.attempt = Some(attempt);
        self.live_grant()?;
        let started = self.clock.now();
        if !lock(&self.handshakes).make_room(client, attempt.role, started) {
            return Ok(NO_SESSION);
        }
        let peer = attempt.peer().ip();
        let (state, reply) = match attempt.role {
            Role::Caller => {
                require(flight.is_empty(), DenyReason::Malformed)?;
                let (calling, first) = self.endpoint.call(peer)?;
                (State::Calling(calling), first)
            }
            Role::Listener => {
                let (answering, second) = self.endpoint.answer(peer, flight)?;
                (State::Answering(answering), second)
            }
        };
        lock(&self.handshakes).put(client, id, Handshake { state, attempt, started });
        Ok(Response::Flight(reply))
    }

    fn continue_handshake(
        &self,
        client: ClientId,
        id: HandshakeId,
        flight: &[u8],
        subject: &mut Subject,
    ) -> Outcome {
        let Some(handshake) = lock(&self.handshakes).take(client, id, self.clock.now()) else {
            return Ok(NO_SESSION);
        };
        subject.attempt = Some(handshake.attempt);
        let grant = self.live_grant()?;
        let (session, last) = match handshake.state {
            State::Calling(calling) => {
                let (called, third) = calling.reply(flight, grant)?;
                let handshake = Handshake { state: State::Called(called), ..handshake };
                lock(&self.handshakes).put(client, id, handshake);
                return Ok(Response::Flight(third));
            }
            State::Answering(answering) => answering.finish(&self.endpoint, flight, grant)?,
            State::Called(called) => (called.finish(&self.endpoint, flight)?, Vec::new()),
        };
        let established = Response::Established(session.id(), last);
        self.keep(session, subject)?;
        Ok(established)
    }

    fn keep(&self, session: Session, subject: &mut Subject) -> Result<(), DenyReason> {
        subject.peer_node = Some(session.peer_node().name().clone());
        let now = self.clock.now();
        // When the agent has called itself, its listening half has kept the session already.
        if lock(&self.sessions).get(&session.id(), now).is_none() {
            self.auditor.permit(Event::Session, subject)?;
            lock(&self.sessions).insert(session, self.endpoint.credential().node(), now);
        }
        Ok(())
    }
}

fn require(condition: bool, otherwise: DenyReason) -> Result<(), DenyReason> {
    condition.then_some(()).ok_or(otherwise)
}
