//! Bounds the links that are open. When there is no room the oldest goes: were the newest refused,
//! whoever stalls could keep everybody out.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use authkey_io::lock;
use authkey_proto::NodeName;
use authkey_trust::Fingerprint;
use tokio::sync::Notify;

/// The links of one party, and of all that have proved nothing.
const MAX_SHARE: usize = 64;
const MAX_STRANGERS: usize = 16_384;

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
    all: BTreeMap<u64, (Party, Arc<Notify>)>,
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
    pub(crate) fn enter(&self, party: Party) -> Ticket<'_> {
        let (mut seats, evicted) = (lock(&self.0), Arc::new(Notify::new()));
        let is_stranger = matches!(party, Party::Stranger(_));
        let share = seats.by_party.get(&party).filter(|share| share.len() >= MAX_SHARE);
        let crowd = Some(&seats.strangers).filter(|all| is_stranger && all.len() >= MAX_STRANGERS);
        if let Some(&oldest) = share.or(crowd).and_then(BTreeSet::first) {
            seats.vacate(oldest);
        }
        seats.serial += 1;
        let serial = seats.serial;
        seats.strangers.extend(is_stranger.then_some(serial));
        seats.by_party.entry(party.clone()).or_default().insert(serial);
        seats.all.insert(serial, (party, evicted.clone()));
        Ticket { lobby: self, serial, evicted }
    }
}

impl Seats {
    fn vacate(&mut self, serial: u64) {
        let Some((party, evicted)) = self.all.remove(&serial) else { return };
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
