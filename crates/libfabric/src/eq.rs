//! Event queues. The application's is a wrapper around the core's.

use std::collections::VecDeque;
use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;

use libfabric_sys as sys;

use crate::argument;
use crate::deadline::Deadline;
use crate::entry::guard;
use crate::entry_points;
use crate::error::{Errno, Result};
use crate::event::{Event, Failure};
use crate::fid::{self, Exported, FidOps};
use crate::library::API_1_5;
use crate::object::{Fabric, Object, class};
use crate::table::{self, call};
use crate::wait::clear_errno;

pub type Eq = Object<sys::fid_eq>;

/// The most connection data that we read from a core, whatever it could carry.
pub const MAX_CM_DATA: usize = 1024;

/// Room for any event, aligned as providers expect.
type EventBuffer = MaybeUninit<[u64; (size_of::<sys::fi_eq_cm_entry>() + MAX_CM_DATA) / 8]>;

class!(fid_eq, Option<RawFd>, EqTables { ops: fi_ops_eq });

/// The arguments of `fi_eq_open`.
pub struct EqRequest {
    attr: sys::fi_eq_attr,
    context: *mut c_void,
}

// SAFETY: the pointers are only passed on. The application keeps a wait set open for its queue.
unsafe impl Send for EqRequest {}
// SAFETY: the same reasons hold.
unsafe impl Sync for EqRequest {}

impl EqRequest {
    /// Whatever `attr` asks for, [`Eq::notify`] works, and an unspecified wait object is a descriptor.
    pub(crate) fn new(mut attr: sys::fi_eq_attr, context: *mut c_void) -> Self {
        attr.flags |= u64::from(sys::FI_WRITE);
        if attr.wait_obj == sys::FI_WAIT_UNSPEC {
            attr.wait_obj = sys::FI_WAIT_FD;
        }
        Self { attr, context }
    }

    pub fn open_in(&self, fabric: &Arc<Fabric>) -> Result<Eq> {
        let mut attr = self.attr;
        // SAFETY: the fabric is open, and so is any wait set that the attributes name.
        let mut queue = unsafe {
            Eq::open(Some(fabric.clone()), None, |out| {
                call!(fabric.tables.ops, eq_open(fabric.as_ptr(), &mut attr, out, self.context))
            })
        }?;
        queue.extra = queue.query_wait_fd(self.attr.wait_obj);
        Ok(queue)
    }

    pub fn has_wait_object(&self) -> bool {
        self.attr.wait_obj != sys::FI_WAIT_NONE
    }

    pub fn has_wait_fd(&self) -> bool {
        self.attr.wait_obj == sys::FI_WAIT_FD
    }
}

impl Eq {
    /// Opens a queue with a descriptor to poll.
    pub fn pollable(fabric: &Arc<Fabric>) -> Result<Self> {
        let attr = sys::fi_eq_attr { wait_obj: sys::FI_WAIT_FD, ..Default::default() };
        EqRequest { attr, context: std::ptr::null_mut() }.open_in(fabric)
    }

    pub fn wait_fd(&self) -> Result<BorrowedFd<'_>> {
        self.borrow_fd(self.extra).ok_or(Errno::OTHER)
    }

    /// Drives the provider's connection work, and takes the next event or error.
    pub fn next(&self) -> Result<Option<Event>> {
        let mut buffer = EventBuffer::uninit();
        let start = buffer.as_mut_ptr().cast();
        let mut kind = 0;
        clear_errno();
        // SAFETY: the queue is open, and each result is parsed as soon as it is read.
        unsafe {
            let room = size_of::<EventBuffer>();
            match call!(self.tables.ops, read(self.as_ptr(), &mut kind, start, room, 0)) {
                Ok(len) => Event::parse(kind, argument::bytes(start, len)?).map(Some),
                Err(Errno::AGAIN) => Ok(None),
                Err(Errno::AVAIL) => {
                    let mut entry = sys::fi_eq_err_entry::default();
                    call!(self.tables.ops, readerr(self.as_ptr(), &mut entry, 0))?;
                    Ok(Some(Event::Failed(Failure::parse(&entry))))
                }
                Err(errno) => Err(errno),
            }
        }
    }

    /// Sleeps until there is something for [`next`](Self::next), or until `deadline`.
    pub fn wait(&self, deadline: Deadline) -> Result<()> {
        let mut buffer = EventBuffer::uninit();
        let (start, room) = (buffer.as_mut_ptr().cast(), size_of::<EventBuffer>());
        let timeout = deadline.as_timeout();
        clear_errno();
        // SAFETY: the queue is open, and a peek takes nothing.
        let peeked = unsafe {
            let flags = sys::FI_PEEK.into();
            call!(self.tables.ops, sread(self.as_ptr(), &mut 0, start, room, timeout, flags))
        };
        match peeked {
            Ok(_) | Err(Errno::AVAIL | Errno::AGAIN | Errno::TIMEDOUT) => Ok(()),
            Err(errno) => Err(errno),
        }
    }

    /// Adds an event of `kind` that concerns no object.
    pub fn notify(&self, kind: u32) -> Result<()> {
        let entry = sys::fi_eq_entry::default();
        let (start, len) = ((&raw const entry).cast(), size_of_val(&entry));
        // SAFETY: the queue is open, and copies the entry.
        unsafe { call!(self.tables.ops, write(self.as_ptr(), kind, start, len, 0)) }.map(drop)
    }
}

/// The events that wait for the application.
pub struct Unread {
    pub events: VecDeque<Event>,
    /// The error data that the application may be reading.
    error_data: Vec<u8>,
    api_version: u32,
}

impl Unread {
    pub fn new(api_version: u32) -> Self {
        Self { events: VecDeque::new(), error_data: Vec::new(), api_version }
    }

    /// Copies out the first event, and removes it unless `flags` ask only for a peek.
    fn take(
        &mut self,
        flags: u64,
        copy_out: impl FnOnce(&Event, &mut Vec<u8>) -> Result<usize>,
    ) -> Result<usize> {
        let len = copy_out(self.events.front().ok_or(Errno::AGAIN)?, &mut self.error_data)?;
        if flags & u64::from(sys::FI_PEEK) == 0
            && let Some(event) = self.events.pop_front()
        {
            event.hand_over();
        }
        Ok(len)
    }
}

/// The calls on an event queue.
pub trait EqOps: FidOps<Class = sys::fid_eq> {
    /// Any kind of read. It looks for events, and then lets `take` have the first.
    fn read(&self, take: impl FnOnce(&mut Unread) -> Result<usize>) -> Result<usize>;

    /// Follows an `fi_eq_read` that found nothing.
    fn found_nothing(&self);

    /// Sleeps until there may be an event, or until `deadline`.
    fn wait(&self, deadline: Deadline) -> Result<()>;

    /// `fi_eq_write`.
    fn write(&self, event: Event);
}

/// Gives the application a queue in front of `lower`.
pub fn export<S: EqOps>(lower: Arc<Eq>, state: Arc<S>) -> Exported<sys::fid_eq> {
    let ops = table::intern(sys::fi_ops_eq {
        size: size_of::<sys::fi_ops_eq>(),
        read: Some(read::<S>),
        readerr: Some(readerr::<S>),
        write: Some(write::<S>),
        sread: Some(sread::<S>),
        strerror: Some(strerror::<S>),
    });
    let context = std::ptr::with_exposed_provenance_mut(lower.context());
    fid::wrap(sys::fid_eq { fid: fid::new_fid(sys::FI_CLASS_EQ, context), ops }, lower, |_| state)
}

entry_points! {
    fn read<S: EqOps>(
        queue: *mut sys::fid_eq, kind: *mut u32, buffer: *mut c_void, len: usize, flags: u64,
    ) -> isize {
        let (state, _) = fid::resolve::<Eq, S>(queue)?;
        let result =
            state.read(|unread| unread.take(flags, |event, _| event.copy_out(kind, buffer, len)));
        if result == Err(Errno::AGAIN) {
            state.found_nothing();
        }
        result
    }

    fn sread<S: EqOps>(
        queue: *mut sys::fid_eq, kind: *mut u32, buffer: *mut c_void, len: usize, timeout: c_int,
        flags: u64,
    ) -> isize {
        let (state, _) = fid::resolve::<Eq, S>(queue)?;
        let deadline = Deadline::after(timeout);
        loop {
            let result = state
                .read(|unread| unread.take(flags, |event, _| event.copy_out(kind, buffer, len)));
            if result != Err(Errno::AGAIN) || deadline.has_passed() {
                return result;
            }
            state.wait(deadline)?;
        }
    }

    fn readerr<S: EqOps>(
        queue: *mut sys::fid_eq, entry: *mut sys::fi_eq_err_entry, flags: u64,
    ) -> isize {
        let (state, _) = fid::resolve::<Eq, S>(queue)?;
        let entry = entry.as_mut().ok_or(Errno::INVAL)?;
        state.read(|unread| {
            let may_name_buffer = unread.api_version >= API_1_5;
            unread.take(flags, |event, error_data| {
                let Event::Failed(failure) = event else { return Err(Errno::AGAIN) };
                failure.copy_out(entry, may_name_buffer, error_data);
                Ok(size_of_val(entry))
            })
        })
    }

    fn write<S: EqOps>(
        queue: *mut sys::fid_eq, kind: u32, buffer: *const c_void, len: usize, _flags: u64,
    ) -> isize {
        let bytes = argument::bytes(buffer, len)?.to_vec();
        fid::resolve::<Eq, S>(queue)?.0.write(Event::Other { kind, subject: None, bytes });
        Ok(len)
    }
}

unsafe extern "C" fn strerror<S: EqOps>(
    queue: *mut sys::fid_eq,
    errno: c_int,
    data: *const c_void,
    buffer: *mut c_char,
    len: usize,
) -> *const c_char {
    let mut value = c"unknown error".as_ptr();
    // SAFETY: these are the arguments of `fi_eq_strerror`, which the lower queue takes unchanged.
    guard(|| unsafe {
        let (_, lower) = fid::resolve::<Eq, S>(queue)?;
        let strerror = table::entry(lower.tables.ops, |ops| &ops.strerror).ok_or(Errno::NOSYS)?;
        value = strerror(lower.as_ptr(), errno, data, buffer, len);
        Ok(())
    });
    value
}
