//! Bounds the links that are open. When there is no room the oldest goes: were the newest refused,
//! whoever stalls could keep everybody out.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use authkey_io::lock;
use authkey_proto::NodeName;
use authkey_trust::Fingerprint;
use tokio::sync::Notify;

/// The links of one party, and of all that have proved nothing.
const MAX_SHARE: usize = 64;
const MAX_STRANGERS: usize = 16_384;
/// For so long a stranger keeps its place, whatever else comes from its address. An agent is a
/// stranger until its handshake ends, and every user of its node has that address too.
const GRACE: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Party {
    Stranger(IpAddr),
    Node(NodeName),
    Identity(Fingerprint),
}

#[derive(Debug, Default)]
pub(crate) struct Lobby(Mutex<Seats>);

#[derive(Debug, Default)]
struct Seats {
    serial: u64,
    all: BTreeMap<u64, (Party, Instant, Arc<Notify>)>,
    by_party: HashMap<Party, BTreeSet<u64>>,
    strangers: BTreeSet<u64>,
}

/// Dropping it gives up the place.
pub(crate) struct Ticket<'a> {
    lobby: &'a Lobby,
    serial: u64,
    evicted: Arc<Notify>,
}

impl Lobby {
    pub(crate) fn enter(&self, party: Party, now: Instant) -> Ticket<'_> {
        let (mut seats, evicted) = (lock(&self.0), Arc::new(Notify::new()));
        let is_stranger = matches!(party, Party::Stranger(_));
        let grace = if is_stranger { GRACE } else { Duration::ZERO };
        while let Some(oldest) = seats.surplus(&party).filter(|it| seats.all[it].1 + grace <= now) {
            seats.vacate(oldest);
        }
        if is_stranger && seats.strangers.len() >= MAX_STRANGERS {
            let oldest = seats.surplus(&party).or(seats.strangers.first().copied());
            oldest.into_iter().for_each(|oldest| seats.vacate(oldest));
        }
        seats.serial += 1;
        let serial = seats.serial;
        seats.strangers.extend(is_stranger.then_some(serial));
        seats.by_party.entry(party.clone()).or_default().insert(serial);
        seats.all.insert(serial, (party, now, evicted.clone()));
        Ticket { lobby: self, serial, evicted }
    }
}

impl Seats {
    /// The oldest link of `party`, if it has its share.
    fn surplus(&self, party: &Party) -> Option<u64> {
        self.by_party.get(party).filter(|share| share.len() >= MAX_SHARE)?.first().copied()
    }

    fn vacate(&mut self, serial: u64) {
        let Some((party, _, evicted)) = self.all.remove(&serial) else { return };
        evicted.notify_one();
        self.strangers.remove(&serial);
        if self.by_party.get_mut(&party).is_some_and(|all| all.remove(&serial) && all.is_empty()) {
            self.by_party.remove(&party);
        }
    }
}

impl Ticket<'_> {
    /// Does `work`, unless the place is needed first.
    pub(crate) async fn during<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            outcome = work => Some(outcome),
            () = self.evicted.notified() => None,
        }
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        lock(&self.lobby.0).vacate(self.serial);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_from_its_own_address_leaves_a_handshake_time_to_end() {
        let (lobby, start) = (Lobby::default(), Instant::now());
        let enter = |now| lobby.enter(Party::Stranger([192, 0, 2, 1].into()), now);
        let agent = enter(start);
        let _flood: Vec<_> = (0..1000).map(|_| enter(start)).collect();
        assert!(lock(&lobby.0).all.contains_key(&agent.serial));
        let _late = enter(start + GRACE);
        assert_eq!(lock(&lobby.0).all.len(), MAX_SHARE);
        let _more: Vec<_> = (0..2 * MAX_STRANGERS).map(|_| enter(start + GRACE)).collect();
        assert_eq!(lock(&lobby.0).all.len(), MAX_STRANGERS);
    }
}
