//! The handshakes that wait for a peer's next flight.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use authkey_proto::rpc::HandshakeId;
use authkey_proto::{Attempt, PeerTable, PendingPeer, Role};
use authkey_trust::handshake::{Answering, Called, Calling};

use crate::server::ClientId;

/// The job's own handshakes have a limit of their own, so that no peer can use it up.
const MAX_OUTBOUND: usize = 8192;
/// Anyone on the network can start an inbound handshake.
const MAX_INBOUND: usize = 2048;
const MAX_INBOUND_PER_CLIENT: usize = 128;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);

/// Each client numbers its own handshakes.
pub(crate) type HandshakeKey = (ClientId, HandshakeId);
type Table<V> = PeerTable<HandshakeKey, V, SystemTime>;

#[derive(Debug)]
pub(crate) enum TlsState {
    Calling(Calling),
    Called(Called),
    Answering(Answering),
}

#[derive(Debug)]
pub(crate) struct Handshake {
    pub(crate) state: TlsState,
    pub(crate) attempt: Attempt,
    pub(crate) started: SystemTime,
}

#[derive(Debug)]
pub(crate) struct Handshakes {
    /// None of these is evicted, because [`Handshakes::has_room`] bounds them.
    outbound: Table<Box<Handshake>>,
    inbound: Table<Box<Handshake>>,
    /// Each client's part of `inbound`, as it was when that client last added to it.
    inbound_by_client: HashMap<ClientId, Table<()>>,
}

impl Default for Handshakes {
    fn default() -> Self {
        Self {
            outbound: Table::new(usize::MAX),
            inbound: Table::new(MAX_INBOUND),
            inbound_by_client: HashMap::new(),
        }
    }
}

impl Handshakes {
    /// A listener always has room, at the cost of an older handshake. Each client can overshoot the
    /// limit on outbound handshakes by at most one.
    pub(crate) fn has_room(&mut self, role: Role, now: SystemTime) -> bool {
        self.outbound.remove_expired(now);
        self.inbound.remove_expired(now);
        role == Role::Listener || self.outbound.len() < MAX_OUTBOUND
    }

    pub(crate) fn insert(&mut self, key: HandshakeKey, handshake: Handshake) {
        self.remove(key);
        let source = handshake.attempt.peer().ip();
        let expires = handshake.started + HANDSHAKE_TIMEOUT;
        let entry = PendingPeer { key, source, expires, value: Box::new(handshake) };
        if entry.value.attempt.role == Role::Caller {
            self.outbound.insert(entry);
            return;
        }
        let share = self.inbound_by_client.entry(key.0);
        let share = share.or_insert_with(|| Table::new(MAX_INBOUND_PER_CLIENT));
        share.retain(|held| self.inbound.contains(&held.key));
        if let Some(evicted) = share.insert(PendingPeer { key, source, expires, value: () }) {
            self.inbound.remove(&evicted.key);
        }
        self.inbound.insert(entry);
    }

    /// Removes a handshake, and gives it unless it has timed out.
    pub(crate) fn take(&mut self, key: HandshakeKey, now: SystemTime) -> Option<Handshake> {
        self.remove(key)
            .filter(|held| (held.started..held.started + HANDSHAKE_TIMEOUT).contains(&now))
    }

    pub(crate) fn remove(&mut self, key: HandshakeKey) -> Option<Handshake> {
        self.outbound.remove(&key).or_else(|| self.inbound.remove(&key)).map(|entry| *entry.value)
    }

    pub(crate) fn remove_client(&mut self, client: ClientId) {
        self.outbound.retain(|entry| entry.key.0 != client);
        self.inbound.retain(|entry| entry.key.0 != client);
        self.inbound_by_client.remove(&client);
    }
}
