//! Bounds the links that are open. When there is no room the oldest goes: were the newest refused,
//! whoever stalls could keep everybody out.

use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use authkey_io::lock;
use authkey_proto::{NodeName, PeerTable, PendingPeer};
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

/// An entry's expiry is the end of its grace, and its value tells its connection of an eviction.
type Table = PeerTable<u64, Arc<Notify>, Instant, Party>;

#[derive(Debug)]
struct Seats {
    serial: u64,
    strangers: Table,
    /// The number of nodes and identities bounds these, since each has only its share.
    authenticated: Table,
}

impl Default for Seats {
    fn default() -> Self {
        Self {
            serial: 0,
            strangers: Table::new(MAX_STRANGERS),
            authenticated: Table::new(usize::MAX),
        }
    }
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
        seats.serial += 1;
        let serial = seats.serial;
        let (table, grace) = match party {
            Party::Stranger(_) => (&mut seats.strangers, GRACE),
            _ => (&mut seats.authenticated, Duration::ZERO),
        };
        while let Some(oldest) = table.oldest_over_share(&party, MAX_SHARE)
            && oldest.expires <= now
        {
            oldest.value.notify_one();
            let key = oldest.key;
            table.remove(&key);
        }
        let entry = PendingPeer {
            key: serial,
            source: party,
            expires: now + grace,
            value: evicted.clone(),
        };
        if let Some(oldest) = table.insert(entry) {
            oldest.value.notify_one();
        }
        Ticket { lobby: self, serial, evicted }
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
        let mut seats = lock(&self.lobby.0);
        seats.strangers.remove(&self.serial);
        seats.authenticated.remove(&self.serial);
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
        assert!(lock(&lobby.0).strangers.contains(&agent.serial));
        let _late = enter(start + GRACE);
        assert_eq!(lock(&lobby.0).strangers.len(), MAX_SHARE);
        let _more: Vec<_> = (0..2 * MAX_STRANGERS).map(|_| enter(start + GRACE)).collect();
        assert_eq!(lock(&lobby.0).strangers.len(), MAX_STRANGERS);
    }
}
