//! Replies to knocks in reject data, and accepts none. See `ReplyVia::Reject`.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::RawFd;
use std::time::Instant;

use authkey_io::host;
use authkey_proto::fragments::Fragments;
use authkey_proto::listener::KnockReply;
use authkey_proto::wire::Fragment;
use authkey_proto::{Attempt, Nonce, PeerTable, PendingPeer};
use libfabric::pep::Incoming;
use libfabric::{Errno, InfoRef, Result};

use crate::credentials::Credentials;
use crate::handshake::listener::ListenerEntry;
use crate::handshake::quarantine::{MAX_STRANGERS, STRANGER_TIMEOUT};
use crate::handshake::relay::{Relay, Step};
use crate::sockets::Socket;

/// The most knocks that may yet be followed by a handshake. Most never are, because only one of the
/// ranks that dial from a node makes a handshake.
const MAX_KNOCKS: usize = 4096;

/// A caller's IP, and the nonce of its knock.
type CallerId = (IpAddr, Nonce);

struct Handshake {
    fragments: Fragments,
    /// It is gone when only our last message remains to be fetched.
    relay: Option<Relay>,
}

/// The callers that have no session yet.
pub struct ViaReject {
    credentials: &'static Credentials,
    /// These have a table of their own, so that no number of knocks ends a handshake that has begun.
    knocks: PeerTable<CallerId, Attempt>,
    handshakes: PeerTable<CallerId, Handshake>,
    last_descriptor: RawFd,
}

impl ViaReject {
    pub fn new(credentials: &'static Credentials) -> Self {
        Self {
            credentials,
            knocks: PeerTable::new(MAX_KNOCKS),
            handshakes: PeerTable::new(MAX_STRANGERS),
            last_descriptor: 0,
        }
    }

    /// The reject data for a knock.
    pub fn reply(&mut self, entry: &mut ListenerEntry, knock: &Incoming) -> Result<Vec<u8>> {
        let caller = knock.info.view().destination().ok_or(Errno::INVAL)?;
        let mut listener = entry.pep.name()?;
        if listener.ip().is_unspecified() {
            listener = self.address_dialled_by(caller, listener.port())?;
        }
        let now = Instant::now();
        match entry.protocol.on_knock(
            self.credentials,
            (caller, listener),
            &knock.data,
            host::random()?,
            now,
        ) {
            KnockReply::Last(data) => Ok(data),
            KnockReply::Handshake(data, attempt) => {
                self.knocks.remove_expired(now);
                self.knocks.insert(PendingPeer {
                    key: (caller.ip(), attempt.nonce.ok_or(Errno::INVAL)?),
                    source: caller.ip(),
                    expires: now + STRANGER_TIMEOUT,
                    value: attempt,
                });
                Ok(data)
            }
        }
    }

    /// The reject data for a fragment of a handshake. If that is empty, the caller knocks again.
    pub fn handle_fragment(&mut self, request: InfoRef<'_>, fragment: Fragment<'_>) -> Vec<u8> {
        let Some(caller) = request.destination() else { return Vec::new() };
        let Some(mut entry) = self.take_handshake((caller.ip(), fragment.nonce)) else {
            return Vec::new();
        };
        let Handshake { fragments, relay } = &mut entry.value;
        match relay.as_mut().and_then(|relay| relay.receive_fragment(fragments, fragment)) {
            Some(Step::Send(message)) => fragments.queue(message),
            Some(Step::Finish(_, last)) => {
                *relay = None;
                fragments.queue(last.unwrap_or_default());
            }
            None => {}
        }
        let reply = fragments.next_fragment();
        if relay.is_some() || fragments.has_more() {
            self.handshakes.insert(entry);
        }
        reply
    }

    /// Takes out a caller's handshake, or starts it. Its time runs from the caller's knock.
    fn take_handshake(&mut self, key: CallerId) -> Option<PendingPeer<CallerId, Handshake>> {
        let now = Instant::now();
        self.handshakes.remove_expired(now);
        self.handshakes.remove(&key).or_else(|| {
            let PendingPeer { source, expires, value: attempt, .. } =
                self.knocks.take(&key, now)?;
            let relay = Some(Relay::new(self.credentials, attempt));
            Some(PendingPeer {
                key,
                source,
                expires,
                value: Handshake { fragments: Fragments::new(key.1), relay },
            })
        })
    }

    /// The address of a wildcard listener that `caller` dialled. The core tells that only to an
    /// endpoint that takes the request, which then can't be rejected with data. So we ask its socket.
    fn address_dialled_by(&mut self, caller: SocketAddr, port: u16) -> Result<SocketAddr> {
        let is_callers = |socket: &Socket| socket.peer == caller && socket.local.port() == port;
        Ok(Socket::find(&mut self.last_descriptor, is_callers).ok_or(Errno::CONNRESET)?.local)
    }
}
