//! Bounds what peers that have proved nothing can make us hold.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::Hash;
use std::net::IpAddr;
use std::time::Instant;

#[derive(Debug)]
pub struct PendingPeer<K, V, T = Instant, S = IpAddr> {
    /// No two entries have the same key.
    pub key: K,
    /// Whose share of the table it counts against: usually the peer's IP.
    pub source: S,
    /// The first moment at which it has expired.
    pub expires: T,
    pub value: V,
}

/// A table of bounded size, whose entries expire by a clock with the time `T`.
///
/// A full table evicts the oldest entry of the source that has the most. So a host that floods
/// displaces only its own entries. Refusing the newest would let stalled peers keep everyone out.
#[derive(Debug)]
pub struct PeerTable<K, V, T = Instant, S = IpAddr> {
    capacity: usize,
    last_serial: u64,
    /// By serial number, which is the order of insertion.
    entries: BTreeMap<u64, PendingPeer<K, V, T, S>>,
    by_key: HashMap<K, u64>,
    by_source: HashMap<S, BTreeSet<u64>>,
    by_expiry: BTreeSet<(T, u64)>,
    /// Each source's number of entries and its oldest one. The first is the next to be evicted.
    eviction_order: BTreeSet<(Reverse<usize>, u64)>,
}

impl<K, V, T, S> PeerTable<K, V, T, S>
where
    K: Clone + Eq + Hash,
    T: Copy + Ord,
    S: Clone + Eq + Hash,
{
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            last_serial: 0,
            entries: BTreeMap::new(),
            by_key: HashMap::new(),
            by_source: HashMap::new(),
            by_expiry: BTreeSet::new(),
            eviction_order: BTreeSet::new(),
        }
    }

    /// Adds `peer` as the newest entry, in place of any with its key. Gives the entry that was
    /// evicted to make room. Expired entries take up room until they are removed.
    pub fn insert(&mut self, peer: PendingPeer<K, V, T, S>) -> Option<PendingPeer<K, V, T, S>> {
        self.remove(&peer.key);
        let evicted = if self.len() >= self.capacity { self.evict() } else { None };
        self.last_serial += 1;
        let serial = self.last_serial;
        self.by_key.insert(peer.key.clone(), serial);
        self.by_expiry.insert((peer.expires, serial));
        self.change_share(&peer.source, |share| share.insert(serial));
        self.entries.insert(serial, peer);
        evicted
    }

    /// Removes the entry with this key, whether or not it has expired.
    pub fn remove(&mut self, key: &K) -> Option<PendingPeer<K, V, T, S>> {
        self.remove_serial(*self.by_key.get(key)?)
    }

    /// Removes the entry with this key, and gives it unless it has expired.
    pub fn take(&mut self, key: &K, now: T) -> Option<PendingPeer<K, V, T, S>> {
        self.remove(key).filter(|peer| now < peer.expires)
    }

    /// Removes the entry that expired first, if any has.
    pub fn pop_expired(&mut self, now: T) -> Option<PendingPeer<K, V, T, S>> {
        let &(_, serial) = self.by_expiry.first().filter(|(expires, _)| *expires <= now)?;
        self.remove_serial(serial)
    }

    pub fn remove_expired(&mut self, now: T) {
        while self.pop_expired(now).is_some() {}
    }

    pub fn retain(&mut self, keep: impl Fn(&PendingPeer<K, V, T, S>) -> bool) {
        let unwanted = self.entries.iter().filter(|(_, peer)| !keep(peer));
        for serial in unwanted.map(|(serial, _)| *serial).collect::<Vec<_>>() {
            self.remove_serial(serial);
        }
    }

    pub fn next_deadline(&self) -> Option<T> {
        self.by_expiry.first().map(|(expires, _)| *expires)
    }

    /// The oldest entry of `source`, if that has at least `share` entries.
    pub fn oldest_over_share(&self, source: &S, share: usize) -> Option<&PendingPeer<K, V, T, S>> {
        let serials = self.by_source.get(source).filter(|serials| serials.len() >= share)?;
        self.entries.get(serials.first()?)
    }

    pub fn contains(&self, key: &K) -> bool {
        self.by_key.contains_key(key)
    }

    /// The entries, the oldest first.
    pub fn iter(&self) -> impl Iterator<Item = &PendingPeer<K, V, T, S>> {
        self.entries.values()
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    fn evict(&mut self) -> Option<PendingPeer<K, V, T, S>> {
        self.remove_serial(self.eviction_order.first()?.1)
    }

    fn remove_serial(&mut self, serial: u64) -> Option<PendingPeer<K, V, T, S>> {
        let peer = self.entries.remove(&serial)?;
        self.by_key.remove(&peer.key);
        self.by_expiry.remove(&(peer.expires, serial));
        self.change_share(&peer.source, |share| share.remove(&serial));
        Some(peer)
    }

    /// Changes the entries of `source`, and moves it to its new position in `eviction_order`.
    fn change_share(&mut self, source: &S, change: impl FnOnce(&mut BTreeSet<u64>) -> bool) {
        let mut share = self.by_source.remove(source).unwrap_or_default();
        if let Some(&oldest) = share.first() {
            self.eviction_order.remove(&(Reverse(share.len()), oldest));
        }
        change(&mut share);
        if let Some(&oldest) = share.first() {
            self.eviction_order.insert((Reverse(share.len()), oldest));
            self.by_source.insert(source.clone(), share);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const EXPIRES: u32 = 10;

    fn peer(host: u8, key: u32) -> PendingPeer<u32, (), u32> {
        PendingPeer { key, source: [192, 0, 2, host].into(), expires: EXPIRES, value: () }
    }

    #[test]
    fn the_fullest_host_loses_its_oldest() {
        let evicted = |hosts: &[u8]| {
            let mut table = PeerTable::new(hosts.len());
            for (host, key) in hosts.iter().zip(0..) {
                assert!(table.insert(peer(*host, key)).is_none());
            }
            table.insert(peer(9, 9)).map(|peer| peer.key)
        };
        assert_eq!(evicted(&[1, 2, 3, 2]), Some(1));
        assert_eq!(evicted(&[3, 2, 1]), Some(0));
        assert_eq!(evicted(&[]), None);
    }

    #[test]
    fn a_flood_evicts_its_own_oldest() {
        let mut table = PeerTable::new(8);
        for key in 0..8 {
            assert!(table.insert(peer((key > 0).into(), key)).is_none());
        }
        for key in 8..100 {
            assert_eq!(table.insert(peer(1, key)).unwrap().key, key - 7);
        }
        assert_eq!((table.len(), table.by_key.len(), table.by_expiry.len()), (8, 8, 8));
    }

    #[test]
    fn a_flood_evicts_neither_another_host_nor_a_peer_that_is_put_back() {
        let mut table = PeerTable::new(4);
        table.insert(peer(1, 1000));
        table.insert(peer(2, 0));
        for key in 1..100 {
            table.insert(peer(2, key));
            let active = table.take(&0, 0).unwrap();
            table.insert(active);
        }
        assert_eq!([1000, 97, 98, 99].map(|key| table.contains(&key)), [true, false, true, true]);
    }

    #[test]
    fn an_entry_that_is_put_back_evicts_nobody_and_gains_no_time() {
        let mut table = PeerTable::new(2);
        table.insert(peer(1, 0));
        table.insert(PendingPeer { expires: 2 * EXPIRES, ..peer(1, 1) });
        let active = table.take(&0, EXPIRES - 1).unwrap();
        assert!(table.insert(active).is_none() && table.insert(peer(1, 0)).is_none());
        assert_eq!(table.next_deadline(), Some(EXPIRES));
        assert!(table.pop_expired(EXPIRES - 1).is_none());
        assert_eq!(table.pop_expired(EXPIRES).unwrap().key, 0);
        assert!(table.take(&1, 2 * EXPIRES).is_none());
        assert!(table.is_empty() && table.by_source.is_empty() && table.eviction_order.is_empty());
    }
}
