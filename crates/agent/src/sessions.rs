//! The sessions that an agent holds, and which of them to knock with.

use std::collections::HashMap;
use std::hash::Hash;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::SystemTime;

use authkey_proto::{Attempt, Identity, Nonce, SessionId};
use authkey_trust::handshake::Session;
use authkey_trust::{JobCredential, NodeCertificate};

/// At this many sessions the oldest is evicted, and those with other jobs go first.
const MAX_SESSIONS: usize = 16_384;
/// A peer with this many loses its own oldest. Each process of a node may be making one at once.
const MAX_PER_PEER: usize = 1024;
/// At this many hints all are forgotten, which costs only more knocks and handshakes.
const MAX_HINTS: usize = 16_384;

#[derive(Debug, Default)]
pub(crate) struct Sessions {
    /// Each session has a serial number, which tells its age.
    by_id: HashMap<SessionId, (u64, Arc<Session>)>,
    next_serial: u64,
    /// The newest session with each job at an IP address, the oldest of them first.
    by_address: HashMap<IpAddr, Vec<Arc<Session>>>,
    /// A hint: who last proved itself at a listener's address.
    last_listener: HashMap<SocketAddr, Identity>,
    /// A hint: the session that was tried first for a knock that had a choice.
    first_guess: HashMap<Nonce, SessionId>,
}

impl Sessions {
    pub(crate) fn insert(&mut self, session: Session, ours: &JobCredential, now: SystemTime) {
        self.make_room(session.peer(), ours.identity(), now);
        let session = Arc::new(session);
        let peer = session.peer_node();
        for &ip in peer.addresses() {
            // Hosts have some addresses in common, such as loopback, and those lead to this host.
            if peer.name() == ours.node().name() || !ours.node().owns(ip) {
                let newest = self.by_address.entry(ip).or_default();
                newest.retain(|older| !older.peer().same_job(session.peer()));
                newest.push(session.clone());
            }
        }
        self.by_id.insert(session.id(), (self.next_serial, session));
        self.next_serial += 1;
    }

    /// Gives the session with this `id`, unless the peer's grant has ended.
    pub(crate) fn get(&self, id: &SessionId, now: SystemTime) -> Option<Arc<Session>> {
        let (_, session) = self.by_id.get(id)?;
        session.is_live(now).then(|| session.clone())
    }

    pub(crate) fn on_listener_proved(&mut self, address: SocketAddr, peer: &Identity) {
        insert_hint(&mut self.last_listener, address, peer.clone());
    }

    /// The likeliest session for `our_job` to knock with, among those whose peer `is_allowed`. A
    /// second call for the same knock gives the next likeliest.
    pub(crate) fn find(
        &mut self,
        attempt: &Attempt,
        our_job: &Identity,
        is_allowed: impl Fn(&Identity) -> bool,
        now: SystemTime,
    ) -> Option<SessionId> {
        let mut usable =
            self.by_address.get(&NodeCertificate::canonical(attempt.peer().ip()))?.clone();
        usable.retain(|session| session.has_time_left(now) && is_allowed(session.peer()));
        let wrong_guess = attempt.nonce.and_then(|nonce| self.first_guess.remove(&nonce));
        let last_listener = self.last_listener.get(&attempt.peer());
        // Among equals, `max_by_key` gives the last, which is the newest.
        let best = usable.iter().max_by_key(|session| {
            let listened_there = last_listener.is_some_and(|last| last.same_job(session.peer()));
            (Some(session.id()) != wrong_guess, listened_there, session.peer().same_job(our_job))
        })?;
        if let Some(nonce) = attempt.nonce
            && usable.len() > 1
            && wrong_guess.is_none()
        {
            insert_hint(&mut self.first_guess, nonce, best.id());
        }
        Some(best.id())
    }

    fn make_room(&mut self, peer: &Identity, our_job: &Identity, now: SystemTime) {
        let before = self.by_id.len();
        self.by_id.retain(|_, (_, session)| session.is_live(now));
        let held =
            self.by_id.iter().map(|(id, (serial, session))| ((*serial, *id), session.peer()));
        if let Some((_, id)) = choose_eviction(held, peer, our_job) {
            self.by_id.remove(&id);
        }
        if self.by_id.len() < before {
            self.by_address.retain(|_, newest| {
                newest.retain(|session| self.by_id.contains_key(&session.id()));
                !newest.is_empty()
            });
        }
    }
}

/// Which of the sessions that are `held` must go for a new one with `peer`. A lesser `T` is older.
fn choose_eviction<'a, T: Ord>(
    held: impl ExactSizeIterator<Item = (T, &'a Identity)> + Clone,
    peer: &Identity,
    our_job: &Identity,
) -> Option<T> {
    let of_peer = held.clone().filter(|(_, with)| *with == peer).map(|(session, _)| session);
    if of_peer.clone().count() >= MAX_PER_PEER {
        of_peer.min()
    } else if held.len() >= MAX_SESSIONS {
        held.map(|(session, with)| (with.same_job(our_job), session))
            .min()
            .map(|(_, oldest)| oldest)
    } else {
        None
    }
}

fn insert_hint<K: Eq + Hash, V>(hints: &mut HashMap<K, V>, key: K, value: V) {
    if hints.len() >= MAX_HINTS {
        hints.clear();
    }
    hints.insert(key, value);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_of_many_nodes_evicts_none_of_our_own_sessions() {
        let who = |job: &str, node: usize| Identity {
            job: job.parse().unwrap(),
            uid: 1,
            node: format!("n{node}").parse().unwrap(),
        };
        let our_job = who("ours", 0);
        let newcomer = who("theirs", MAX_SESSIONS);
        for (ours, all, expected) in [
            (5, MAX_SESSIONS - 1, None),
            (5, MAX_SESSIONS, Some(5)),
            (usize::MAX, MAX_SESSIONS, Some(0)),
        ] {
            let held: Vec<_> = (0..all)
                .map(|node| who(if node < ours { "ours" } else { "theirs" }, node))
                .collect();
            assert_eq!(choose_eviction(held.iter().enumerate(), &newcomer, &our_job), expected);
        }
    }
}
