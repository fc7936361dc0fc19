//! The peers that one RDM endpoint may not send to. A call to one fails before rxm can dial again.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::peers::{AddressKey, address_key};

/// How long an entry lasts once a transmit call has failed because of it. A denial may have been
/// forged, and the peer may be restarted with the right key, or be allowed again.
const SEEN_TIMEOUT: Duration = Duration::from_secs(3);
/// How long an entry waits for that call.
const UNSEEN_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct DenyList {
    /// When each entry expires.
    expiring: BTreeMap<AddressKey, Instant>,
    /// The entries that don't expire, and for how many connections each is pinned.
    pinned: BTreeMap<AddressKey, usize>,
    /// No entry expires before this.
    next_expiry: Option<Instant>,
}

impl DenyList {
    pub fn is_empty(&self) -> bool {
        self.expiring.is_empty() && self.pinned.is_empty()
    }

    pub fn add(&mut self, peer: SocketAddr, now: Instant) {
        self.remove_expired(|| now);
        self.expire_by(peer, now + UNSEEN_TIMEOUT);
    }

    /// Removes an entry that would have expired.
    pub fn remove(&mut self, peer: SocketAddr) {
        self.expiring.remove(&address_key(peer));
    }

    pub fn pin(&mut self, peer: SocketAddr) {
        *self.pinned.entry(address_key(peer)).or_default() += 1;
    }

    pub fn unpin(&mut self, peer: SocketAddr) {
        if let Some(count @ 2..) = self.pinned.remove(&address_key(peer)) {
            self.pinned.insert(address_key(peer), count - 1);
        }
    }

    /// Whether a transmit call to `peer` must fail.
    pub fn denies_transmit(&mut self, peer: SocketAddr, now: impl FnOnce() -> Instant) -> bool {
        if self.expiring.contains_key(&address_key(peer)) {
            self.expire_by(peer, now() + SEEN_TIMEOUT);
            return true;
        }
        self.pinned.contains_key(&address_key(peer))
    }

    /// Removes the entries that have expired, and tells whether there may have been any.
    /// Every data call comes here, so the clock is read only if an entry can expire.
    pub fn remove_expired(&mut self, now: impl FnOnce() -> Instant) -> bool {
        let Some(next_expiry) = self.next_expiry else { return false };
        let now = now();
        if now < next_expiry {
            return false;
        }
        self.expiring.retain(|_, expiry| now < *expiry);
        self.next_expiry = self.expiring.values().min().copied();
        true
    }

    fn expire_by(&mut self, peer: SocketAddr, time: Instant) {
        let expiry = self.expiring.entry(address_key(peer)).or_insert(time);
        *expiry = time.min(*expiry);
        self.next_expiry = Some(self.next_expiry.map_or(time, |next| next.min(time)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_waits_for_a_call_and_then_expires_unless_it_is_pinned() {
        let peer = SocketAddr::from(([192, 0, 2, 1], 1));
        let mut list = DenyList::default();
        let start = Instant::now();
        let denies_after = |list: &mut DenyList, time| {
            list.remove_expired(|| start + time);
            list.denies_transmit(peer, || start + time)
        };
        list.add(peer, start);
        assert!(denies_after(&mut list, UNSEEN_TIMEOUT / 2));
        assert!(!denies_after(&mut list, UNSEEN_TIMEOUT / 2 + SEEN_TIMEOUT));
        list.pin(peer);
        assert!(denies_after(&mut list, 2 * UNSEEN_TIMEOUT));
        list.unpin(peer);
        assert!(list.is_empty());
    }
}
