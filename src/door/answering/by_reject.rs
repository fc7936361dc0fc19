//! Answers knocks in reject data, and accepts none: see [`Manner`](crate::door::Manner).

use std::collections::VecDeque;
use std::ffi::c_int;
use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::RawFd;
use std::time::Instant;

use authkey_io::host;
use authkey_proto::Nonce;
use authkey_proto::listener::Reply;
use authkey_proto::pieces::Pieces;
use authkey_proto::wire::Piece;

use super::Station;
use crate::abi::{Errno, InfoRef, Result, Status, address};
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
        match caller.relay.as_mut().and_then(|relay| relay.hear_piece(&mut caller.pieces, piece)) {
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

/// The address of a wildcard listener that `caller` dialled. The core tells only an endpoint that
/// takes the request, which could then no longer be rejected with data. So we ask its socket.
fn dialled_by(caller: SocketAddr, port: u16) -> Result<SocketAddr> {
    let name = |fd: RawFd,
                call: unsafe extern "C" fn(
        RawFd,
        *mut libc::sockaddr,
        *mut libc::socklen_t,
    ) -> c_int| {
        address::fetch(|out, len| {
            // SAFETY: `fetch` gives a buffer with its length. Asking disturbs no descriptor.
            unsafe { call(fd, out.cast(), &mut (*len as libc::socklen_t)) }.into_result()
        })
    };
    fs::read_dir("/proc/self/fd")?
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .filter(|fd| name(*fd, libc::getpeername) == Ok(caller))
        .find_map(|fd| name(fd, libc::getsockname).ok().filter(|local| local.port() == port))
        .ok_or(Errno::CONNRESET)
}
