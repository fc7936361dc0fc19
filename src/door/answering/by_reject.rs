//! Answers knocks in reject data, and accepts none: see [`Manner`](crate::door::Manner).

use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use authkey_io::host;
use authkey_proto::fragments::Fragments;
use authkey_proto::listener::KnockReply;
use authkey_proto::wire::Fragment;
use authkey_proto::{Attempt, Nonce, PeerTable, PendingPeer};

use super::Station;
use crate::abi::{Errno, InfoRef, Result, address};
use crate::credentials::Credentials;
use crate::door::relay::{Relay, Turn};
use crate::door::{MAX_GUESTS, MAX_STAY};

/// The most knocks that may yet be followed by a handshake. Most never are: of all the ranks that
/// dial from one node, one shakes hands.
const MAX_INVITED: usize = 4096;

/// A caller's IP, and the nonce of its knock.
type Name = (IpAddr, Nonce);

struct Conversation {
    pieces: Fragments,
    /// Gone when only our last message remains to be fetched.
    relay: Option<Relay>,
}

/// The callers that have no session yet.
pub struct Callers {
    credentials: &'static Credentials,
    /// Apart from the others, so that no number of knocks ends a handshake that has begun.
    invited: PeerTable<Name, Attempt>,
    talking: PeerTable<Name, Conversation>,
}

impl Callers {
    pub fn new(credentials: &'static Credentials) -> Self {
        Self {
            credentials,
            invited: PeerTable::new(MAX_INVITED),
            talking: PeerTable::new(MAX_GUESTS),
        }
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
        match station.protocol.on_knock(
            self.credentials,
            (caller, listener),
            knock,
            host::random()?,
            now,
        ) {
            KnockReply::Last(data) => Ok(data),
            KnockReply::Handshake(data, attempt) => {
                let name = (caller.ip(), attempt.nonce.ok_or(Errno::INVAL)?);
                self.invited.remove_expired(now);
                self.invited.insert(PendingPeer {
                    key: name,
                    source: name.0,
                    expires: now + MAX_STAY,
                    value: attempt,
                });
                Ok(data)
            }
        }
    }

    /// The reject data for a piece of a handshake. With none, the caller knocks again.
    pub fn converse(&mut self, request: InfoRef<'_>, piece: Fragment<'_>) -> Vec<u8> {
        let found = request.destination().and_then(|from| self.find((from.ip(), piece.nonce)));
        let Some(mut guest) = found else { return Vec::new() };
        let Conversation { pieces, relay } = &mut guest.value;
        match relay.as_mut().and_then(|relay| relay.hear_piece(pieces, piece)) {
            Some(Turn::Reply(message)) => pieces.queue(message),
            Some(Turn::Over(_, last)) => {
                *relay = None;
                pieces.queue(last.unwrap_or_default());
            }
            None => {}
        }
        let reply = pieces.next_fragment();
        if relay.is_some() || pieces.has_more() {
            self.talking.insert(guest);
        }
        reply
    }

    fn find(&mut self, name: Name) -> Option<PendingPeer<Name, Conversation>> {
        let now = Instant::now();
        self.talking.remove_expired(now);
        self.talking.take(&name, now).or_else(|| {
            let PendingPeer { key, source, expires, value: attempt } =
                self.invited.take(&name, now)?;
            let relay = Some(Relay::new(self.credentials, attempt));
            Some(PendingPeer {
                key,
                source,
                expires,
                value: Conversation { pieces: Fragments::new(name.1), relay },
            })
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
