//! A way into the calls on a lower provider's completion queue or counter.
//!
//! It is open, and its table in place, only while there is an alarm to report, a chore to do on the
//! application's thread, or a [`Fan`] of siblings to read as well.

mod counter;
mod fan;
mod member;
mod queue;

use std::collections::BTreeSet;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use smallvec::SmallVec;

use self::fan::{Fan, Sibling};
pub use self::member::Attr;
use self::member::Member;
use crate::abi::object::{self, Below, Id, Object, Patch};
use crate::abi::table::{Swap, call};
use crate::abi::{self, Errno, Result, lock, lower, sys};
use crate::domain::{Compartment, Domain};
use crate::gate::queue::Layer;

type Chore = Box<dyn FnOnce() + Send>;

/// Those that one endpoint is bound to, which are seldom more than its two queues.
pub type Taps = SmallVec<[Arc<Tap>; 2]>;

pub struct Tap {
    /// The object that the application holds.
    home: Member,
    swap: Swap,
    /// Beneath rxm, the table that a queue has at other times: the core's, but for `readerr`.
    resting: Option<Swap>,
    /// Beneath rxm, the table that a queue has until its first connection. See [`Tap::end_idle`].
    idle: Option<Swap>,
    /// Whether it is rxm's queue and holds `fi_cq_data_entry`s, of which some can be hidden.
    can_hide: bool,
    /// The swap is engaged exactly while there is something here.
    pending: Mutex<Pending>,
    /// That is a fan and nothing else, which a poll can tell without the lock.
    only_fanned: AtomicBool,
    /// For an application's own object of the core, which serves only its own domain.
    fan: Option<Fan>,
    pub layer: Layer,
}

#[derive(Default)]
struct Pending {
    alarm: bool,
    chores: Vec<Chore>,
    fanned: bool,
    /// No endpoint has been bound to it yet.
    idle: bool,
    /// The contexts of our own operations that have yet to complete.
    hidden: BTreeSet<usize>,
}

/// What a call that came through the tap must do.
enum Course<'a> {
    Alarm,
    Fan(&'a Fan),
    Plain,
}

impl Tap {
    /// Fails a queue's next read with `FI_EACCES`, or adds one to a counter's errors.
    ///
    /// It is not an error entry, because no operation was posted, and MPI libraries follow an
    /// entry's context without checking it.
    ///
    /// # Safety
    /// The object is open.
    pub unsafe fn raise(&self) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.home.counter() {
                Ok(counter) => drop(counter.add((0, 1))),
                Err(_) => self.change(|pending| pending.alarm = true),
            }
            self.wake();
        }
    }

    /// Runs `chore` inside the next call that would drive the core, and before it does.
    ///
    /// # Safety
    /// The object is open.
    pub unsafe fn defer(&self, chore: Chore) {
        // SAFETY: the caller's promise.
        unsafe {
            self.change(|pending| pending.chores.push(chore));
            self.wake();
        }
    }

    /// Notes that an endpoint is bound to it. Until then nothing can complete, and a read of rxm's
    /// queue skips the system call that tcp would make. Ranks that use shared memory poll it too.
    ///
    /// # Safety
    /// The object is open.
    pub unsafe fn end_idle(&self) {
        // SAFETY: the caller's promise.
        unsafe { self.change(|pending| pending.idle = false) };
    }

    /// Keeps from rxm the next completion whose context is `endpoint`, once every read that is under
    /// way has returned.
    ///
    /// # Safety
    /// The object is open.
    pub unsafe fn hide_completion(&self, endpoint: Id) {
        if self.can_hide {
            // SAFETY: the caller's promise.
            unsafe { self.change(|pending| _ = pending.hidden.insert(endpoint.as_fid().addr())) };
        }
    }

    pub fn is_hiding(&self, endpoint: Id) -> bool {
        lock(&self.pending).hidden.contains(&endpoint.as_fid().addr())
    }

    /// Whether `context` is that of a hidden operation, which is then over.
    ///
    /// # Safety
    /// The object is open.
    pub unsafe fn take_hidden(&self, context: *mut c_void) -> bool {
        let mut was_hidden = false;
        // SAFETY: the caller's promise.
        unsafe { self.change(|pending| was_hidden = pending.hidden.remove(&context.addr())) };
        was_hidden
    }

    /// Lets the lower provider do its work once, by a read of no entries or of the counter.
    ///
    /// # Safety
    /// As [`course`](Self::course).
    pub unsafe fn progress(&self) {
        // SAFETY: the caller's promise.
        unsafe {
            if let Ok((ops, queue)) = self.home.queue() {
                let _ = call!(ops.read, queue, ptr::null_mut(), 0);
            } else if let Ok(counter) = self.home.counter() {
                counter.read();
            }
        }
    }

    /// What an endpoint in `compartment` must be bound to in this object's place, if anything.
    ///
    /// # Safety
    /// The object is open.
    unsafe fn sibling(&self, compartment: &Arc<Compartment>) -> Result<Option<Arc<Sibling>>> {
        let Some(fan) = self.fan.as_ref().filter(|_| !compartment.is_home()) else {
            return Ok(None);
        };
        // SAFETY: the caller's promise. A thread may be blocked in the core's own read, which knows
        // of no siblings.
        unsafe {
            fan.join(&self.home, compartment, || {
                self.change(|pending| pending.fanned = true);
                self.wake();
            })
        }
        .map(Some)
    }

    /// `fi_trywait`, where `fabric` is the lower one.
    ///
    /// # Safety
    /// The object is open.
    pub unsafe fn try_wait(&self, fabric: &lower::Fabric) -> Result<()> {
        self.fan.iter().for_each(Fan::silence);
        // SAFETY: the caller's promise.
        unsafe {
            match self.course(false) {
                Course::Alarm => Err(Errno::AGAIN),
                // The application can sleep on the siblings only through one descriptor.
                Course::Fan(_) if self.home.fd.is_none() => Err(Errno::AGAIN),
                Course::Fan(fan) => fan.try_wait(&self.home),
                Course::Plain => fabric.try_wait_on(self.home.fid()),
            }
        }
    }

    /// Does the chores, and tells what is left to do.
    ///
    /// # Safety
    /// The object is open, and the caller is in one of the application's calls on it.
    #[inline]
    unsafe fn course(&self, clear_alarm: bool) -> Course<'_> {
        match &self.fan {
            Some(fan) if self.only_fanned.load(Ordering::SeqCst) => Course::Fan(fan),
            _ => self.attend(clear_alarm),
        }
    }

    fn attend(&self, clear_alarm: bool) -> Course<'_> {
        let mut pending = lock(&self.pending);
        let course = match self.fan.as_ref().filter(|_| pending.fanned) {
            _ if pending.alarm => Course::Alarm,
            Some(fan) => Course::Fan(fan),
            None => Course::Plain,
        };
        if pending.alarm || !pending.chores.is_empty() {
            pending.alarm &= !clear_alarm;
            let chores = std::mem::take(&mut pending.chores);
            self.choose_table(&pending);
            drop(pending);
            chores.into_iter().for_each(|chore| chore());
        }
        course
    }

    /// # Safety
    /// The object is open.
    unsafe fn change(&self, change: impl FnOnce(&mut Pending)) {
        let mut pending = lock(&self.pending);
        change(&mut pending);
        self.choose_table(&pending);
    }

    fn choose_table(&self, pending: &Pending) {
        let is_urgent = pending.alarm || !pending.chores.is_empty();
        self.only_fanned.store(pending.fanned && !is_urgent, Ordering::SeqCst);
        match &self.idle {
            _ if is_urgent || pending.fanned || !pending.hidden.is_empty() => self.swap.engage(),
            Some(idle) if pending.idle => idle.engage(),
            _ => self.swap.release(),
        }
    }

    /// # Safety
    /// The object is open.
    unsafe fn wake(&self) {
        self.fan.iter().for_each(Fan::ring);
        // SAFETY: the caller's promise.
        unsafe { self.home.signal() };
    }

    /// Closes the siblings that have nothing more to give. With the last, the core's table returns.
    ///
    /// # Safety
    /// The object is open.
    unsafe fn retire(&self, fan: &Fan, is_spent: impl FnMut(&Member) -> bool) {
        // SAFETY: the caller's promise.
        fan.retire(is_spent, || unsafe { self.change(|pending| pending.fanned = false) });
    }

    /// Sleeps until the fan may have news, or `timeout` has passed.
    ///
    /// # Safety
    /// As [`course`](Self::course).
    unsafe fn sleep(&self, fan: &Fan, timeout: Option<Duration>) {
        fan.silence();
        // SAFETY: the caller's promise.
        unsafe {
            if matches!(self.course(false), Course::Fan(_)) && !fan.is_signalled() {
                fan.sleep(&self.home, timeout);
            }
        }
    }
}

/// The siblings that one endpoint is bound to, kept open for as long as it is.
#[derive(Default)]
pub struct Siblings(Mutex<Vec<Arc<Sibling>>>);

impl Siblings {
    /// Binds `other` to the endpoint below, or its sibling in the endpoint's `compartment`.
    ///
    /// # Safety
    /// `other` is open.
    pub unsafe fn bind(
        &self,
        compartment: &Arc<Compartment>,
        below: &Below,
        other: *mut sys::fid,
        flags: u64,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            let sibling = of(other).map_or(Ok(None), |tap| tap.sibling(compartment))?;
            below.bind(sibling.as_ref().map_or(other, |sibling| sibling.fid()), flags)?;
            lock(&self.0).extend(sibling);
        }
        Ok(())
    }
}

struct Handle(Arc<Tap>);

impl Object for Handle {
    fn close(&self, close_below: &dyn Fn() -> Result<()>) -> Result<()> {
        // Each endpoint that is bound to it holds the tap. rxm would say "busy", and free it anyway.
        if Arc::strong_count(&self.0) > 1 || self.0.fan.as_ref().is_some_and(Fan::is_bound) {
            return Err(Errno::BUSY);
        }
        let pending = lock(&self.0.pending);
        self.0.swap.release();
        self.0.resting.iter().for_each(Swap::release);
        close_below().inspect_err(|_| self.0.choose_table(&pending))
    }

    unsafe fn control(
        &self,
        below: &Below,
        command: c_int,
        argument: *mut c_void,
    ) -> Result<usize> {
        let Tap { home, fan, .. } = &*self.0;
        // SAFETY: the caller's promise; with `FI_WAIT_FD` the wait object is an `int`.
        unsafe {
            match fan.as_ref().filter(|_| command == sys::FI_GETWAIT as c_int && home.fd.is_some())
            {
                // The application keeps it, and a second key may come at any time.
                Some(fan) => abi::output(argument.cast(), || fan.wait_fd(home)).map(|()| 0),
                None => below.control(command, argument),
            }
        }
    }
}

/// # Safety
/// `object` is a new queue or counter of `domain` with these attributes, and ours alone for now.
pub unsafe fn attach(object: *mut sys::fid, attr: Attr, domain: &Domain) {
    let fans = matches!(domain.layer, Layer::Core) && !domain.fabric.beneath_rxm;
    // SAFETY: the caller's promise.
    unsafe {
        let (home, mut resting, mut idle) = (Member::new(object, &attr), None, None);
        let mut can_hide = false;
        let swap = match attr {
            Attr::Queue(attr) => {
                let slot = &raw mut (*object.cast::<sys::fid_cq>()).ops;
                if domain.fabric.beneath_rxm {
                    resting.insert(Swap::new(slot, queue::route_errors).0).engage();
                    idle = Some(Swap::new(slot, queue::route_idle).0);
                    can_hide = attr.format == sys::FI_CQ_FORMAT_DATA;
                }
                Swap::new(slot, queue::route).0
            }
            Attr::Counter(_) => {
                Swap::new(&raw mut (*object.cast::<sys::fid_cntr>()).ops, counter::route).0
            }
        };
        let tap = Tap {
            home,
            swap,
            resting,
            idle,
            can_hide,
            pending: Mutex::default(),
            only_fanned: AtomicBool::new(false),
            fan: fans.then(|| Fan::new(attr, domain.fabric.core.fabric.clone())),
            layer: domain.layer,
        };
        tap.change(|pending| pending.idle = true);
        Patch::default().apply(object, Handle(Arc::new(tap)));
    }
}

/// The tap of `object`, if it is a completion queue or counter that we have seen opened.
///
/// # Safety
/// `object` is null or open.
pub unsafe fn of<'a>(object: *const impl Sized) -> Result<&'a Arc<Tap>> {
    // SAFETY: the caller's promise.
    unsafe { object::state::<Handle>(object) }.map(|handle| &handle.0)
}
