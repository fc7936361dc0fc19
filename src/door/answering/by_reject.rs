//! Answers knocks in reject data, and accepts none: see [`Manner`](crate::door::Manner).

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::Instant;

use authkey_io::host;
use authkey_proto::Nonce;
use authkey_proto::listener::Reply;
use authkey_proto::pieces::Pieces;
use authkey_proto::wire::{Knock, Message, Piece};

use super::Station;
use crate::abi::{Errno, InfoRef, Result, address};
use crate::credentials::Credentials;
use crate::door::relay::{Relay, Turn};
use crate::door::{MAX_GUESTS, MAX_STAY};

struct Caller {
    nonce: Nonce,
    ip: IpAddr,
    since: Instant,
    pieces: Pieces,
    /// Gone when only our last message remains to be fetched.
    relay: Option<Relay>,
}

/// The callers whose agents are shaking hands with ours, oldest first.
pub struct Callers {
    credentials: &'static Credentials,
    waiting: VecDeque<Caller>,
}

impl Callers {
    pub fn new(credentials: &'static Credentials) -> Self {
        Self { credentials, waiting: VecDeque::new() }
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
        // Without accepting, a wildcard listener has only the caller's word for what was dialled.
        if let Ok(Message::Knock(Knock { dialled: Some(ip), .. })) = Message::decode(knock)
            && listener.ip().is_unspecified()
            && is_ours(ip, caller)
        {
            listener.set_ip(ip);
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
                self.forget_old(MAX_GUESTS - 1);
                let (nonce, relay) =
                    (attempt.nonce.ok_or(Errno::INVAL)?, Relay::new(self.credentials, attempt));
                self.waiting.push_back(Caller {
                    nonce,
                    ip: caller.ip(),
                    since: now,
                    pieces: Pieces::new(nonce),
                    relay: Some(relay),
                });
                Ok(data)
            }
        }
    }

    /// The reject data for a piece of a handshake. With none, the caller knocks again.
    pub fn converse(&mut self, request: InfoRef<'_>, piece: Piece<'_>) -> Vec<u8> {
        self.forget_old(MAX_GUESTS);
        let from = request.destination().map(|caller| caller.ip());
        let Some(at) = self
            .waiting
            .iter()
            .position(|caller| caller.nonce == piece.nonce && Some(caller.ip) == from)
        else {
            return Vec::new();
        };
        let caller = &mut self.waiting[at];
        let message = caller.pieces.take(piece).transpose();
        let turn = message.zip(caller.relay.as_mut()).map(|(message, relay)| {
            relay.hear(message.as_deref().map_err(|reason| *reason).and_then(Message::decode))
        });
        match turn {
            Some(Turn::Reply(message)) => caller.pieces.queue(message),
            Some(Turn::Over(_, last)) => {
                caller.relay = None;
                caller.pieces.queue(last.unwrap_or_default());
            }
            None => {}
        }
        let reply = caller.pieces.give();
        if caller.relay.is_none() && !caller.pieces.has_more() {
            self.waiting.remove(at);
        }
        reply
    }

    fn forget_old(&mut self, most: usize) {
        while self.waiting.len() > most
            || self.waiting.front().is_some_and(|caller| caller.since.elapsed() > MAX_STAY)
        {
            self.waiting.pop_front();
        }
    }
}

/// Whether `ip` is this host's: then the kernel would also pick it as the source. Nothing is sent.
fn is_ours(ip: IpAddr, caller: SocketAddr) -> bool {
    // A link-local address takes its interface from the caller's.
    let mut probe = caller;
    probe.set_ip(ip);
    let source = || {
        let socket = UdpSocket::bind(address::unspecified_like(probe))?;
        socket.connect(probe).and_then(|()| socket.local_addr())
    };
    match ip.is_loopback() {
        true => caller.ip().is_loopback() || is_ours(caller.ip(), caller),
        false => source().is_ok_and(|source| source.ip() == ip),
    }
}
