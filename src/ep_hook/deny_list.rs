//! The peers that one RDM endpoint can't send to. A call to one fails before rxm can dial again.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use libfabric::{Errno, Result};

use super::peers::{AddressKey, address_key};

/// How long a denial lasts once a transmit call has failed because of it. It may have been forged,
/// and the peer may be restarted with the right key, or be allowed again.
const SEEN_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a denial waits for that call.
const UNSEEN_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct DenyList {
    /// The error for each peer, and when that expires.
    entries: BTreeMap<AddressKey, (Errno, Instant)>,
    /// No entry expires before this.
    next_expiry: Option<Instant>,
}

impl DenyList {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn add(&mut self, peer: SocketAddr, now: Instant) {
        self.remove_expired(|| now);
        self.expire_by(peer, Errno::ACCES, now + UNSEEN_TIMEOUT).0 = Errno::ACCES;
    }

    /// Fails only the next call, and only if that comes soon. The call after it dials again.
    pub fn add_failure(&mut self, peer: SocketAddr, errno: Errno, now: Instant) {
        self.remove_expired(|| now);
        if !self.entries.contains_key(&address_key(peer)) {
            self.expire_by(peer, errno, now + SEEN_TIMEOUT);
        }
    }

    pub fn remove(&mut self, peer: SocketAddr) {
        self.entries.remove(&address_key(peer));
    }

    /// Judges a transmit call to `peer`.
    pub fn check_transmit(
        &mut self,
        peer: SocketAddr,
        now: impl FnOnce() -> Instant,
    ) -> Result<()> {
        let Some(&(errno, _)) = self.entries.get(&address_key(peer)) else { return Ok(()) };
        if errno == Errno::ACCES {
            self.expire_by(peer, errno, now() + SEEN_TIMEOUT);
        } else {
            self.remove(peer);
        }
        Err(errno)
    }

    /// Every data call comes here, so the clock is read only if an entry can expire.
    pub fn remove_expired(&mut self, now: impl FnOnce() -> Instant) {
        let Some(next_expiry) = self.next_expiry else { return };
        let now = now();
        if now >= next_expiry {
            self.entries.retain(|_, (_, expiry)| now < *expiry);
            self.next_expiry = self.entries.values().map(|(_, expiry)| *expiry).min();
        }
    }

    fn expire_by(
        &mut self,
        peer: SocketAddr,
        errno: Errno,
        time: Instant,
    ) -> &mut (Errno, Instant) {
        self.next_expiry = Some(self.next_expiry.map_or(time, |next| next.min(time)));
        let entry = self.entries.entry(address_key(peer)).or_insert((errno, time));
        entry.1 = time.min(entry.1);
        entry
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PEER: SocketAddr =
        SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 1);

    fn check_at(list: &mut DenyList, now: Instant) -> Result<()> {
        list.remove_expired(|| now);
        list.check_transmit(PEER, || now)
    }

    #[test]
    fn a_denial_waits_for_a_call_and_then_expires() {
        let (mut list, start) = (DenyList::default(), Instant::now());
        list.add(PEER, start);
        list.add_failure(PEER, Errno::CONNREFUSED, start);
        for _ in 0..2 {
            assert_eq!(check_at(&mut list, start + UNSEEN_TIMEOUT / 2), Err(Errno::ACCES));
        }
        assert_eq!(check_at(&mut list, start + UNSEEN_TIMEOUT / 2 + SEEN_TIMEOUT), Ok(()));
        assert!(list.is_empty());
    }

    #[test]
    fn a_failure_fails_one_call_that_comes_soon() {
        let (mut list, start) = (DenyList::default(), Instant::now());
        list.add_failure(PEER, Errno::CONNREFUSED, start);
        assert_eq!([(); 2].map(|()| check_at(&mut list, start)), [Err(Errno::CONNREFUSED), Ok(())]);
        list.add_failure(PEER, Errno::CONNREFUSED, start);
        assert_eq!(check_at(&mut list, start + SEEN_TIMEOUT), Ok(()));
    }
}
