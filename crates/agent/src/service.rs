//! The answer to each request.

mod handshaking;
mod proofs;

use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use authkey_audit::{AuditSink, Event};
use authkey_proto::rpc::{self, Request, Response};
use authkey_proto::shared::KeyRequest;
use authkey_proto::{
    Attempt, Clock, Denial, DenyReason, Identity, Key, Lease, Method, ProverError,
};
use authkey_telemetry::LatencyHistogram;
use authkey_trust::handshake::TlsEndpoint;
use authkey_trust::{JobCredential, NodeCertificate, Roots};

use crate::auditor::{Auditor, Subject};
use crate::client::Caller;
use crate::handshakes::Handshakes;
use crate::rights::Rights;
use crate::sessions::Sessions;
use crate::turns::Turns;
use crate::{Error, PolicyCache, lock};

const NO_SESSION: Response = Response::Refused(ProverError::NoSession);

/// An error is a denial that has yet to be audited.
type Outcome = Result<Response, DenyReason>;

/// What all of a job's processes on a node share.
#[derive(Debug)]
pub(crate) struct Service {
    us: Identity,
    endpoint: Mutex<Arc<TlsEndpoint>>,
    rights: Rights,
    clock: Arc<dyn Clock>,
    auditor: Auditor,
    sessions: Mutex<Sessions>,
    handshakes: Mutex<Handshakes>,
    turns: Mutex<Turns>,
    handshake_latency: LatencyHistogram,
}

impl Service {
    pub(crate) fn new(
        credential: JobCredential,
        rights: Rights,
        roots: Roots,
        audit: Arc<dyn AuditSink>,
        handshake_latency: LatencyHistogram,
    ) -> Result<Self, Error> {
        let clock = rights.clock.clone();
        Ok(Self {
            auditor: Auditor::new(audit, credential.identity(), clock.clone())?,
            us: credential.identity().clone(),
            endpoint: Arc::new(TlsEndpoint::new(credential, roots, clock.clone())?).into(),
            rights,
            clock,
            sessions: Mutex::default(),
            handshakes: Mutex::default(),
            turns: Mutex::default(),
            handshake_latency,
        })
    }

    /// Shows `node` and trusts `roots` in later handshakes.
    pub(crate) fn refresh(&self, node: NodeCertificate, roots: Roots) -> Result<(), Error> {
        let credential = self.endpoint().credential().with_node(node);
        *lock(&self.endpoint) = TlsEndpoint::new(credential, roots, self.clock.clone())?.into();
        Ok(())
    }

    /// The addresses in the node's certificate.
    pub(crate) fn addresses(&self) -> Vec<IpAddr> {
        self.endpoint().credential().node().addresses().to_vec()
    }

    pub(crate) fn policy_cache(&self) -> &PolicyCache {
        self.rights.policy.policy_cache()
    }

    /// Checks that the job may connect at all.
    pub(crate) fn standing(&self) -> Result<(), DenyReason> {
        self.rights.lease_as_known(&Key::Default, None).map(drop)
    }

    /// Whether `uid` is the job's user.
    pub(crate) fn serves(&self, uid: u32) -> bool {
        self.rights.grants.current(self.clock.now()).identity().uid == uid
    }

    /// Answers the first request of a process.
    ///
    /// A revoked job is still greeted, so that it can report its cuts.
    pub(crate) fn greet(&self, caller: &Caller, request: &Request) -> Response {
        self.audited(caller, |subject| {
            require(self.serves(caller.uid), DenyReason::WrongUser)?;
            let (Request::Hello { version }
            | Request::Watch { version }
            | Request::Renewals { version }
            | Request::Manage { version }) = *request
            else {
                return Err(DenyReason::Malformed);
            };
            require(version == rpc::VERSION, DenyReason::Version)?;
            if matches!(request, Request::Watch { .. }) {
                return Ok(Response::Epoch(self.policy_cache().read().0));
            }
            // A renewal gets the true reason why the job's rights have ended, if they have.
            if matches!(request, Request::Renewals { .. }) {
                return Ok(Response::Welcome(self.us.job.clone()));
            }
            let grant = self.rights.live_grant()?;
            if matches!(request, Request::Hello { .. }) {
                self.auditor.permit(Event::Open, subject)?;
            }
            Ok(Response::Welcome(grant.identity().job.clone()))
        })
    }

    /// Answers any later request.
    pub(crate) fn answer(&self, caller: &Caller, request: Request) -> Response {
        let client = caller.id;
        self.audited(caller, |subject| match request {
            Request::Hello { .. }
            | Request::Watch { .. }
            | Request::Manage { .. }
            | Request::Renewals { .. }
            | Request::Control { .. }
            | Request::Addresses
            | Request::Unprotected(_)
            | Request::Echo(..) => Err(DenyReason::Malformed),
            Request::Closed(attempt) => {
                self.auditor.close(caller, &attempt);
                Ok(Response::Done)
            }
            Request::Use(key) => {
                subject.key = Some(key);
                self.rights.lease(&key, None).map(|lease| self.lend(key, lease))
            }
            // The cut that follows a refusal is what is audited.
            Request::Renew(key, peer) => {
                let renewed = self.rights.renew(&key, peer.as_ref());
                Ok(renewed.map_or_else(Into::into, |lease| self.lend(key, lease)))
            }
            Request::Cut(attempt, peer, reason) => {
                (subject.attempt, subject.peer) = (Some(attempt), peer);
                self.auditor.cut(reason, subject);
                Ok(Response::Done)
            }
            Request::Keys(request) => self.manage(request),
            Request::FindSession(attempt) => self.find_session(attempt, subject),
            Request::Prove(statement) => self.prove(&statement, subject),
            Request::Verify(statement, mac) => self.verify(&statement, &mac, subject),
            Request::StartHandshake(id, attempt, flight) => {
                self.start_handshake(client, id, attempt, &flight, subject)
            }
            Request::OfferHandshake(id, attempt) => {
                self.offer_handshake(client, id, attempt, subject)
            }
            Request::AwaitHandshake(ip) => {
                let is_taken = lock(&self.turns).is_taken(ip, self.clock.now());
                Ok(if is_taken { Response::Wait } else { Response::Done })
            }
            Request::ContinueHandshake(id, flight) => {
                self.end_turn(client, id, self.continue_handshake(client, id, &flight, subject))
            }
            Request::AbandonHandshake(id) => {
                lock(&self.handshakes).take(client, id, self.clock.now());
                self.end_turn(client, id, Ok(Response::Done))
            }
            Request::Allowed(attempt) => self.allowed(attempt, subject),
            Request::Denied(attempt, denial) => {
                subject.attempt = Some(attempt);
                self.auditor.deny(denial, subject);
                Ok(Response::Done)
            }
        })
    }

    /// Answers a later request on a process's connection for renewals.
    pub(crate) fn answer_renewal(&self, caller: &Caller, request: Request) -> Response {
        match request {
            Request::Renew(..) => self.answer(caller, request),
            _ => self.audited(caller, |_| Err(DenyReason::Malformed)),
        }
    }

    /// Answers a later request of a process that doesn't use the provider.
    pub(crate) fn answer_manager(&self, caller: &Caller, request: Request) -> Response {
        self.audited(caller, |subject| match request {
            Request::Keys(request) => self.manage(request),
            Request::Unprotected(detail) if detail.chars().count() <= rpc::MAX_DETAIL => {
                self.auditor.unprotected(&detail, subject).map(|()| Response::Done)
            }
            _ => Err(DenyReason::Malformed),
        })
    }

    /// Drops what a departed client left unfinished, and records that its connections have ended.
    pub(crate) fn forget(&self, caller: &Caller) {
        lock(&self.handshakes).forget(caller.id);
        lock(&self.turns).end(caller.id, None);
        self.auditor.close_all(caller);
    }

    fn us(&self) -> &Identity {
        &self.us
    }

    fn endpoint(&self) -> Arc<TlsEndpoint> {
        lock(&self.endpoint).clone()
    }

    /// The one place where a denial becomes a response, so that none goes unrecorded.
    fn audited(&self, caller: &Caller, decide: impl FnOnce(&mut Subject) -> Outcome) -> Response {
        let mut subject = Subject::new(caller);
        decide(&mut subject).unwrap_or_else(|reason| {
            self.auditor.deny(Denial::ours(reason), &subject);
            reason.into()
        })
    }

    fn lend(&self, key: Key, lease: Lease) -> Response {
        if let Key::Shared(key) = key {
            self.rights.policy.uses(key);
        }
        Response::Lease(lease)
    }

    fn manage(&self, request: KeyRequest) -> Outcome {
        // A revoked job must not list others or lift its own revocation.
        self.rights.policy.catch_up();
        match self.rights.lease_as_known(&Key::Default, None) {
            // Only the source can say what is wrong with the ledger, and listing changes nothing.
            Err(DenyReason::NoLedger) => {
                let error = self.rights.policy.manage(KeyRequest::Next(None)).err();
                Ok(Response::Keys(Err(error.ok_or(DenyReason::NoLedger)?)))
            }
            standing => standing.map(|_| Response::Keys(self.rights.policy.manage(request))),
        }
    }

    fn allowed(&self, attempt: Attempt, subject: &mut Subject) -> Outcome {
        subject.attempt = Some(attempt);
        // Only the agent itself may say that a peer proved itself under `tpm`.
        require(attempt.method.is_some_and(|method| method != Method::Tpm), DenyReason::Malformed)?;
        // Only `tpm` proves that a peer is on a list.
        require(!matches!(attempt.key, Key::Shared(_)), DenyReason::Malformed)?;
        self.rights.standing(&attempt)?;
        self.auditor.permit(Event::Allow, subject)?;
        Ok(Response::Done)
    }
}

fn require(condition: bool, otherwise: DenyReason) -> Result<(), DenyReason> {
    condition.then_some(()).ok_or(otherwise)
}
