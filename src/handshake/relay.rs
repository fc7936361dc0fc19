//! Passes the agents' TLS handshake between our agent and the peer. The bytes mean nothing to this
//! process, and the session's secret never enters it.

use std::sync::atomic::{AtomicU64, Ordering};

use authkey_proto::fragments::Fragments;
use authkey_proto::rpc::{HandshakeId, Request, Response};
use authkey_proto::wire::{Fragment, Message};
use authkey_proto::{Attempt, Denial, DenyReason, ProverError, SessionId, caller};

use crate::credentials::{Credentials, UNEXPECTED_RESPONSE};

/// What to do next in the handshake.
pub enum Step {
    /// Send this message, and wait for the peer's.
    Send(Vec<u8>),
    /// The handshake is over. Send the last message, if there is one.
    Finish(Ending, Option<Vec<u8>>),
}

pub enum Ending {
    Established(SessionId),
    Denied(Denial),
    /// The agent gave up, and decided nothing.
    Dropped,
}

pub struct Relay {
    credentials: &'static Credentials,
    attempt: Box<Attempt>,
    /// This is set while the agent holds state for us.
    id: Option<HandshakeId>,
}

impl Relay {
    pub fn new(credentials: &'static Credentials, attempt: Attempt) -> Self {
        Self { credentials, attempt: Box::new(attempt), id: None }
    }

    /// A caller's first step. If it `may_wait`, `None` says to let another handshake go first.
    pub fn start(&mut self, may_wait: bool) -> Option<Step> {
        if !may_wait {
            return Some(self.advance(&[]));
        }
        let id = new_id();
        match self.credentials.ask(&Request::OfferHandshake(id, *self.attempt)) {
            Ok(Response::Wait) => None,
            response => Some(self.step_after(id, response)),
        }
    }

    /// Acts on the peer's message, or on the reason why there is no proper one.
    pub fn receive(&mut self, message: Result<Message<'_>, DenyReason>) -> Step {
        if let Ok(Message::Flight(flight)) = message {
            return self.advance(flight);
        }
        let denial = caller::unexpected(self.credentials, &self.attempt, message);
        Step::Finish(Ending::Denied(denial), None)
    }

    /// Takes a fragment of the peer's message, and acts once that is whole or can't become so.
    pub fn receive_fragment(
        &mut self,
        fragments: &mut Fragments,
        fragment: Fragment<'_>,
    ) -> Option<Step> {
        match fragments.receive(fragment) {
            Ok(None) => None,
            Ok(Some(message)) => Some(self.receive(Message::decode(&message))),
            Err(reason) => Some(self.receive(Err(reason))),
        }
    }

    fn advance(&mut self, flight: &[u8]) -> Step {
        let (id, request) = match self.id.take() {
            Some(id) => (id, Request::ContinueHandshake(id, flight.to_vec())),
            None => {
                let id = new_id();
                (id, Request::StartHandshake(id, *self.attempt, flight.to_vec()))
            }
        };
        self.step_after(id, self.credentials.ask(&request))
    }

    fn step_after(&mut self, id: HandshakeId, response: Result<Response, ProverError>) -> Step {
        let refusal = match response {
            Ok(Response::Flight(flight)) => {
                self.id = Some(id);
                return Step::Send(Message::Flight(&flight).encode());
            }
            Ok(Response::Established(session, flight)) => {
                let last = (!flight.is_empty()).then(|| Message::Flight(&flight).encode());
                return Step::Finish(Ending::Established(session), last);
            }
            Ok(_) => UNEXPECTED_RESPONSE,
            Err(refusal) => refusal,
        };
        match refusal {
            ProverError::NoSession => Step::Finish(Ending::Dropped, None),
            ProverError::Denied(reason) => Step::Finish(
                Ending::Denied(Denial::ours(reason)),
                Some(Message::Denied(reason).encode()),
            ),
        }
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            // If this doesn't arrive, the agent lets the handshake expire.
            let _ = self.credentials.ask(&Request::AbandonHandshake(id));
        }
    }
}

fn new_id() -> HandshakeId {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}
