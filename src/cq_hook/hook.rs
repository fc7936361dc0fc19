//! What the hooks of completion queues and counters have in common.

use std::any::Any;
use std::mem;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use authkey_io::lock;
use libfabric::cq::{Read, ReadError};
use libfabric::wait_set::{Member, WaitSet};
use libfabric::{AsFid, Deadline, Errno, Fabric, FidOps, Handle, Object, Result, Waitable};

use super::mux::Mux;
use crate::core_provider::Layer;
use crate::key_domain::KeyDomain;

type Deferred = Box<dyn FnOnce() + Send>;

/// The hook of a completion queue or a counter.
pub trait CompletionHook: Any + Member {
    /// Fails a queue's next read with `FI_EACCES`, or adds one to a counter's errors.
    fn report_error(&self);

    /// Runs `work` inside the application's next call that would drive the core, before it does.
    fn defer(&self, work: Deferred);

    /// Notes that an endpoint has been bound to the object.
    fn endpoint_bound(&self);

    /// Keeps the application from sleeping on the object's descriptor, or wakes it if it does.
    fn interrupt(&self);

    /// Lets the lower provider do its work once. The caller is in one of the application's calls.
    fn progress(&self);

    /// Does the same for the objects of all keys, and runs no deferred work.
    fn progress_core(&self);

    /// What an endpoint in `domain` must be bound to in this object's place, if anything.
    fn for_key(&self, domain: &Arc<KeyDomain>) -> Result<Option<Arc<dyn AsFid>>>;

    /// The set on which the application sleeps for the object, if that is of rxm's fabric.
    fn wait_set(&self) -> Option<Arc<WaitSet>>;
}

/// What stands between rxm and the core's completion queue.
pub trait CompletionSource: Send + Sync {
    fn read(&self, read: &Read<'_>) -> Result<usize>;

    fn read_error(&self, read: &ReadError<'_>) -> Result<usize>;

    /// Follows an error that rxm has read straight from the core.
    fn look_for_ends(&self);

    /// Whether it needs another read before rxm sleeps.
    fn has_work(&self) -> bool;
}

/// What differs between the hook of a completion queue and that of a counter.
pub trait Hooked: Waitable {
    /// Gives `lower` the table that `pending` calls for.
    fn install_table(lower: &Object<Self>, layer: Layer, pending: &Pending);

    fn report_error(hook: &Hook<Self>, lower: &Object<Self>);

    /// Lets the provider of `lower` do its work once, by a call that reaches no hook.
    fn progress_unhooked(lower: &Object<Self>);
}

pub struct Hook<T: Hooked> {
    /// The object that the application holds.
    pub(super) lower: Arc<Handle<T>>,
    pub(super) layer: Layer,
    pub(super) pending: Mutex<Pending>,
    /// Whether `pending` has only the mux, which a poll can thus tell without the lock.
    only_multiplexes: AtomicBool,
    /// The core's objects serve only their own domain. rxm's are software, and serve every key.
    pub(super) mux: Option<Mux<T>>,
    pub(super) source: OnceLock<Weak<dyn CompletionSource>>,
    /// Whether the application uses `fi_trywait`, and whether the next one must fail.
    has_sleeper: AtomicBool,
    is_interrupted: AtomicBool,
    fabric: Arc<Fabric>,
}

/// The reasons for which the application's calls may have to come to the hook.
#[derive(Default)]
pub struct Pending {
    pub has_error: bool,
    deferred: Vec<Deferred>,
    multiplexes: bool,
    pub has_endpoint: bool,
    pub uses_source: bool,
    /// How often it has been asked to note when the queue is empty, and how many of those it has been.
    pub empty_wanted: u64,
    pub empty_seen: u64,
}

impl Pending {
    fn is_urgent(&self) -> bool {
        self.has_error || !self.deferred.is_empty()
    }

    pub fn needs_all_calls(&self) -> bool {
        self.is_urgent()
            || self.multiplexes
            || self.uses_source
            || self.empty_seen < self.empty_wanted
    }
}

/// Where a call that came to the hook must go.
pub enum Dispatch<'a, T: Waitable> {
    Error,
    Mux(&'a Mux<T>),
    Lower,
}

impl<T: Hooked> Hook<T> {
    /// `fabric` is the lower one that the object belongs to.
    pub fn new(lower: Object<T>, layer: Layer, fabric: &Arc<Fabric>) -> Arc<Self> {
        T::install_table(&lower, layer, &Pending::default());
        Arc::new(Self {
            lower: Arc::new(Handle::from(lower)),
            layer,
            pending: Mutex::default(),
            only_multiplexes: AtomicBool::new(false),
            mux: (layer == Layer::Msg).then(|| Mux::new(fabric.clone())),
            source: OnceLock::new(),
            has_sleeper: AtomicBool::new(false),
            is_interrupted: AtomicBool::new(false),
            fabric: fabric.clone(),
        })
    }

    /// Runs the deferred work, and tells where the application's call must go.
    #[inline]
    pub(super) fn dispatch(&self, clears_error: bool) -> Dispatch<'_, T> {
        match &self.mux {
            Some(mux) if self.only_multiplexes.load(Ordering::SeqCst) => Dispatch::Mux(mux),
            _ => self.dispatch_locked(clears_error),
        }
    }

    fn dispatch_locked(&self, clears_error: bool) -> Dispatch<'_, T> {
        let mut pending = lock(&self.pending);
        let dispatch = match &self.mux {
            _ if pending.has_error => Dispatch::Error,
            Some(mux) if pending.multiplexes => Dispatch::Mux(mux),
            _ => Dispatch::Lower,
        };
        if pending.is_urgent() {
            pending.has_error &= !clears_error;
            let deferred = mem::take(&mut pending.deferred);
            self.install_table(&pending);
            drop(pending);
            for work in deferred {
                work();
            }
        }
        dispatch
    }

    pub(super) fn change<R>(&self, change: impl FnOnce(&mut Pending) -> R) -> R {
        let mut pending = lock(&self.pending);
        let result = change(&mut pending);
        self.install_table(&pending);
        result
    }

    fn install_table(&self, pending: &Pending) {
        self.only_multiplexes.store(pending.multiplexes && !pending.is_urgent(), Ordering::SeqCst);
        if let Ok(lower) = self.lower.get() {
            T::install_table(&lower, self.layer, pending);
        }
    }

    pub(super) fn source(&self) -> Option<Arc<dyn CompletionSource>> {
        self.source.get()?.upgrade()
    }

    /// Wakes any thread that is blocked on the object.
    pub(super) fn wake(&self, lower: &Object<T>) {
        if let Some(mux) = &self.mux {
            mux.wake();
        }
        T::wake(lower);
    }

    pub(super) fn with_lower<R>(&self, action: impl FnOnce(&Object<T>) -> R) -> Result<R> {
        Ok(action(&*self.lower.get()?))
    }

    /// Closes the other keys' objects that have no endpoint and that `is_drained`.
    pub(super) fn close_unused(&self, mux: &Mux<T>, is_drained: impl FnMut(&Object<T>) -> bool) {
        mux.close_unused(is_drained, || self.change(|pending| pending.multiplexes = false));
    }

    /// Sleeps until one of the mux's objects may have a completion, or until `deadline`.
    pub(super) fn sleep(&self, lower: &Object<T>, mux: &Mux<T>, deadline: Deadline) {
        mux.clear_wake_ups();
        if matches!(self.dispatch(false), Dispatch::Mux(_)) && !mux.is_signalled() {
            mux.sleep(lower, deadline);
        }
    }
}

impl<T: Hooked> CompletionHook for Hook<T> {
    fn report_error(&self) {
        if let Ok(lower) = self.lower.get() {
            T::report_error(self, &lower);
            self.wake(&lower);
        }
    }

    fn defer(&self, work: Deferred) {
        self.change(|pending| pending.deferred.push(work));
        let _ = self.with_lower(|lower| self.wake(lower));
    }

    fn endpoint_bound(&self) {
        if !lock(&self.pending).has_endpoint {
            self.change(|pending| pending.has_endpoint = true);
        }
    }

    fn interrupt(&self) {
        self.is_interrupted.store(true, Ordering::SeqCst);
        if self.has_sleeper.load(Ordering::SeqCst)
            && self.wait_set().is_none_or(|set| set.wake().is_err())
        {
            let _ = self.with_lower(T::wake);
        }
    }

    fn progress(&self) {
        let _ = self.with_lower(T::progress);
    }

    fn progress_core(&self) {
        let _ = self.with_lower(|lower| match &self.mux {
            Some(mux) => mux.members(lower).iter().for_each(T::progress_unhooked),
            None => T::progress_unhooked(lower),
        });
    }

    fn for_key(&self, domain: &Arc<KeyDomain>) -> Result<Option<Arc<dyn AsFid>>> {
        let Some(mux) = self.mux.as_ref().filter(|_| !domain.is_primary()) else { return Ok(None) };
        let lower = self.lower.get()?;
        let object = mux.for_key(&lower, domain, || {
            self.change(|pending| pending.multiplexes = true);
            // A thread may be blocked in the core's own read, which knows of no other key.
            self.wake(&lower);
        })?;
        Ok(Some(object))
    }

    fn wait_set(&self) -> Option<Arc<WaitSet>> {
        T::wait_set(&*self.lower.get().ok()?).cloned()
    }
}

impl<T: Hooked> Member for Hook<T> {
    fn descriptor(&self) -> Option<RawFd> {
        T::wait_fd(&*self.lower.get().ok()?).map(|fd| fd.as_raw_fd())
    }

    fn try_wait(&self) -> Result<()> {
        if let Some(set) = self.wait_set() {
            set.try_wait()?;
        }
        let lower = self.lower.get()?;
        if let Some(mux) = &self.mux {
            mux.clear_wake_ups();
        }
        self.has_sleeper.store(true, Ordering::SeqCst);
        match self.dispatch(false) {
            Dispatch::Error => Err(Errno::AGAIN),
            // The application can sleep on several objects only through one descriptor.
            Dispatch::Mux(_) if T::wait_fd(&lower).is_none() => Err(Errno::AGAIN),
            Dispatch::Mux(mux) => mux.try_wait(&lower),
            Dispatch::Lower => self.fabric.try_wait(lower.as_fid()?),
        }?;
        // The lower provider has cleared any earlier wake-up, so this comes after it.
        let has_work = self.source().is_some_and(|source| source.has_work());
        if self.is_interrupted.swap(false, Ordering::SeqCst) || has_work {
            return Err(Errno::AGAIN);
        }
        Ok(())
    }
}

impl<T: Hooked> FidOps for Hook<T> {
    type Class = T;

    fn close(self: &Arc<Self>, close_lower: &dyn Fn() -> Result<()>) -> Result<()> {
        // Each endpoint that is bound to the object holds its hook. rxm would say "busy" too, but
        // would free the object anyway (`rxm_cq_close`).
        if Arc::strong_count(self) > 1 || self.mux.as_ref().is_some_and(Mux::has_endpoints) {
            return Err(Errno::BUSY);
        }
        close_lower()
    }

    fn lacks_wait_object(&self, lower: &Object<T>) -> bool {
        !lower.has_wait_object()
    }

    fn wait_fd(&self, lower: &Object<T>) -> Result<Option<RawFd>> {
        match &self.mux {
            // The application keeps the descriptor, and a second key may come at any time.
            Some(mux) if T::wait_fd(lower).is_some() => mux.wait_fd(lower).map(Some),
            _ => Ok(None),
        }
    }
}
