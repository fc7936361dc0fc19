//! Completion counters.

use std::ffi::{c_int, c_void};
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr;
use std::sync::Arc;

use libfabric_sys as sys;

use crate::deadline::Deadline;
use crate::entry::guard;
use crate::entry_points;
use crate::error::{Errno, Result};
use crate::fid::{self, Exported, FidOps};
use crate::object::{Domain, Handle, Object, class};
use crate::table::{self, call};
use crate::wait::Waitable;
use crate::wait_set::{self, WaitSet};

pub type Counter = Object<sys::fid_cntr>;

class!(fid_cntr, CounterDetails, CounterTables { ops: fi_ops_cntr });

/// How a counter was opened.
pub struct CounterDetails {
    attr: sys::fi_cntr_attr,
    fd: Option<RawFd>,
    wait_set: Option<Arc<WaitSet>>,
}

// SAFETY: its one pointer is to a wait set, and is never followed.
unsafe impl Send for CounterDetails {}
// SAFETY: the same reason holds.
unsafe impl Sync for CounterDetails {}

/// The arguments of `fi_cntr_open`.
pub struct CounterRequest<'a> {
    pub(crate) attr: &'a mut sys::fi_cntr_attr,
    pub(crate) context: *mut c_void,
}

impl CounterRequest<'_> {
    pub fn open_in(self, domain: &Arc<Domain>) -> Result<Counter> {
        let parent = domain.get()?;
        let attr = *self.attr;
        let details = CounterDetails { attr, fd: None, wait_set: None };
        // SAFETY: the domain is open, and the context is what the attributes call for.
        let (mut counter, wait_set) = unsafe {
            wait_set::open_with_set(attr.wait_obj, attr.wait_set, || {
                Counter::open(Some(domain.clone()), details, |out| {
                    call!(
                        parent.tables.ops,
                        cntr_open(parent.as_ptr(), self.attr, out, self.context)
                    )
                })
            })
        }?;
        counter.extra.fd = counter.query_wait_fd(attr.wait_obj);
        counter.extra.wait_set = wait_set;
        Ok(counter)
    }
}

impl Waitable for sys::fid_cntr {
    fn can_block(counter: &Counter) -> bool {
        counter.extra.attr.wait_obj != sys::FI_WAIT_NONE
    }

    fn wait_fd(counter: &Counter) -> Option<BorrowedFd<'_>> {
        counter.borrow_fd(counter.extra.fd)
    }

    fn wait_set(counter: &Counter) -> Option<&Arc<WaitSet>> {
        counter.extra.wait_set.as_ref()
    }

    fn open_like(counter: &Counter, domain: &Arc<Domain>) -> Result<Counter> {
        let mut attr = counter.extra.attr;
        if attr.flags != 0 || attr.wait_obj == sys::FI_WAIT_SET {
            return Err(Errno::NOSYS);
        }
        CounterRequest { attr: &mut attr, context: ptr::null_mut() }.open_in(domain)
    }

    fn progress(counter: &Counter) {
        counter.read(Count::Successes);
    }
}

/// One of a counter's two values.
#[derive(Clone, Copy)]
pub enum Count {
    Successes,
    Errors,
}

/// Which of the application's calls on a counter are intercepted.
#[derive(Clone, Copy)]
pub enum Calls {
    None,
    Wait,
    All,
}

impl Counter {
    pub fn read(&self, count: Count) -> u64 {
        // SAFETY: the counter is open.
        unsafe {
            let read = match count {
                Count::Successes => table::entry(self.tables.ops, |ops| &ops.read),
                Count::Errors => table::entry(self.tables.ops, |ops| &ops.readerr),
            };
            read.map_or(0, |read| read(self.as_ptr()))
        }
    }

    pub fn add(&self, count: Count, value: u64) -> Result<()> {
        // SAFETY: the counter is open.
        unsafe {
            match count {
                Count::Successes => call!(self.tables.ops, add(self.as_ptr(), value)).map(drop),
                Count::Errors => call!(self.tables.ops, adderr(self.as_ptr(), value)).map(drop),
            }
        }
    }

    pub fn set(&self, count: Count, value: u64) -> Result<()> {
        // SAFETY: the counter is open.
        unsafe {
            match count {
                Count::Successes => call!(self.tables.ops, set(self.as_ptr(), value)).map(drop),
                Count::Errors => call!(self.tables.ops, seterr(self.as_ptr(), value)).map(drop),
            }
        }
    }

    pub fn wait(&self, threshold: u64, deadline: Deadline) -> Result<()> {
        let timeout = deadline.as_timeout();
        // SAFETY: the counter is open.
        unsafe { call!(self.tables.ops, wait(self.as_ptr(), threshold, timeout)) }.map(drop)
    }

    /// Chooses which of the application's calls go to `S`, with which the counter is exported.
    pub fn intercept<S: CounterOps>(&self, calls: Calls) {
        let all = sys::fi_ops_cntr {
            size: size_of::<sys::fi_ops_cntr>(),
            read: Some(read::<S, false>),
            readerr: Some(read::<S, true>),
            add: Some(add::<S, false>),
            adderr: Some(add::<S, true>),
            set: Some(set::<S, false>),
            seterr: Some(set::<S, true>),
            wait: Some(wait::<S>),
        };
        let ops = match calls {
            Calls::None => self.tables.ops,
            Calls::Wait => table::intern(sys::fi_ops_cntr {
                wait: all.wait,
                // SAFETY: the table is the open counter's own.
                ..unsafe { table::copy(self.tables.ops) }
            }),
            Calls::All => table::intern(all),
        };
        // SAFETY: the counter is open, and interned tables last for ever.
        unsafe { table::install(&raw mut (*self.as_ptr()).ops, ops) };
    }
}

/// The calls on a counter, while [`Counter::intercept`] sends them here.
pub trait CounterOps: FidOps<Class = sys::fid_cntr> {
    fn read(&self, lower: &Counter, count: Count) -> u64;
    fn add(&self, lower: &Counter, count: Count, value: u64) -> Result<()>;
    fn set(&self, lower: &Counter, count: Count, value: u64) -> Result<()>;
    fn wait(&self, lower: &Counter, threshold: u64, deadline: Deadline) -> Result<()>;
}

/// Gives the application the lower provider's own counter.
pub fn export(
    lower: Arc<Handle<sys::fid_cntr>>,
    state: Arc<impl CounterOps>,
) -> Result<Exported<sys::fid_cntr>> {
    fid::patch(lower, state, |_| {})
}

const fn count(errors: bool) -> Count {
    if errors { Count::Errors } else { Count::Successes }
}

/// # Safety
/// The application is in a call on `counter`.
unsafe fn resolve<'a, S: CounterOps>(
    counter: *mut sys::fid_cntr,
) -> Result<(&'a Arc<S>, &'a Counter)> {
    // SAFETY: the caller guarantees the call.
    unsafe { fid::resolve::<Handle<sys::fid_cntr>, S>(counter) }
}

unsafe extern "C" fn read<S: CounterOps, const ERRORS: bool>(counter: *mut sys::fid_cntr) -> u64 {
    // The call can't fail, and a count that is too low completes nothing.
    let mut value = 0;
    guard(|| {
        // SAFETY: this is the argument of `fi_cntr_read`.
        let (state, lower) = unsafe { resolve::<S>(counter) }?;
        value = state.read(lower, count(ERRORS));
        Ok(())
    });
    value
}

entry_points! {
    fn add<S: CounterOps, const ERRORS: bool>(counter: *mut sys::fid_cntr, value: u64) -> c_int {
        let (state, lower) = resolve::<S>(counter)?;
        state.add(lower, count(ERRORS), value)
    }

    fn set<S: CounterOps, const ERRORS: bool>(counter: *mut sys::fid_cntr, value: u64) -> c_int {
        let (state, lower) = resolve::<S>(counter)?;
        state.set(lower, count(ERRORS), value)
    }

    fn wait<S: CounterOps>(counter: *mut sys::fid_cntr, threshold: u64, timeout: c_int) -> c_int {
        let (state, lower) = resolve::<S>(counter)?;
        state.wait(lower, threshold, Deadline::after(timeout))
    }
}
