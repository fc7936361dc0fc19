//! Who an endpoint's peers are.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use authkey_io::lock;
use authkey_proto::{Identity, Method, Proved};

/// How many addresses are remembered before those of closed connections are forgotten. They are
/// kept so that a peer's last message can still be attributed.
const MAX_REMEMBERED: usize = 4096;

/// The other end of a connection, which holds this while it is open.
pub struct Peer {
    /// The address by which the application knows it.
    pub address: SocketAddr,
    pub method: Option<Method>,
    /// Only `tpm` proves one.
    pub identity: Option<Arc<Identity>>,
    has_left: AtomicBool,
}

impl Peer {
    pub fn new(proved: &Proved, address: SocketAddr) -> Self {
        let identity = proved.peer.as_ref().map(|(identity, _)| intern(identity));
        Self { address, method: proved.attempt.method, identity, has_left: AtomicBool::new(false) }
    }

    pub fn has_left(&self) -> bool {
        self.has_left.load(Ordering::Relaxed)
    }

    /// Notes that the connection is over.
    pub fn leave(&self) {
        self.has_left.store(true, Ordering::Relaxed);
    }
}

#[derive(Default)]
pub struct Peers {
    known: BTreeMap<AddressKey, Arc<Peer>>,
    /// How many were left when closed connections were last forgotten.
    kept: usize,
}

impl Peers {
    pub fn insert(&mut self, peer: Arc<Peer>) {
        if self.known.len() >= self.kept + MAX_REMEMBERED {
            self.known.retain(|_, peer| Arc::strong_count(peer) > 1);
            self.kept = self.known.len();
        }
        self.known.insert(address_key(peer.address), peer);
    }

    /// Whether `newcomer` names an address at which someone else is connected.
    pub fn is_impostor(&self, newcomer: &Peer) -> bool {
        self.get(newcomer.address)
            .is_some_and(|known| !known.has_left() && known.identity != newcomer.identity)
    }

    pub fn get(&self, address: SocketAddr) -> Option<Arc<Peer>> {
        self.known.get(&address_key(address)).cloned()
    }
}

/// The one copy of `identity`, for all the connections with that job on that node.
fn intern(identity: &Identity) -> Arc<Identity> {
    static ALL: Mutex<BTreeSet<Arc<Identity>>> = Mutex::new(BTreeSet::new());
    let mut all = lock(&ALL);
    all.get(identity).cloned().unwrap_or_else(|| {
        if all.len().is_power_of_two() {
            all.retain(|known| Arc::strong_count(known) > 1);
        }
        let new = Arc::new(identity.clone());
        all.insert(new.clone());
        new
    })
}

/// A socket address without its IPv6 scope, which an address vector may not keep.
pub type AddressKey = (IpAddr, u16);

pub fn address_key(address: SocketAddr) -> AddressKey {
    (address.ip(), address.port())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(port: u16) -> SocketAddr {
        ([192, 0, 2, 1], port).into()
    }

    fn peer(port: u16, job: &str) -> Arc<Peer> {
        let identity = Some(intern(&Identity {
            job: job.parse().unwrap(),
            uid: 1,
            node: "n".parse().unwrap(),
        }));
        Arc::new(Peer { address: at(port), method: None, identity, has_left: false.into() })
    }

    #[test]
    fn another_job_can_take_an_address_only_once_it_is_left() {
        let (mut peers, first) = (Peers::default(), peer(1, "a"));
        peers.insert(first.clone());
        let impostors = |peers: &Peers| {
            [peer(1, "a"), peer(2, "b"), peer(1, "b")].map(|newcomer| peers.is_impostor(&newcomer))
        };
        assert_eq!(impostors(&peers), [false, false, true]);
        first.leave();
        assert_eq!(impostors(&peers), [false; 3]);
    }

    #[test]
    fn an_identity_is_kept_once_and_only_while_it_is_used() {
        let identity = |job: &str| peer(1, job).identity.clone().unwrap();
        let (kept, left) = (identity("kept"), Arc::downgrade(&identity("left")));
        for job in 0..1000 {
            identity(&job.to_string());
        }
        assert!(Arc::ptr_eq(&kept, &identity("kept")));
        assert_eq!(left.upgrade(), None);
    }

    #[test]
    fn only_closed_connections_are_forgotten() {
        let peer = |port| peer(port, "a");
        let (mut peers, open) = (Peers::default(), peer(0));
        peers.insert(open.clone());
        peers.insert(peer(1));
        assert!(peers.get(at(1)).is_some());
        for port in 2..20_000 {
            peers.insert(peer(port));
        }
        assert!(peers.get(at(0)).is_some() && peers.get(at(1)).is_none());
        assert!(peers.known.len() <= MAX_REMEMBERED + 1);
    }
}
