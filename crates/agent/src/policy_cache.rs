//! The newest ledger that an agent knows of, and the processes that wait for it to change.

use std::io;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant, SystemTime};

use authkey_io::{Waker, host};
use authkey_policy::Policy;
use authkey_proto::{Epoch, Identity};

use crate::lock;

/// Where a [`PolicySource`](crate::LedgerSource) posts what it learns, for one job's agent.
#[derive(Debug)]
pub struct PolicyCache {
    us: Identity,
    posted: Mutex<Posted>,
    watchers: Mutex<Vec<Weak<Waker>>>,
}

#[derive(Debug)]
struct Posted {
    epoch: Epoch,
    /// With the time after which it is too old to rely on.
    policy: Option<(Arc<Policy>, Instant)>,
}

impl PolicyCache {
    /// A bulletin with nothing on it, under which the job `us` is denied everything.
    pub fn new(us: Identity) -> io::Result<Self> {
        let posted = Posted { epoch: Epoch::from_ne_bytes(host::random()?), policy: None };
        Ok(Self { us, posted: posted.into(), watchers: Mutex::default() })
    }

    /// Posts the authority's present `ledger`, which may be relied on for `good_for`.
    pub fn update(&self, policy: Arc<Policy>, good_for: Duration, now: SystemTime) {
        self.replace(Some((policy.clone(), Instant::now() + good_for)), |old| {
            !Arc::ptr_eq(old, &policy) && policy.shortens(old, &self.us, now)
        });
    }

    /// Takes the ledger down, because the authority's can't be read.
    pub fn invalidate(&self) {
        self.replace(None, |_| true);
    }

    /// The epoch, and the ledger if there is one to rely on.
    pub fn read(&self) -> (Epoch, Option<Arc<Policy>>) {
        let posted = lock(&self.posted);
        let fresh = posted.policy.as_ref().filter(|(_, stale)| Instant::now() < *stale);
        (posted.epoch, fresh.map(|(policy, _)| policy.clone()))
    }

    /// A waker that is woken at each new epoch, for as long as it is held.
    pub(crate) fn watch(&self) -> io::Result<Arc<Waker>> {
        let waker = Arc::new(Waker::new()?);
        let mut watchers = lock(&self.watchers);
        watchers.retain(|watcher| watcher.strong_count() > 0);
        watchers.push(Arc::downgrade(&waker));
        Ok(waker)
    }

    fn replace(
        &self,
        policy: Option<(Arc<Policy>, Instant)>,
        shortens: impl FnOnce(&Arc<Policy>) -> bool,
    ) {
        let mut posted = lock(&self.posted);
        let old = std::mem::replace(&mut posted.policy, policy);
        if old.is_some_and(|(old, _)| shortens(&old)) {
            posted.epoch = posted.epoch.wrapping_add(1);
            drop(posted);
            for waker in lock(&self.watchers).iter().filter_map(Weak::upgrade) {
                waker.wake();
            }
        }
    }
}
