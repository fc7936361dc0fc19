//! Bounds the number of open connections.
//!
//! When there is no room, the oldest connection is closed. If the newest were refused instead, a
//! client that stalls could keep everybody else out.

use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use authkey_io::lock;
use authkey_proto::{NodeName, PeerTable, PendingPeer};
use authkey_trust::Fingerprint;
use tokio::sync::Notify;

const MAX_PER_PRINCIPAL: usize = 64;
const MAX_ANONYMOUS: usize = 16_384;
/// An anonymous connection is safe for this long from others that come from its address. An agent
/// is anonymous until its handshake ends, and every user of its node shares its address.
const GRACE_TIMEOUT: Duration = Duration::from_secs(2);

/// Whom a connection counts against.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Principal {
    Anonymous(IpAddr),
    Node(NodeName),
    Identity(Fingerprint),
}

/// An entry expires when its grace ends, and its value tells the connection of its eviction.
type Table = PeerTable<u64, Arc<Notify>, Instant, Principal>;

pub struct ConnectionLimiter {
    last_serial: u64,
    anonymous: Table,
    /// This table needs no bound of its own, because the nodes and identities are bounded.
    authenticated: Table,
}

impl Default for ConnectionLimiter {
    fn default() -> Self {
        let anonymous = Table::new(MAX_ANONYMOUS);
        Self { last_serial: 0, anonymous, authenticated: Table::new(usize::MAX) }
    }
}

/// One connection's entry in the limiter, which is removed on drop.
pub struct Permit<'a> {
    limiter: &'a Mutex<ConnectionLimiter>,
    serial: u64,
    evicted: Arc<Notify>,
}

impl<'a> Permit<'a> {
    pub fn acquire(limiter: &'a Mutex<ConnectionLimiter>, source: Principal, now: Instant) -> Self {
        let mut tables = lock(limiter);
        tables.last_serial += 1;
        let serial = tables.last_serial;
        let (table, expires) = match source {
            Principal::Anonymous(_) => (&mut tables.anonymous, now + GRACE_TIMEOUT),
            _ => (&mut tables.authenticated, now),
        };
        while let Some(oldest) = table.oldest_over_share(&source, MAX_PER_PRINCIPAL)
            && oldest.expires <= now
        {
            oldest.value.notify_one();
            let key = oldest.key;
            table.remove(&key);
        }
        let evicted = Arc::new(Notify::new());
        let entry = PendingPeer { key: serial, source, expires, value: evicted.clone() };
        if let Some(oldest) = table.insert(entry) {
            oldest.value.notify_one();
        }
        Self { limiter, serial, evicted }
    }

    pub async fn run_until_evicted<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            outcome = work => Some(outcome),
            () = self.evicted.notified() => None,
        }
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        let mut tables = lock(self.limiter);
        tables.anonymous.remove(&self.serial);
        tables.authenticated.remove(&self.serial);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_from_its_own_address_leaves_a_handshake_time_to_end() {
        let limiter = Mutex::default();
        let connect =
            |now| Permit::acquire(&limiter, Principal::Anonymous([192, 0, 2, 1].into()), now);
        let start = Instant::now();
        let agent = connect(start);
        let _flood: Vec<_> = (0..1000).map(|_| connect(start)).collect();
        assert!(lock(&limiter).anonymous.contains(&agent.serial));
        let _late = connect(start + GRACE_TIMEOUT);
        assert_eq!(lock(&limiter).anonymous.len(), MAX_PER_PRINCIPAL);
        let _more: Vec<_> =
            (0..2 * MAX_ANONYMOUS).map(|_| connect(start + GRACE_TIMEOUT)).collect();
        assert_eq!(lock(&limiter).anonymous.len(), MAX_ANONYMOUS);
    }
}
