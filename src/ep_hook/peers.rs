//! Who an endpoint's peers are.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use authkey_io::lock;
use authkey_proto::{Identity, Method, Proved};
use libfabric::{Errno, Result};
use smallvec::SmallVec;

use crate::settings;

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
    /// Under rxm, its process, as that names itself.
    pub process: Option<Process>,
    has_left: AtomicBool,
    /// The [mark](crate::cq_hook::CqHook::mark) behind the last of its messages, once it has left
    /// and they have all been claimed.
    pub(super) last_message: OnceLock<u64>,
}

/// The number of a peer's process, and its part in making the connection.
#[derive(Clone, Copy)]
pub enum Process {
    Caller(u32),
    Listener(u32),
}

impl Peer {
    pub fn new(proved: &Proved, address: SocketAddr) -> Self {
        let identity = proved.peer.as_ref().map(|(identity, _)| intern(identity));
        Self::with(address, proved.attempt.method, identity)
    }

    fn with(address: SocketAddr, method: Option<Method>, identity: Option<Arc<Identity>>) -> Self {
        let (has_left, last_message) = (AtomicBool::new(false), OnceLock::new());
        Self { address, method, identity, process: None, has_left, last_message }
    }

    /// With a key file, every holder counts as part of this process's job.
    pub fn is_of_own_job(&self) -> bool {
        self.identity.as_ref().is_none_or(|identity| {
            settings::JOB.get().is_some_and(|job| job == identity.job.as_str())
        })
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
    /// For each address, the peers whose messages may be unread, and after them the newest.
    known: BTreeMap<AddressKey, SmallVec<[Arc<Peer>; 1]>>,
    /// How many were left when closed connections were last forgotten.
    kept: usize,
}

impl Peers {
    /// `is_read` tells whether the application has read all the messages of a peer.
    pub fn insert(&mut self, peer: Arc<Peer>, is_read: impl Fn(&Peer) -> bool) {
        if self.known.len() >= self.kept + MAX_REMEMBERED {
            self.known.retain(|_, peers| peers.iter().any(|peer| Arc::strong_count(peer) > 1));
            self.kept = self.known.len();
        }
        let peers = self.known.entry(address_key(peer.address)).or_default();
        peers.retain(|earlier| !is_read(earlier));
        peers.push(peer);
    }

    pub fn newest(&self, address: SocketAddr) -> Option<Arc<Peer>> {
        self.known.get(&address_key(address))?.last().cloned()
    }

    /// Who has sent the unread messages from `address`. This fails while it may be either of two jobs.
    pub fn sender(
        &self,
        address: SocketAddr,
        is_read: impl Fn(&Peer) -> bool,
    ) -> Result<Arc<Peer>> {
        let peers = self.known.get(&address_key(address));
        let (newest, earlier) = peers.and_then(|peers| peers.split_last()).ok_or(Errno::NOTCONN)?;
        if earlier.iter().any(|peer| peer.identity != newest.identity && !is_read(peer)) {
            return Err(Errno::AGAIN);
        }
        Ok(newest.clone())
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
        Arc::new(Peer::with(at(port), None, identity))
    }

    #[test]
    fn an_address_is_vouched_for_only_once_another_jobs_messages_are_read() {
        let sender = |peers: &Peers, is_read| {
            peers
                .sender(at(1), |_| is_read)
                .map(|peer| peer.identity.as_ref().unwrap().job.to_string())
        };
        let mut peers = Peers::default();
        for _ in 0..2 {
            peers.insert(peer(1, "a"), |_| false);
            assert_eq!(sender(&peers, false), Ok("a".into()));
        }
        peers.insert(peer(1, "b"), |_| false);
        assert_eq!(
            [false, true].map(|is_read| sender(&peers, is_read)),
            [Err(Errno::AGAIN), Ok("b".into())]
        );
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
        peers.insert(open.clone(), |_| true);
        peers.insert(peer(1), |_| true);
        assert!(peers.newest(at(1)).is_some());
        for port in 2..20_000 {
            peers.insert(peer(port), |_| true);
        }
        assert!(peers.newest(at(0)).is_some() && peers.newest(at(1)).is_none());
        assert!(peers.known.len() <= MAX_REMEMBERED + 1);
    }
}
