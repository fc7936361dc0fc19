//! Passes the agents' TLS handshake between ours and the peer. The bytes mean nothing to this
//! process, and the session's secret never enters it.

use std::sync::atomic::{AtomicU64, Ordering};

use authkey_proto::fragments::Fragments;
use authkey_proto::rpc::{HandshakeId, Request, Response};
use authkey_proto::wire::{Fragment, Message};
use authkey_proto::{Attempt, Denial, DenyReason, ProverError, SessionId, caller};

use crate::credentials::{CONFUSED, Credentials};

/// What to do after one step of the handshake.
pub enum Turn {
    /// Send this message, and wait for the peer's.
    Reply(Vec<u8>),
    /// It is over. Send the last message, if there is one.
    Over(End, Option<Vec<u8>>),
}

pub enum End {
    Established(SessionId),
    Denied(Denial),
    /// The agent gave up, and decided nothing.
    Dropped,
}

pub struct Relay {
    credentials: &'static Credentials,
    attempt: Box<Attempt>,
    /// Set while the agent holds state for us.
    id: Option<HandshakeId>,
}

impl Relay {
    pub fn new(credentials: &'static Credentials, attempt: Attempt) -> Self {
        Self { credentials, attempt: Box::new(attempt), id: None }
    }

    /// A caller's first step. If it `may_wait`, `None` says to let another handshake go first.
    pub fn open(&mut self, may_wait: bool) -> Option<Turn> {
        if !may_wait {
            return Some(self.advance(&[]));
        }
        let id = new_id();
        match self.credentials.ask(&Request::OfferHandshake(id, *self.attempt)) {
            Ok(Response::Wait) => None,
            response => Some(self.take_turn(id, response)),
        }
    }

    /// Acts on the peer's message, or on the reason why there is no proper one.
    pub fn hear(&mut self, message: Result<Message<'_>, DenyReason>) -> Turn {
        match message {
            Ok(Message::Flight(flight)) => self.advance(flight),
            other => Turn::Over(
                End::Denied(caller::unexpected(self.credentials, &self.attempt, other)),
                None,
            ),
        }
    }

    /// Takes a piece of the peer's message, and acts once that is whole or can't be.
    pub fn hear_piece(&mut self, pieces: &mut Fragments, piece: Fragment<'_>) -> Option<Turn> {
        match pieces.receive(piece) {
            Ok(message) => message.map(|message| self.hear(Message::decode(&message))),
            Err(reason) => Some(self.hear(Err(reason))),
        }
    }

    fn advance(&mut self, flight: &[u8]) -> Turn {
        let (id, request) = match self.id.take() {
            Some(id) => (id, Request::ContinueHandshake(id, flight.to_vec())),
            None => {
                let id = new_id();
                (id, Request::StartHandshake(id, *self.attempt, flight.to_vec()))
            }
        };
        self.take_turn(id, self.credentials.ask(&request))
    }

    fn take_turn(&mut self, id: HandshakeId, response: Result<Response, ProverError>) -> Turn {
        let refusal = match response {
            Ok(Response::Flight(flight)) => {
                self.id = Some(id);
                return Turn::Reply(Message::Flight(&flight).encode());
            }
            Ok(Response::Established(session, flight)) => {
                let last = (!flight.is_empty()).then(|| Message::Flight(&flight).encode());
                return Turn::Over(End::Established(session), last);
            }
            Ok(_) => CONFUSED,
            Err(refusal) => refusal,
        };
        match refusal {
            ProverError::NoSession => Turn::Over(End::Dropped, None),
            ProverError::Denied(reason) => Turn::Over(
                End::Denied(Denial::ours(reason)),
                Some(Message::Denied(reason).encode()),
            ),
        }
    }
}

fn new_id() -> HandshakeId {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Drop for Relay {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            // If this doesn't arrive, the handshake lapses.
            let _ = self.credentials.ask(&Request::AbandonHandshake(id));
        }
    }
}
