//! The newest policy that one job's agent knows, and its epoch.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant, SystemTime};

use authkey_io::{Waker, host, lock};
use authkey_policy::Policy;
use authkey_proto::{Epoch, Identity};

#[derive(Debug)]
pub struct PolicyCache {
    job: Identity,
    current: Mutex<Current>,
    watchers: Mutex<Vec<Weak<Waker>>>,
}

#[derive(Debug)]
struct Current {
    epoch: Epoch,
    policy: Option<Arc<Policy>>,
    /// From this moment the policy is too old to rely on.
    expires: Instant,
}

impl PolicyCache {
    /// The cache starts empty, and while it is empty `job` is denied everything.
    pub fn new(job: Identity) -> io::Result<Self> {
        let epoch = Epoch::from_ne_bytes(host::random()?);
        let current = Current { epoch, policy: None, expires: Instant::now() };
        Ok(Self { job, current: current.into(), watchers: Mutex::default() })
    }

    /// Stores `policy` for `lifetime`. If it shortens a right of the job, a new epoch begins.
    pub fn update(&self, policy: Arc<Policy>, lifetime: Duration, now: SystemTime) {
        let mut current = lock(&self.current);
        current.expires = Instant::now() + lifetime;
        if let Some(old) = current.policy.replace(policy.clone())
            && !Arc::ptr_eq(&old, &policy)
            && policy.shortens(&old, &self.job, now)
        {
            self.advance_epoch(current);
        }
    }

    /// Begins a new epoch, because a right has been shortened by something other than the policy.
    pub(crate) fn end_epoch(&self) {
        self.advance_epoch(lock(&self.current));
    }

    /// Empties the cache, because the policy can no longer be read.
    pub fn invalidate(&self) {
        let mut current = lock(&self.current);
        if current.policy.take().is_some() {
            self.advance_epoch(current);
        }
    }

    /// The epoch, and the policy if there is one to rely on.
    pub fn read(&self) -> (Epoch, Option<Arc<Policy>>) {
        let current = lock(&self.current);
        (current.epoch, current.policy.clone().filter(|_| Instant::now() < current.expires))
    }

    /// Gives a waker that is woken at each new epoch, for as long as it is held.
    pub(crate) fn watch(&self) -> io::Result<Arc<Waker>> {
        let waker = Arc::new(Waker::new()?);
        let mut watchers = lock(&self.watchers);
        watchers.retain(|watcher| watcher.strong_count() > 0);
        watchers.push(Arc::downgrade(&waker));
        Ok(waker)
    }

    fn advance_epoch(&self, mut current: MutexGuard<'_, Current>) {
        current.epoch = current.epoch.wrapping_add(1);
        drop(current);
        for waker in lock(&self.watchers).iter().filter_map(Weak::upgrade) {
            waker.wake();
        }
    }
}
