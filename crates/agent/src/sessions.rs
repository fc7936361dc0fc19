//! The sessions that an agent holds, and which of them to knock with.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::hash::Hash;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::SystemTime;

use authkey_proto::{Attempt, Identity, Nonce, SessionId};
use authkey_trust::handshake::Session;
use authkey_trust::{Grant, NodeCertificate};

/// At this many, the oldest session makes room: one with another job, if there is one.
const MAX_SESSIONS: usize = 16_384;
/// At this many with one peer, its own oldest does. Each process of a node may be making one.
const MAX_SHARE: usize = 1024;
/// At this many, hints are forgotten. That costs only knocks and handshakes.
const MAX_HINTS: usize = 16_384;

#[derive(Debug, Default)]
pub(crate) struct Sessions {
    /// Each with how many were made before it.
    by_id: HashMap<SessionId, (u64, Arc<Session>)>,
    made: u64,
    /// The newest session with each job at an IP, oldest first.
    newest_at: HashMap<IpAddr, Vec<Arc<Session>>>,
    /// Who last proved itself at a listener's address.
    answered: HashMap<SocketAddr, Identity>,
    /// What was suggested for a knock that had a choice.
    guessed: HashMap<Nonce, SessionId>,
}

impl Sessions {
    pub(crate) fn insert(
        &mut self,
        session: Session,
        us: &Identity,
        our_node: &NodeCertificate,
        now: SystemTime,
    ) {
        self.make_room(session.peer(), us, now);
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
        self.by_id.insert(session.id(), (self.made, session));
        self.made += 1;
    }

    /// The session called `id`, unless the peer's grant has ended.
    pub(crate) fn get(&self, id: &SessionId, now: SystemTime) -> Option<Arc<Session>> {
        self.by_id
            .get(id)
            .map(|(_, session)| session)
            .filter(|session| is_live(session, now))
            .cloned()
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

    fn make_room(&mut self, peer: &Identity, us: &Identity, now: SystemTime) {
        let before = self.by_id.len();
        self.by_id.retain(|_, (_, session)| is_live(session, now));
        let held =
            self.by_id.iter().map(|(id, (number, session))| ((*number, *id), session.peer()));
        if let Some((_, id)) = displaced(held, peer, us) {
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

/// Which of the sessions `held`, the least being the oldest, must go for a new one with `peer`.
fn displaced<'a, T: Ord>(
    held: impl ExactSizeIterator<Item = (T, &'a Identity)> + Clone,
    peer: &Identity,
    us: &Identity,
) -> Option<T> {
    let share = held.clone().filter(|(_, with)| *with == peer).map(|(session, _)| session);
    if share.clone().count() >= MAX_SHARE {
        share.min()
    } else if held.len() >= MAX_SESSIONS {
        held.map(|(session, with)| (with.same_job(us), session)).min().map(|(_, session)| session)
    } else {
        None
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_of_many_nodes_displaces_none_of_our_own_sessions() {
        let who = |job: &str, node: usize| Identity {
            job: job.parse().unwrap(),
            uid: 1,
            node: format!("n{node}").parse().unwrap(),
        };
        let (us, newcomer) = (who("ours", 0), who("theirs", MAX_SESSIONS));
        for (ours, all, expected) in [
            (5, MAX_SESSIONS - 1, None),
            (5, MAX_SESSIONS, Some(5)),
            (usize::MAX, MAX_SESSIONS, Some(0)),
        ] {
            let held: Vec<_> = (0..all)
                .map(|node| who(if node < ours { "ours" } else { "theirs" }, node))
                .collect();
            assert_eq!(displaced(held.iter().enumerate(), &newcomer, &us), expected);
        }
    }
}
