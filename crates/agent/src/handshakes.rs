//! The handshakes that wait for a peer's next flight.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use authkey_proto::rpc::HandshakeId;
use authkey_proto::{Attempt, Role};
use authkey_trust::handshake::{Answering, Called, Calling};

use crate::client::ClientId;

const MAX_HANDSHAKES: usize = 2048;
/// Per client and role, so that strangers at one listener stop neither its calls nor other ranks.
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

impl Handshake {
    fn is_live(&self, now: SystemTime) -> bool {
        now.duration_since(self.started).is_ok_and(|age| age < TIME_ALLOWED)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Handshakes(HashMap<(ClientId, HandshakeId), Box<Handshake>>);

impl Handshakes {
    /// Whether `client` may start another. Each client can overshoot the total by at most one.
    pub(crate) fn has_room(&mut self, client: ClientId, role: Role, now: SystemTime) -> bool {
        self.0.retain(|_, handshake| handshake.is_live(now));
        let share = self.0.iter().filter(|(key, it)| key.0 == client && it.attempt.role == role);
        self.0.len() < MAX_HANDSHAKES && share.count() < MAX_SHARE
    }

    pub(crate) fn put(&mut self, client: ClientId, id: HandshakeId, handshake: Handshake) {
        self.0.insert((client, id), Box::new(handshake));
    }

    pub(crate) fn take(
        &mut self,
        client: ClientId,
        id: HandshakeId,
        now: SystemTime,
    ) -> Option<Handshake> {
        self.0.remove(&(client, id)).filter(|it| it.is_live(now)).map(|it| *it)
    }

    pub(crate) fn forget(&mut self, client: ClientId) {
        self.0.retain(|key, _| key.0 != client);
    }
}
