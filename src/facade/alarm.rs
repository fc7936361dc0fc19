//! Reports a denial through one of rxm's completion queues: its next read fails with `FI_EACCES`.
//!
//! It is not an error entry, because no operation was posted, and MPI libraries follow an entry's
//! context without checking it.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex};

use crate::abi::object::{self, Id, Object};
use crate::abi::table::{Swap, call};
use crate::abi::{Errno, Result, guard_count, lock, sys};

/// The state of a completion queue of rxm's.
pub struct Alarmed(pub Arc<Alarm>);

pub struct Alarm {
    queue: Id,
    can_block: bool,
    swap: Swap,
    ops: sys::fi_ops_cq,
    /// The swap is engaged exactly while this is set.
    raised: Mutex<bool>,
}

impl Alarmed {
    /// # Safety
    /// `queue` is open, and will be given this state.
    pub unsafe fn new(queue: *mut sys::fid_cq, can_block: bool) -> Self {
        // SAFETY: the caller's promise.
        let (swap, ops) = unsafe {
            Swap::new(&raw mut (*queue).ops, |ops| {
                ops.read = Some(read);
                ops.readfrom = Some(readfrom);
                ops.sread = Some(sread);
                ops.sreadfrom = Some(sreadfrom);
            })
        };
        Self(Arc::new(Alarm {
            queue: Id::of(queue),
            can_block,
            swap,
            ops,
            raised: Mutex::new(false),
        }))
    }
}

impl Object for Alarmed {}

impl Alarm {
    /// # Safety
    /// The queue is open.
    pub unsafe fn raise(&self) {
        let mut raised = lock(&self.raised);
        *raised = true;
        self.swap.engage();
        if self.can_block {
            // SAFETY: the caller's promise. It wakes a thread that is blocked in rxm's own read.
            let _ = unsafe { call!(self.ops.signal, self.queue.as_fid().cast()) };
        }
    }

    /// Fails once if it is raised. A read of no entries, as a poll set makes, only learns that
    /// there is something to read.
    fn check(
        &self,
        count: usize,
        read_below: impl FnOnce(&sys::fi_ops_cq) -> Result<usize>,
    ) -> Result<usize> {
        let mut raised = lock(&self.raised);
        match (*raised, count) {
            (true, 0) => Ok(0),
            (true, _) => {
                *raised = false;
                self.swap.release();
                Err(Errno::ACCES)
            }
            (false, _) => {
                drop(raised);
                read_below(&self.ops)
            }
        }
    }
}

macro_rules! checked_reads {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {$(
        unsafe extern "C" fn $name(queue: *mut sys::fid_cq, buffer: *mut c_void, count: usize $(, $argument: $type)*) -> isize {
            // SAFETY: the arguments pass unchanged to rxm's own call.
            guard_count(|| unsafe {
                object::state::<Alarmed>(queue)?.0.check(count, |ops| call!(ops.$name, queue, buffer, count $(, $argument)*))
            })
        }
    )*};
}

checked_reads! {
    read();
    readfrom(sources: *mut sys::fi_addr_t);
    sread(condition: *const c_void, timeout: c_int);
    sreadfrom(sources: *mut sys::fi_addr_t, condition: *const c_void, timeout: c_int);
}
