//! The handshakes that wait for a peer's next flight.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use authkey_proto::rpc::HandshakeId;
use authkey_proto::{Attempt, PeerTable, PendingPeer, Role};
use authkey_trust::handshake::{Answering, Called, Calling};

use crate::client::ClientId;

/// The job's own calls. Strangers can't use these up.
const MAX_CALLS: usize = 8192;
/// Handshakes that anyone may start, in all and through one client.
const MAX_ANSWERS: usize = 2048;
const MAX_SHARE: usize = 128;
const TIME_ALLOWED: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub(crate) enum State {
    Calling(Calling),
    Called(Called),
    Answering(Answering),
}

#[derive(Debug)]
pub(crate) struct Handshake {
    pub(crate) state: State,
    pub(crate) attempt: Attempt,
    pub(crate) started: SystemTime,
}

type Table<K, V> = PeerTable<K, V, SystemTime>;

#[derive(Debug)]
pub(crate) struct Handshakes {
    /// None of these is evicted: [`Handshakes::has_room`] bounds them.
    calls: Table<(ClientId, HandshakeId), Box<Handshake>>,
    answers: Table<(ClientId, HandshakeId), Box<Handshake>>,
    /// Each client's part of `answers`.
    shares: HashMap<ClientId, Table<HandshakeId, ()>>,
}

impl Default for Handshakes {
    fn default() -> Self {
        Self {
            calls: Table::new(usize::MAX),
            answers: Table::new(MAX_ANSWERS),
            shares: HashMap::new(),
        }
    }
}

impl Handshakes {
    /// Whether another may start. Each client can overshoot the limit on calls by at most one.
    ///
    /// A listener always may, at the cost of an older one.
    pub(crate) fn has_room(&mut self, role: Role, now: SystemTime) -> bool {
        self.calls.remove_expired(now);
        while let Some(expired) = self.answers.pop_expired(now) {
            self.remove_from_share(expired.key);
        }
        role == Role::Listener || self.calls.len() < MAX_CALLS
    }

    pub(crate) fn put(&mut self, client: ClientId, id: HandshakeId, handshake: Handshake) {
        self.remove(client, id);
        let source = handshake.attempt.peer().ip();
        let expires = handshake.started + TIME_ALLOWED;
        let entry = PendingPeer { key: (client, id), source, expires, value: Box::new(handshake) };
        if entry.value.attempt.role == Role::Caller {
            self.calls.insert(entry);
            return;
        }
        let share = self.shares.entry(client).or_insert_with(|| Table::new(MAX_SHARE));
        if let Some(evicted) = share.insert(PendingPeer { key: id, source, expires, value: () }) {
            self.answers.remove(&(client, evicted.key));
        }
        if let Some(evicted) = self.answers.insert(entry) {
            self.remove_from_share(evicted.key);
        }
    }

    pub(crate) fn take(
        &mut self,
        client: ClientId,
        id: HandshakeId,
        now: SystemTime,
    ) -> Option<Handshake> {
        let handshake = self.remove(client, id)?;
        now.duration_since(handshake.started)
            .is_ok_and(|age| age < TIME_ALLOWED)
            .then_some(handshake)
    }

    pub(crate) fn forget(&mut self, client: ClientId) {
        self.calls.retain(|call| call.key.0 != client);
        self.answers.retain(|answer| answer.key.0 != client);
        self.shares.remove(&client);
    }

    fn remove(&mut self, client: ClientId, id: HandshakeId) -> Option<Handshake> {
        let key = (client, id);
        self.remove_from_share(key);
        self.calls.remove(&key).or_else(|| self.answers.remove(&key)).map(|entry| *entry.value)
    }

    fn remove_from_share(&mut self, (client, id): (ClientId, HandshakeId)) {
        if let Some(share) = self.shares.get_mut(&client) {
            share.remove(&id);
        }
    }
}
