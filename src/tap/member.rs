//! One completion queue or counter of a lower provider, with its own table.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::ptr;

use crate::abi::object::Id;
use crate::abi::table::{self, call};
use crate::abi::{Errno, Result, lower, sys};
use crate::domain::Lower;
use crate::report;

/// What it was opened with.
#[derive(Clone, Copy)]
pub enum Attr {
    Queue(sys::fi_cq_attr),
    Counter(sys::fi_cntr_attr),
}

// SAFETY: its one pointer is to a wait set, and is never followed.
unsafe impl Send for Attr {}
// SAFETY: as above.
unsafe impl Sync for Attr {}

impl Attr {
    /// Opens another like it in `domain`.
    ///
    /// # Safety
    /// `domain` stays open for as long as the result.
    pub(super) unsafe fn open(mut self, domain: &Lower) -> Result<lower::Owned<sys::fid>> {
        let (ops, domain, context) = (&domain.ops, domain.id.as_fid().cast(), ptr::null_mut());
        let (flags, wait) = match self {
            Self::Queue(attr) => (attr.flags & !u64::from(sys::FI_AFFINITY), attr.wait_obj),
            Self::Counter(attr) => (attr.flags, attr.wait_obj),
        };
        // Flags would call for a context, and a wait set reads its members under a lock of its own.
        if flags != 0 || wait == sys::FI_WAIT_SET {
            let why = "FI_EP_MSG endpoints of several auth_keys can't use a queue or counter that \
                       has a wait set or flags; open it with FI_WAIT_FD, or a domain for each key";
            return Err(report::error(Errno::NOSYS, why));
        }
        // SAFETY: the caller's promise.
        lower::Owned::open(None, |out: *mut *mut sys::fid| unsafe {
            match &mut self {
                Self::Queue(attr) => call!(ops.cq_open, domain, attr, out.cast(), context),
                Self::Counter(attr) => call!(ops.cntr_open, domain, attr, out.cast(), context),
            }
        })
    }
}

enum Table {
    Queue(sys::fi_ops_cq),
    Counter(sys::fi_ops_cntr),
}

pub struct Member {
    id: Id,
    table: Table,
    pub can_block: bool,
    /// Its wait object, if that is one descriptor.
    pub fd: Option<RawFd>,
}

impl Member {
    /// # Safety
    /// `object` is open, has these attributes, and has not been patched.
    pub unsafe fn new(object: *mut sys::fid, attr: &Attr) -> Self {
        // SAFETY: the caller's promise, and each command gets the type that it takes.
        unsafe {
            let (table, mut wait) = match attr {
                Attr::Queue(attr) => {
                    (Table::Queue(table::copy((*object.cast::<sys::fid_cq>()).ops)), attr.wait_obj)
                }
                Attr::Counter(attr) => {
                    let ops = table::copy((*object.cast::<sys::fid_cntr>()).ops);
                    (Table::Counter(ops), attr.wait_obj)
                }
            };
            let control = table::copy((*object).ops).control;
            let (can_block, mut fd) = (wait != sys::FI_WAIT_NONE, -1);
            if wait == sys::FI_WAIT_UNSPEC {
                let _ = call!(control, object, sys::FI_GETWAITOBJ as c_int, (&raw mut wait).cast());
            }
            if wait == sys::FI_WAIT_FD {
                let _ = call!(control, object, sys::FI_GETWAIT as c_int, (&raw mut fd).cast());
            }
            Self { id: Id::of(object), table, can_block, fd: (fd >= 0).then_some(fd) }
        }
    }

    pub fn fid(&self) -> *mut sys::fid {
        self.id.as_fid()
    }

    #[inline]
    pub fn queue(&self) -> Result<(&sys::fi_ops_cq, *mut sys::fid_cq)> {
        match &self.table {
            Table::Queue(ops) => Ok((ops, self.fid().cast())),
            Table::Counter(_) => Err(Errno::INVAL),
        }
    }

    pub fn counter(&self) -> Result<Counter<'_>> {
        match &self.table {
            Table::Counter(ops) => Ok(Counter { ops, object: self.fid().cast() }),
            Table::Queue(_) => Err(Errno::INVAL),
        }
    }

    /// Wakes a thread that is blocked in a queue's own read.
    ///
    /// # Safety
    /// It is open.
    pub unsafe fn signal(&self) {
        if let (Ok((ops, queue)), true) = (self.queue(), self.can_block) {
            // SAFETY: the caller's promise.
            let _ = unsafe { call!(ops.signal, queue) };
        }
    }
}

/// A counter's successes and errors.
pub type Counts = (u64, u64);

pub struct Counter<'a> {
    pub ops: &'a sys::fi_ops_cntr,
    pub object: *mut sys::fid_cntr,
}

impl Counter<'_> {
    /// # Safety
    /// It is open.
    pub unsafe fn read(&self) -> Counts {
        // SAFETY: the caller's promise.
        let [done, failed] = [self.ops.read, self.ops.readerr]
            .map(|read| read.map_or(0, |read| unsafe { read(self.object) }));
        (done, failed)
    }

    /// # Safety
    /// It is open.
    pub unsafe fn add(&self, (done, failed): Counts) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            call!(self.ops.add, self.object, done)?;
            call!(self.ops.adderr, self.object, failed).map(drop)
        }
    }
}
