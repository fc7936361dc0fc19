//! Makes one completion queue or counter out of several.
//!
//! The core's objects belong to their domain. So behind the *primary* one, which the application
//! holds, there is another for each further key whose endpoints are bound to it.

use std::iter;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, PoisonError, RwLock, RwLockReadGuard};
use std::time::Duration;

use authkey_io::Waker;
use libfabric::{AsFid, Deadline, Errno, Fabric, Fid, Object, Result, Waitable};
use rustix::event::{PollFd, PollFlags, epoll, poll};

use crate::key_domain::KeyDomain;
use crate::log;

/// How often a blocked call looks at objects that have no descriptor to sleep on.
const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// The object of one further key. Its mux holds it, and so does each endpoint that is bound to it.
pub struct PerKey<T: Waitable> {
    object: Object<T>,
    domain: Arc<KeyDomain>,
}

impl<T: Waitable> PerKey<T> {
    fn is_unused(self: &Arc<Self>) -> bool {
        Arc::strong_count(self) == 1
    }
}

impl<T: Waitable> AsFid for PerKey<T> {
    fn as_fid(&self) -> Result<Fid<'_>> {
        self.object.as_fid()
    }
}

pub struct Mux<T: Waitable> {
    per_key: RwLock<Vec<Arc<PerKey<T>>>>,
    /// Where the next read starts, so that a busy key can't starve the others.
    next: AtomicUsize,
    wait_set: OnceLock<WaitSet>,
    /// Whether `fi_cq_signal` has been called.
    is_signalled: AtomicBool,
    fabric: Arc<Fabric>,
}

/// One descriptor over those of all the objects, and over a waker.
struct WaitSet {
    epoll: OwnedFd,
    waker: Waker,
}

impl WaitSet {
    fn add(&self, fd: Option<impl AsFd>) -> Result<()> {
        if let Some(fd) = fd {
            epoll::add(&self.epoll, fd, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        }
        Ok(())
    }
}

/// Every object of a mux. None is added or closed while this is held.
pub struct Members<'a, T: Waitable> {
    primary: &'a Object<T>,
    per_key: RwLockReadGuard<'a, Vec<Arc<PerKey<T>>>>,
    next: &'a AtomicUsize,
}

impl<T: Waitable> Members<'_, T> {
    /// The objects, with the primary one first.
    pub fn iter(&self) -> impl Iterator<Item = &Object<T>> {
        iter::once(self.primary).chain(self.per_key.iter().map(|member| &member.object))
    }

    /// Reads each object in turn, until one gives anything but `FI_EAGAIN`.
    #[inline(always)]
    pub fn read_any(&self, mut read: impl FnMut(&Object<T>) -> Result<usize>) -> Result<usize> {
        let per_key = self.per_key.as_slice();
        let mut next = self.next.load(Ordering::Relaxed);
        for _ in 0..per_key.len() + 1 {
            let object;
            (object, next) = match per_key.get(next) {
                Some(member) => (&member.object, next + 1),
                None => (self.primary, 0),
            };
            let result = read(object);
            if result != Err(Errno::AGAIN) {
                self.next.store(next, Ordering::Relaxed);
                return result;
            }
        }
        Err(Errno::AGAIN)
    }

    /// Whether the object of some key has no endpoint left.
    pub fn has_unused(&self) -> bool {
        self.per_key.iter().any(PerKey::is_unused)
    }
}

impl<T: Waitable> Mux<T> {
    pub fn new(fabric: Arc<Fabric>) -> Self {
        Self {
            per_key: RwLock::default(),
            next: AtomicUsize::new(0),
            wait_set: OnceLock::new(),
            is_signalled: AtomicBool::new(false),
            fabric,
        }
    }

    #[inline]
    pub fn members<'a>(&'a self, primary: &'a Object<T>) -> Members<'a, T> {
        Members { primary, per_key: self.per_key(), next: &self.next }
    }

    /// Whether the object of any further key has an endpoint.
    pub fn has_endpoints(&self) -> bool {
        !self.per_key().iter().all(PerKey::is_unused)
    }

    /// The object in `domain`, which is opened if need be. `on_first` runs if there was none before.
    pub fn for_key(
        &self,
        primary: &Object<T>,
        domain: &Arc<KeyDomain>,
        on_first: impl FnOnce(),
    ) -> Result<Arc<PerKey<T>>> {
        let mut per_key = self.per_key.write().unwrap_or_else(PoisonError::into_inner);
        if let Some(found) = per_key.iter().find(|member| Arc::ptr_eq(&member.domain, domain)) {
            return Ok(found.clone());
        }
        let object = T::open_like(primary, &domain.lower).inspect_err(|errno| {
            if *errno == Errno::NOSYS {
                log::once(
                    "FI_EP_MSG endpoints of several auth_keys can't use a queue or counter that \
                     has a wait set or flags; open it with FI_WAIT_FD, or a domain for each key",
                );
            }
        })?;
        if T::can_block(primary) {
            self.wait_set(primary)?.add(T::wait_fd(&object))?;
        }
        let member = Arc::new(PerKey { object, domain: domain.clone() });
        per_key.push(member.clone());
        if per_key.len() == 1 {
            on_first();
        }
        Ok(member)
    }

    /// Closes each object that has no endpoint and `is_drained`. `on_last` runs if that leaves none.
    pub fn close_unused(
        &self,
        mut is_drained: impl FnMut(&Object<T>) -> bool,
        on_last: impl FnOnce(),
    ) {
        let mut per_key = self.per_key.write().unwrap_or_else(PoisonError::into_inner);
        let unused: Vec<_> = per_key
            .extract_if(.., |member| member.is_unused() && is_drained(&member.object))
            .collect();
        if per_key.is_empty() {
            on_last();
        }
        drop(per_key);
        for member in unused {
            // Closing the descriptor would not remove it if a forked child had a copy.
            if let (Some(wait_set), Some(fd)) = (self.wait_set.get(), T::wait_fd(&member.object)) {
                let _ = epoll::delete(&wait_set.epoll, fd);
            }
        }
    }

    /// The descriptor for the application to sleep on.
    pub fn wait_fd(&self, primary: &Object<T>) -> Result<RawFd> {
        Ok(self.wait_set(primary)?.epoll.as_raw_fd())
    }

    /// `fi_trywait` on each object that has a descriptor.
    pub fn try_wait(&self, primary: &Object<T>) -> Result<()> {
        // The core may read the application's object from here, so no lock is held.
        let per_key = self.per_key().clone();
        for object in iter::once(primary).chain(per_key.iter().map(|member| &member.object)) {
            if T::wait_fd(object).is_some() {
                self.fabric.try_wait(object.as_fid()?)?;
            }
        }
        Ok(())
    }

    pub fn sleep(&self, primary: &Object<T>, mut deadline: Deadline) {
        if self.members(primary).iter().any(|object| T::wait_fd(object).is_none()) {
            deadline = deadline.within(POLL_INTERVAL);
        }
        if let Some(wait_set) = self.wait_set.get()
            && self.try_wait(primary).is_ok()
        {
            let timeout = deadline.left().and_then(|left| left.try_into().ok());
            // After an interruption the caller looks again, as after any other wake-up.
            let _ = poll(&mut [PollFd::new(&wait_set.epoll, PollFlags::IN)], timeout.as_ref());
        }
    }

    pub fn wake(&self) {
        if let Some(wait_set) = self.wait_set.get() {
            wait_set.waker.wake();
        }
    }

    pub fn clear_wake_ups(&self) {
        if let Some(wait_set) = self.wait_set.get() {
            wait_set.waker.clear();
        }
    }

    /// Makes one blocked read return, as `fi_cq_signal` does.
    pub fn signal(&self) {
        self.is_signalled.store(true, Ordering::SeqCst);
        self.wake();
    }

    pub fn is_signalled(&self) -> bool {
        self.is_signalled.load(Ordering::SeqCst)
    }

    pub fn take_signal(&self) -> bool {
        self.is_signalled.swap(false, Ordering::SeqCst)
    }

    fn wait_set(&self, primary: &Object<T>) -> Result<&WaitSet> {
        if let Some(wait_set) = self.wait_set.get() {
            return Ok(wait_set);
        }
        let wait_set =
            WaitSet { epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?, waker: Waker::new()? };
        wait_set.add(Some(&wait_set.waker))?;
        wait_set.add(T::wait_fd(primary))?;
        Ok(self.wait_set.get_or_init(|| wait_set))
    }

    #[inline]
    fn per_key(&self) -> RwLockReadGuard<'_, Vec<Arc<PerKey<T>>>> {
        self.per_key.read().unwrap_or_else(PoisonError::into_inner)
    }
}
