//! The sessions that an agent holds, and which of them to knock with.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::hash::Hash;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::SystemTime;

use authkey_proto::{Attempt, Nonce, SessionId};
use authkey_trust::handshake::Session;
use authkey_trust::{Grant, Identity, NodeCertificate};

/// At this many, the session nearest its end makes room.
const MAX_SESSIONS: usize = 16_384;
/// At this many, hints are forgotten. That costs only knocks and handshakes.
const MAX_HINTS: usize = 16_384;

#[derive(Debug, Default)]
pub(crate) struct Sessions {
    by_id: HashMap<SessionId, Arc<Session>>,
    /// The newest session with each job at an IP, oldest first.
    newest_at: HashMap<IpAddr, Vec<Arc<Session>>>,
    /// Who last proved itself at a listener's address.
    answered: HashMap<SocketAddr, Identity>,
    /// What was suggested for a knock that had a choice.
    guessed: HashMap<Nonce, SessionId>,
}

impl Sessions {
    pub(crate) fn insert(&mut self, session: Session, our_node: &NodeCertificate, now: SystemTime) {
        self.make_room(now);
        let session = Arc::new(session);
        let peer = session.peer_node();
        for &ip in peer.addresses() {
            // Hosts have some addresses in common, such as loopback; dialling those reaches us.
            if peer.name() == our_node.name() || !our_node.owns(ip) {
                let newest = self.newest_at.entry(ip).or_default();
                newest.retain(|older| !older.peer().same_job(session.peer()));
                newest.push(session.clone());
            }
        }
        self.by_id.insert(session.id(), session);
    }

    /// The session called `id`, unless the peer's grant has ended.
    pub(crate) fn get(&self, id: &SessionId, now: SystemTime) -> Option<Arc<Session>> {
        self.by_id.get(id).filter(|session| is_live(session, now)).cloned()
    }

    /// Notes that `peer` has proved itself as the listener at `address`.
    pub(crate) fn heard(&mut self, address: SocketAddr, peer: &Identity) {
        hint(&mut self.answered, address, peer.clone());
    }

    /// The likeliest session for the job `us` to knock with, of those whose peer is `suitable` and
    /// that neither end will soon drop. Asked again about one knock, it gives the next likeliest.
    pub(crate) fn find(
        &mut self,
        attempt: &Attempt,
        us: &Identity,
        suitable: impl Fn(&Identity) -> bool,
        now: SystemTime,
    ) -> Option<SessionId> {
        // The last quarter is for applications that are slow to finish connecting.
        let lasts = |grant: &Grant| grant.remaining(now) > grant.lifetime() / 4;
        let newest = self.newest_at.get(&NodeCertificate::canonical(attempt.peer().ip()))?;
        let usable: Vec<_> = (newest.iter().rev())
            .filter(|it| lasts(it.peer_grant()) && lasts(it.our_grant()) && suitable(it.peer()))
            .collect();
        let wrong = attempt.nonce.and_then(|nonce| self.guessed.remove(&nonce));
        let answered = self.answered.get(&attempt.peer());
        let best = usable.iter().min_by_key(|session| {
            let was_there = answered.is_some_and(|it| it.same_job(session.peer()));
            Reverse((Some(session.id()) != wrong, was_there, session.peer().same_job(us)))
        })?;
        if let Some(nonce) = attempt.nonce.filter(|_| usable.len() > 1 && wrong.is_none()) {
            hint(&mut self.guessed, nonce, best.id());
        }
        Some(best.id())
    }

    fn make_room(&mut self, now: SystemTime) {
        let before = self.by_id.len();
        self.by_id.retain(|_, session| is_live(session, now));
        if self.by_id.len() >= MAX_SESSIONS
            && let Some((&id, _)) =
                self.by_id.iter().min_by_key(|(_, session)| session.peer_grant().remaining(now))
        {
            self.by_id.remove(&id);
        }
        if self.by_id.len() < before {
            self.newest_at.retain(|_, newest| {
                newest.retain(|session| self.by_id.contains_key(&session.id()));
                !newest.is_empty()
            });
        }
    }
}

fn is_live(session: &Session, now: SystemTime) -> bool {
    session.peer_grant().check_live(now).is_ok()
}

fn hint<K: Eq + Hash, V>(hints: &mut HashMap<K, V>, key: K, value: V) {
    if hints.len() >= MAX_HINTS {
        hints.clear();
    }
    hints.insert(key, value);
}
