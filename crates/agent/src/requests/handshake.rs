//! The requests that make a session.

use std::net::IpAddr;

use authkey_audit::Event;
use authkey_io::lock;
use authkey_proto::DenyReason::Malformed;
use authkey_proto::rpc::{HandshakeId, Response};
use authkey_proto::{Attempt, Identity, Role};

use super::handler::{Decision, NO_SESSION, RequestHandler, deny_unless};
use crate::handshakes::{Handshake, TlsState};

impl RequestHandler<'_> {
    /// Starts a handshake, unless another process of the job is making one with the same address.
    pub(super) fn offer_handshake(&mut self, id: HandshakeId, attempt: Attempt) -> Decision {
        deny_unless(attempt.role == Role::Caller, Malformed)?;
        let key = (self.client.id, id);
        if !lock(&self.job.single_flight).try_begin(attempt.peer().ip(), key, self.job.now()) {
            return Ok(Response::Wait);
        }
        let decision = self.start_handshake(id, attempt, &[]);
        self.release_waiters(id, decision)
    }

    pub(super) fn await_handshake(&self, ip: IpAddr) -> Decision {
        let is_running = lock(&self.job.single_flight).is_running(ip, self.job.now());
        Ok(if is_running { Response::Wait } else { Response::Done })
    }

    /// Ends the other processes' wait for a handshake, unless `decision` carries it on.
    pub(super) fn release_waiters(&self, id: HandshakeId, decision: Decision) -> Decision {
        if !matches!(decision, Ok(Response::Flight(_))) {
            lock(&self.job.single_flight).end(|key| key == (self.client.id, id));
        }
        decision
    }

    pub(super) fn start_handshake(
        &mut self,
        id: HandshakeId,
        attempt: Attempt,
        flight: &[u8],
    ) -> Decision {
        self.auditor.subject.attempt = Some(attempt);
        self.job.authorizer.authorize_attempt(&attempt)?;
        let started = self.job.now();
        if !lock(&self.job.handshakes).has_room(attempt.role, started) {
            return Ok(NO_SESSION);
        }
        let (state, reply) = match attempt.role {
            Role::Caller => {
                deny_unless(flight.is_empty(), Malformed)?;
                let (calling, first) = self.job.tls().call(attempt.peer().ip())?;
                (TlsState::Calling(calling), first)
            }
            Role::Listener => {
                let (answering, second) = self.job.tls().answer(attempt.peer().ip(), flight)?;
                (TlsState::Answering(answering), second)
            }
        };
        let handshake = Handshake { state, attempt, started };
        lock(&self.job.handshakes).insert((self.client.id, id), handshake);
        Ok(Response::Flight(reply))
    }

    pub(super) fn continue_handshake(&mut self, id: HandshakeId, flight: &[u8]) -> Decision {
        let job = self.job;
        let key = (self.client.id, id);
        let Some(Handshake { state, attempt, started }) =
            lock(&job.handshakes).take(key, job.now())
        else {
            return Ok(NO_SESSION);
        };
        self.auditor.subject.attempt = Some(attempt);
        let grant = job.authorizer.live_grant()?;
        let authorize = |peer: &Identity| {
            self.auditor.subject.peer = Some(peer.clone());
            job.authorizer.authorize(&attempt.key, Some(peer)).map(drop)
        };
        let (session, last_flight) = match state {
            TlsState::Calling(calling) => {
                let (called, third) = calling.reply(flight, grant)?;
                let state = TlsState::Called(called);
                lock(&job.handshakes).insert(key, Handshake { state, attempt, started });
                return Ok(Response::Flight(third));
            }
            TlsState::Answering(answering) => {
                answering.finish(&job.tls(), flight, grant, authorize)?
            }
            TlsState::Called(called) => (called.finish(&job.tls(), flight, authorize)?, Vec::new()),
        };
        let established = Response::Established(session.id(), last_flight);
        let now = job.now();
        // If the agent has called itself, its listener's end has stored the session already.
        if lock(&job.sessions).get(&session.id(), now).is_none() {
            self.auditor.audit_or_deny(Event::Session)?;
            lock(&job.sessions).insert(session, job.tls().credential(), now);
        }
        lock(&job.single_flight).on_established(attempt.peer().ip(), job.now());
        job.handshake_latency.observe(now.duration_since(started).unwrap_or_default());
        Ok(established)
    }
}
