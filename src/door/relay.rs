//! Carries the agents' TLS handshake through a connection in quarantine. The bytes mean nothing to
//! this process, and the session's secret never enters it.

use std::sync::atomic::{AtomicU64, Ordering};

use authkey_proto::rpc::{HandshakeId, Request, Response};
use authkey_proto::wire::Message;
use authkey_proto::{Attempt, Denial, Refusal, SessionId, caller};

use super::quarantine::{Link, Quarantine};
use crate::credentials::{CONFUSED, Credentials};

/// How a relay ended. Its link is closed, or will be when its last message has left.
pub enum End {
    Established(SessionId),
    Denied(Denial),
    /// The link or the agent gave up, and decided nothing.
    Dropped,
}

pub struct Relay {
    credentials: &'static Credentials,
    attempt: Attempt,
    /// Set while the agent holds state for us.
    id: Option<HandshakeId>,
}

impl Relay {
    pub fn new(credentials: &'static Credentials, attempt: Attempt) -> Self {
        Self { credentials, attempt, id: None }
    }

    /// Acts on a message from the peer.
    pub fn hear(&mut self, quarantine: &mut Quarantine, link: Link, message: &[u8]) -> Option<End> {
        match Message::decode(message) {
            Ok(Message::Flight(flight)) => self.advance(quarantine, link, flight),
            other => {
                quarantine.close(link);
                Some(End::Denied(caller::unexpected(self.credentials, &self.attempt, other)))
            }
        }
    }

    /// Gives the agent the peer's `flight`, empty for a caller's opening, and sends its reply.
    pub fn advance(
        &mut self,
        quarantine: &mut Quarantine,
        link: Link,
        flight: &[u8],
    ) -> Option<End> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let (id, request) = match self.id.take() {
            Some(id) => (id, Request::ContinueHandshake(id, flight.to_vec())),
            None => {
                let id = NEXT.fetch_add(1, Ordering::Relaxed);
                (id, Request::StartHandshake(id, self.attempt, flight.to_vec()))
            }
        };
        let refusal = match self.credentials.ask(&request) {
            Ok(Response::Flight(flight)) => {
                self.id = Some(id);
                let sent = quarantine
                    .expect(link)
                    .and_then(|()| quarantine.send(link, Message::Flight(&flight)));
                return sent.err().map(|_| {
                    quarantine.close(link);
                    End::Dropped
                });
            }
            Ok(Response::Established(session, flight)) => {
                quarantine.part(link, (!flight.is_empty()).then_some(Message::Flight(&flight)));
                return Some(End::Established(session));
            }
            Ok(_) => CONFUSED,
            Err(refusal) => refusal,
        };
        Some(match refusal {
            Refusal::NoSession => {
                quarantine.close(link);
                End::Dropped
            }
            Refusal::Denied(reason) => {
                quarantine.part(link, Some(Message::Denied(reason)));
                End::Denied(Denial::ours(reason))
            }
        })
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            // If this doesn't arrive, the handshake lapses.
            let _ = self.credentials.ask(&Request::AbandonHandshake(id));
        }
    }
}
