//! Event and completion queues of the lower providers.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Arc;

use super::{Domain, Fabric, Owned};
use crate::abi::table::{self, call};
use crate::abi::{Errno, Event, Failure, Result, sys};

pub type EventQueue = Owned<sys::fid_eq>;
pub type CompletionQueue = Owned<sys::fid_cq>;

/// The most connection data that we read from a core, whatever it could carry.
pub const MAX_CM_DATA: usize = 1024;

/// Room for any event, aligned as providers expect.
type EventBuffer = [u64; (size_of::<sys::fi_eq_cm_entry>() + MAX_CM_DATA) / 8];

/// When a peer hangs up, tcp 1.17 reports whatever `errno` held. If that is `EAGAIN`, it keeps the
/// dead socket and spins.
fn clear_errno() {
    // SAFETY: this is the calling thread's own `errno`.
    unsafe { *libc::__errno_location() = 0 };
}

impl EventQueue {
    /// # Safety
    /// `attr.wait_set` is an open wait set, if `attr` asks for one.
    pub unsafe fn with_attr(
        fabric: &Arc<Fabric>,
        mut attr: sys::fi_eq_attr,
        context: *mut c_void,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        Self::open(Some(fabric.clone()), |out| unsafe {
            call!(fabric.ops().eq_open, fabric.as_ptr(), &mut attr, out, context)
        })
    }

    /// A queue with a descriptor to poll.
    pub fn pollable(fabric: &Arc<Fabric>) -> Result<Self> {
        let attr = sys::fi_eq_attr { wait_obj: sys::FI_WAIT_FD, ..Default::default() };
        // SAFETY: it asks for no wait set.
        unsafe { Self::with_attr(fabric, attr, ptr::null_mut()) }
    }

    pub fn ops(&self) -> sys::fi_ops_eq {
        // SAFETY: the queue is open.
        unsafe { table::copy((*self.as_ptr()).ops) }
    }

    /// Drives the provider's connection work, and takes the next event or error.
    pub fn next(&self) -> Result<Option<Event>> {
        let mut buffer = std::mem::MaybeUninit::<EventBuffer>::uninit();
        let (ops, start, mut kind) = (self.ops(), buffer.as_mut_ptr(), 0);
        clear_errno();
        // SAFETY: the queue is open, and each result is parsed as soon as it is read.
        unsafe {
            match call!(
                ops.read,
                self.as_ptr(),
                &mut kind,
                start.cast(),
                size_of::<EventBuffer>(),
                0
            ) {
                Ok(len) => Event::parse(kind, crate::abi::bytes(start, len)?).map(Some),
                Err(Errno::AGAIN) => Ok(None),
                Err(Errno::AVAIL) => {
                    let mut entry = sys::fi_eq_err_entry::default();
                    call!(ops.readerr, self.as_ptr(), &mut entry, 0)?;
                    Ok(Some(Event::Failed(Failure::parse(&entry))))
                }
                Err(errno) => Err(errno),
            }
        }
    }

    /// Sleeps until there is something for [`next`](Self::next), for at most `timeout` ms.
    pub fn wait(&self, timeout: c_int) -> Result<()> {
        let mut buffer = std::mem::MaybeUninit::<EventBuffer>::uninit();
        let (start, len, peek) =
            (buffer.as_mut_ptr().cast(), size_of::<EventBuffer>(), sys::FI_PEEK.into());
        clear_errno();
        // SAFETY: the queue is open, and a peek takes nothing.
        match unsafe { call!(self.ops().sread, self.as_ptr(), &mut 0, start, len, timeout, peek) } {
            Ok(_) | Err(Errno::AVAIL | Errno::AGAIN | Errno::TIMEDOUT) => Ok(()),
            Err(errno) => Err(errno),
        }
    }

    /// Adds an event of `kind` that concerns no object. The queue must allow `FI_WRITE`.
    pub fn notify(&self, kind: u32) -> Result<()> {
        let entry = sys::fi_eq_entry::default();
        // SAFETY: the queue is open, and copies the entry.
        unsafe {
            call!(
                self.ops().write,
                self.as_ptr(),
                kind,
                (&raw const entry).cast(),
                size_of_val(&entry),
                0
            )
        }
        .map(drop)
    }
}

impl CompletionQueue {
    /// A queue of `size` entries, with a descriptor to poll.
    pub fn pollable(domain: &Arc<Domain>, size: usize) -> Result<Self> {
        let mut attr = sys::fi_cq_attr {
            size,
            format: sys::FI_CQ_FORMAT_MSG,
            wait_obj: sys::FI_WAIT_FD,
            ..Default::default()
        };
        // SAFETY: the domain is open.
        Self::open(Some(domain.clone()), |out| unsafe {
            call!(domain.ops().cq_open, domain.as_ptr(), &mut attr, out, ptr::null_mut())
        })
    }

    /// Takes the next completion: its context's address, and the length received or the error.
    pub fn next(&self) -> Result<Option<(usize, Result<usize>)>> {
        let mut entry = sys::fi_cq_msg_entry::default();
        clear_errno();
        // SAFETY: the queue is open, and has this format.
        unsafe {
            let ops = table::copy((*self.as_ptr()).ops);
            match call!(ops.read, self.as_ptr(), (&raw mut entry).cast(), 1) {
                Ok(0) | Err(Errno::AGAIN) => Ok(None),
                Ok(_) => Ok(Some((entry.op_context.addr(), Ok(entry.len)))),
                Err(Errno::AVAIL) => {
                    // The error entry grows from release to release.
                    let mut roomy = [sys::fi_cq_err_entry::default(); 2];
                    call!(ops.readerr, self.as_ptr(), roomy.as_mut_ptr(), 0)?;
                    Ok(Some((roomy[0].op_context.addr(), Err(Errno(roomy[0].err)))))
                }
                Err(errno) => Err(errno),
            }
        }
    }
}
