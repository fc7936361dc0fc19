//! The newest ledger that an agent knows of, and the processes that wait for it to change.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant, SystemTime};

use authkey_io::host;
use authkey_proto::Epoch;
use authkey_trust::Identity;
use authkey_trust::ledger::Ledger;
use rustix::event::{EventfdFlags, eventfd};

use crate::lock;

/// Where a [`LedgerSource`](crate::LedgerSource) posts what it learns, for one job's agent.
#[derive(Debug)]
pub struct Bulletin {
    us: Identity,
    posted: Mutex<Posted>,
    watchers: Mutex<Vec<Weak<OwnedFd>>>,
}

#[derive(Debug)]
struct Posted {
    epoch: Epoch,
    /// With the time after which it is too old to rely on.
    ledger: Option<(Arc<Ledger>, Instant)>,
}

impl Bulletin {
    /// A bulletin with nothing on it, under which the job `us` is denied everything.
    pub fn new(us: Identity) -> io::Result<Self> {
        let posted = Posted { epoch: Epoch::from_ne_bytes(host::random()?), ledger: None };
        Ok(Self { us, posted: posted.into(), watchers: Mutex::default() })
    }

    /// Posts the authority's present `ledger`, which may be relied on for `good_for`.
    pub fn post(&self, ledger: Arc<Ledger>, good_for: Duration, now: SystemTime) {
        self.replace(Some((ledger.clone(), Instant::now() + good_for)), |old| {
            !Arc::ptr_eq(old, &ledger) && ledger.shortens(old, &self.us, now)
        });
    }

    /// Takes the ledger down, because the authority's can't be read.
    pub fn withdraw(&self) {
        self.replace(None, |_| true);
    }

    /// The epoch, and the ledger if there is one to rely on.
    pub fn read(&self) -> (Epoch, Option<Arc<Ledger>>) {
        let posted = lock(&self.posted);
        let fresh = posted.ledger.as_ref().filter(|(_, stale)| Instant::now() < *stale);
        (posted.epoch, fresh.map(|(ledger, _)| ledger.clone()))
    }

    /// An eventfd that is written to at each new epoch, for as long as it is held.
    pub(crate) fn watch(&self) -> io::Result<Arc<OwnedFd>> {
        let bell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let mut watchers = lock(&self.watchers);
        watchers.retain(|watcher| watcher.strong_count() > 0);
        watchers.push(Arc::downgrade(&bell));
        Ok(bell)
    }

    fn replace(
        &self,
        ledger: Option<(Arc<Ledger>, Instant)>,
        shortens: impl FnOnce(&Arc<Ledger>) -> bool,
    ) {
        let mut posted = lock(&self.posted);
        let old = std::mem::replace(&mut posted.ledger, ledger);
        if old.is_some_and(|(old, _)| shortens(&old)) {
            posted.epoch = posted.epoch.wrapping_add(1);
            drop(posted);
            for bell in lock(&self.watchers).iter().filter_map(Weak::upgrade) {
                // This fails only when the counter is full, and then the bell is ringing.
                let _ = rustix::io::write(&bell, &1u64.to_ne_bytes());
            }
        }
    }
}
