//! The requests that make a session.

use authkey_audit::Event;
use authkey_proto::rpc::{HandshakeId, Response};
use authkey_proto::{Attempt, DenyReason, Identity, Role};
use authkey_trust::handshake::Session;

use super::{NO_SESSION, Outcome, Service, require};
use crate::auditor::Subject;
use crate::client::ClientId;
use crate::handshakes::{Handshake, State};
use crate::lock;

impl Service {
    pub(super) fn offer_handshake(
        &self,
        client: ClientId,
        id: HandshakeId,
        attempt: Attempt,
        subject: &mut Subject,
    ) -> Outcome {
        require(attempt.role == Role::Caller, DenyReason::Malformed)?;
        if !lock(&self.turns).take(attempt.peer().ip(), (client, id), self.clock.now()) {
            return Ok(Response::Wait);
        }
        self.end_turn(client, id, self.start_handshake(client, id, attempt, &[], subject))
    }

    /// Ends a handshake's turn, unless `outcome` carries it on.
    pub(super) fn end_turn(&self, client: ClientId, id: HandshakeId, outcome: Outcome) -> Outcome {
        if !matches!(outcome, Ok(Response::Flight(_))) {
            lock(&self.turns).end(client, Some(id));
        }
        outcome
    }

    pub(super) fn start_handshake(
        &self,
        client: ClientId,
        id: HandshakeId,
        attempt: Attempt,
        flight: &[u8],
        subject: &mut Subject,
    ) -> Outcome {
        subject.attempt = Some(attempt);
        self.rights.standing(&attempt)?;
        let started = self.clock.now();
        if !lock(&self.handshakes).has_room(attempt.role, started) {
            return Ok(NO_SESSION);
        }
        let peer = attempt.peer().ip();
        let (state, reply) = match attempt.role {
            Role::Caller => {
                require(flight.is_empty(), DenyReason::Malformed)?;
                let (calling, first) = self.endpoint().call(peer)?;
                (State::Calling(calling), first)
            }
            Role::Listener => {
                let (answering, second) = self.endpoint().answer(peer, flight)?;
                (State::Answering(answering), second)
            }
        };
        lock(&self.handshakes).put(client, id, Handshake { state, attempt, started });
        Ok(Response::Flight(reply))
    }

    pub(super) fn continue_handshake(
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
        let (grant, key) = (self.rights.live_grant()?, handshake.attempt.key);
        let judge = |peer: &Identity| {
            subject.peer = Some(peer.clone());
            self.rights.lease(&key, Some(peer)).map(drop)
        };
        let (session, last) = match handshake.state {
            State::Calling(calling) => {
                let (called, third) = calling.reply(flight, grant)?;
                let handshake = Handshake { state: State::Called(called), ..handshake };
                lock(&self.handshakes).put(client, id, handshake);
                return Ok(Response::Flight(third));
            }
            State::Answering(answering) => {
                answering.finish(&self.endpoint(), flight, grant, judge)?
            }
            State::Called(called) => (called.finish(&self.endpoint(), flight, judge)?, Vec::new()),
        };
        let established = Response::Established(session.id(), last);
        self.keep(session, subject)?;
        lock(&self.turns).made(handshake.attempt.peer().ip(), self.clock.now());
        let elapsed = self.clock.now().duration_since(handshake.started);
        self.handshake_latency.observe(elapsed.unwrap_or_default());
        Ok(established)
    }

    fn keep(&self, session: Session, subject: &Subject) -> Result<(), DenyReason> {
        let now = self.clock.now();
        // When the agent has called itself, its listening half has kept the session already.
        if lock(&self.sessions).get(&session.id(), now).is_none() {
            self.auditor.permit(Event::Session, subject)?;
            lock(&self.sessions).insert(
                session,
                self.us(),
                self.endpoint().credential().node(),
                now,
            );
        }
        Ok(())
    }
}
