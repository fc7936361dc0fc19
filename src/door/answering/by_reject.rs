//! Answers knocks in reject data, and accepts none: see [`Manner`](crate::door::Manner).

use std::net::SocketAddr;
use std::time::Instant;

use authkey_io::host;
use authkey_proto::Attempt;
use authkey_proto::listener::Reply;
use authkey_proto::pieces::Pieces;
use authkey_proto::wire::Piece;

use super::Station;
use super::lobby::{Guest, Lobby, Name};
use crate::abi::{Errno, InfoRef, Result, address};
use crate::credentials::Credentials;
use crate::door::MAX_GUESTS;
use crate::door::relay::{Relay, Turn};

/// The most knocks that may yet be followed by a handshake. Most never are: of all the ranks that
/// dial from one node, one shakes hands.
const MAX_INVITED: usize = 4096;

struct Conversation {
    pieces: Pieces,
    /// Gone when only our last message remains to be fetched.
    relay: Option<Relay>,
}

/// The callers that have no session yet.
pub struct Callers {
    credentials: &'static Credentials,
    /// Apart from the others, so that no number of knocks ends a handshake that has begun.
    invited: Lobby<Attempt>,
    talking: Lobby<Conversation>,
}

impl Callers {
    pub fn new(credentials: &'static Credentials) -> Self {
        Self { credentials, invited: Lobby::new(MAX_INVITED), talking: Lobby::new(MAX_GUESTS) }
    }

    /// The reject data for a knock.
    pub fn answer(
        &mut self,
        station: &mut Station,
        request: InfoRef<'_>,
        knock: &[u8],
    ) -> Result<Vec<u8>> {
        let (caller, mut listener) =
            (request.destination().ok_or(Errno::INVAL)?, station.port.name()?);
        if listener.ip().is_unspecified() {
            listener = dialled_by(caller, listener.port())?;
        }
        let now = Instant::now();
        match station.protocol.knocked(
            self.credentials,
            (caller, listener),
            knock,
            host::random()?,
            now,
        ) {
            Reply::Last(data) => Ok(data),
            Reply::Handshake(data, attempt) => {
                let name = (caller.ip(), attempt.nonce.ok_or(Errno::INVAL)?);
                self.invited.seat(Guest { name, since: now, state: attempt });
                Ok(data)
            }
        }
    }

    /// The reject data for a piece of a handshake. With none, the caller knocks again.
    pub fn converse(&mut self, request: InfoRef<'_>, piece: Piece<'_>) -> Vec<u8> {
        let found = request.destination().and_then(|from| self.find((from.ip(), piece.nonce)));
        let Some(mut guest) = found else { return Vec::new() };
        let Conversation { pieces, relay } = &mut guest.state;
        match relay.as_mut().and_then(|relay| relay.hear_piece(pieces, piece)) {
            Some(Turn::Reply(message)) => pieces.queue(message),
            Some(Turn::Over(_, last)) => {
                *relay = None;
                pieces.queue(last.unwrap_or_default());
            }
            None => {}
        }
        let reply = pieces.give();
        if relay.is_some() || pieces.has_more() {
            self.talking.seat(guest);
        }
        reply
    }

    fn find(&mut self, name: Name) -> Option<Guest<Conversation>> {
        let now = Instant::now();
        self.talking.call(name, now).or_else(|| {
            let Guest { since, state: attempt, .. } = self.invited.call(name, now)?;
            let relay = Some(Relay::new(self.credentials, attempt));
            Some(Guest { name, since, state: Conversation { pieces: Pieces::new(name.1), relay } })
        })
    }
}

/// The address of a wildcard listener that `caller` dialled. The core tells only an endpoint that
/// takes the request, which could then no longer be rejected with data. So we ask its socket.
fn dialled_by(caller: SocketAddr, port: u16) -> Result<SocketAddr> {
    address::connected_sockets()
        .find(|(_, local, peer)| *peer == caller && local.port() == port)
        .map(|(_, local, _)| local)
        .ok_or(Errno::CONNRESET)
}
