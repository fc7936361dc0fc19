//! Completion queues.

use std::cell::Cell;
use std::ffi::{c_char, c_int, c_void};
use std::marker::PhantomData;
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr;
use std::sync::Arc;

use libfabric_sys as sys;

use crate::deadline::Deadline;
use crate::entry::guard;
use crate::entry_points;
use crate::error::{Errno, Result};
use crate::fid::{self, Exported, FidOps};
use crate::object::{Domain, Handle, Id, Object, class};
use crate::table::{self, call};
use crate::wait::Waitable;
use crate::wait_set::{self, WaitSet};

pub type Cq = Object<sys::fid_cq>;

class!(fid_cq, CqDetails, CqTables { ops: fi_ops_cq });

/// How a queue was opened.
pub struct CqDetails {
    attr: sys::fi_cq_attr,
    fd: Option<RawFd>,
    wait_set: Option<Arc<WaitSet>>,
}

// SAFETY: its one pointer is to a wait set, and is never followed.
unsafe impl Send for CqDetails {}
// SAFETY: the same reason holds.
unsafe impl Sync for CqDetails {}

/// The arguments of `fi_cq_open`.
pub struct CqRequest<'a> {
    pub(crate) attr: &'a mut sys::fi_cq_attr,
    pub(crate) context: *mut c_void,
}

impl CqRequest<'_> {
    pub fn open_in(self, domain: &Arc<Domain>) -> Result<Cq> {
        let parent = domain.get()?;
        let attr = *self.attr;
        let details = CqDetails { attr, fd: None, wait_set: None };
        // SAFETY: the domain is open, and the context is what the attributes call for.
        let (mut queue, wait_set) = unsafe {
            wait_set::open_with_set(attr.wait_obj, attr.wait_set, || {
                Cq::open(Some(domain.clone()), details, |out| {
                    call!(parent.tables.ops, cq_open(parent.as_ptr(), self.attr, out, self.context))
                })
            })
        }?;
        queue.extra.fd = queue.query_wait_fd(attr.wait_obj);
        queue.extra.wait_set = wait_set;
        Ok(queue)
    }

    /// Opens the queue of an rxm endpoint, and keeps rxm from adding to any [`WaitSet`]. rxm does so
    /// only if its attributes still ask for a descriptor afterwards (`rxm_ep_msg_cq_open`).
    pub fn open_for_rxm(self, domain: &Arc<Domain>) -> Result<Cq> {
        let queue = CqRequest { attr: self.attr, context: self.context }.open_in(domain)?;
        self.attr.wait_obj = sys::FI_WAIT_UNSPEC;
        Ok(queue)
    }
}

impl Waitable for sys::fid_cq {
    fn can_block(queue: &Cq) -> bool {
        queue.extra.attr.wait_obj != sys::FI_WAIT_NONE
    }

    fn wait_fd(queue: &Cq) -> Option<BorrowedFd<'_>> {
        queue.borrow_fd(queue.extra.fd)
    }

    fn wait_set(queue: &Cq) -> Option<&Arc<WaitSet>> {
        queue.extra.wait_set.as_ref()
    }

    fn open_like(queue: &Cq, domain: &Arc<Domain>) -> Result<Cq> {
        let mut attr = queue.extra.attr;
        if attr.flags & !u64::from(sys::FI_AFFINITY) != 0 || attr.wait_obj == sys::FI_WAIT_SET {
            return Err(Errno::NOSYS);
        }
        CqRequest { attr: &mut attr, context: ptr::null_mut() }.open_in(domain)
    }

    fn progress(queue: &Cq) {
        // SAFETY: the queue is open, and a read of no entries needs no buffer.
        let _ = unsafe { call!(queue.tables.ops, read(queue.as_ptr(), ptr::null_mut(), 0)) };
    }

    fn wake(queue: &Cq) {
        if Self::can_block(queue) {
            let _ = queue.signal();
        }
    }
}

/// Which of a queue's calls go to its [`CqOps`].
#[derive(Clone, Copy, PartialEq)]
pub enum Intercept {
    Errors,
    /// As `Errors`, and `fi_cq_read` finds nothing without asking the provider.
    ErrorsWhileEmpty,
    All,
}

impl Cq {
    /// `fi_cq_signal`.
    pub fn signal(&self) -> Result<()> {
        // SAFETY: the queue is open.
        unsafe { call!(self.tables.ops, signal(self.as_ptr())) }.map(drop)
    }

    /// Lets the provider do its work once, and reaches no hook. Its `fi_cq_read` would, because that
    /// calls `fi_cq_readfrom` through the queue's table (`ofi_cq_read`).
    pub fn progress_unhooked(&self) {
        let (no_buffer, no_sources) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the queue is open, and a read of no entries needs no buffers.
        let _ =
            unsafe { call!(self.tables.ops, readfrom(self.as_ptr(), no_buffer, 0, no_sources)) };
    }

    pub(crate) fn has_data_entries(&self) -> bool {
        self.extra.attr.format == sys::FI_CQ_FORMAT_DATA
    }

    /// # Safety
    /// `buffer` has room for `count` entries of the queue's format.
    pub(crate) unsafe fn read_into(&self, buffer: *mut c_void, count: usize) -> Result<usize> {
        Read { queue: self, buffer, count, sources: None, condition: ptr::null() }.pass_to_own()
    }

    /// Chooses which of the application's calls go to `S`, with which the queue is exported.
    pub fn intercept<S: CqOps>(&self, calls: Intercept) {
        // SAFETY: the queue is open, and interned tables last for ever.
        unsafe {
            let errors = sys::fi_ops_cq {
                readerr: Some(readerr::<S>),
                strerror: Some(strerror::<S>),
                ..table::copy(self.tables.ops)
            };
            let mut ops = match calls {
                Intercept::Errors => errors,
                Intercept::ErrorsWhileEmpty => {
                    sys::fi_ops_cq { read: Some(read_nothing), ..errors }
                }
                Intercept::All => sys::fi_ops_cq {
                    read: Some(read::<S>),
                    readfrom: Some(readfrom::<S>),
                    sread: Some(sread::<S>),
                    sreadfrom: Some(sreadfrom::<S>),
                    signal: Some(signal::<S>),
                    ..errors
                },
            };
            // libfabric's common code would follow the null pointer (`ofi_cq_sreadfrom`).
            if !self.has_wait_object() {
                let sys::fi_ops_cq { sread, sreadfrom, signal, .. } = table::refusing();
                ops = sys::fi_ops_cq { sread, sreadfrom, signal, ..ops };
            }
            table::install(&raw mut (*self.as_ptr()).ops, table::intern(ops));
        }
    }
}

/// The calls on a queue, while [`Cq::intercept`] sends them here.
pub trait CqOps: FidOps<Class = sys::fid_cq> {
    /// `fi_cq_read` and `fi_cq_readfrom`.
    fn read(&self, lower: &Cq, read: &Read<'_>) -> Result<usize>;

    /// `fi_cq_sread` and `fi_cq_sreadfrom`.
    fn read_blocking(&self, lower: &Cq, read: &Read<'_>, deadline: Deadline) -> Result<usize>;

    /// `fi_cq_readerr`.
    fn read_error(&self, lower: &Cq, read: &ReadError<'_>) -> Result<usize>;

    /// `fi_cq_signal`.
    fn signal(&self, lower: &Cq) -> Result<()>;

    /// Whether `fi_cq_strerror` can go to the lower queue.
    fn can_explain_errors(self: &Arc<Self>) -> bool;
}

/// Gives the application the lower provider's own queue.
pub fn export(
    lower: Arc<Handle<sys::fid_cq>>,
    state: Arc<impl CqOps>,
) -> Result<Exported<sys::fid_cq>> {
    fid::patch(lower, state, |_| {})
}

thread_local! {
    /// The application's queue, while this thread is inside the provider's read of it. libfabric's
    /// `ofi_cq_read` calls `fi_cq_readfrom` through the queue's table, which is ours.
    static READING: Cell<*const Cq> = const { Cell::new(ptr::null()) };
}

/// The arguments of the application's read.
pub struct Read<'a> {
    pub(crate) queue: &'a Cq,
    pub(crate) buffer: *mut c_void,
    pub(crate) count: usize,
    sources: Option<*mut sys::fi_addr_t>,
    condition: *const c_void,
}

impl Read<'_> {
    /// Whether it takes no entry. Such a read only learns whether there is anything to read.
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// Reads from the application's queue or from one like it, without blocking.
    #[inline(always)]
    pub fn from(&self, queue: &Cq) -> Result<usize> {
        if ptr::eq(queue, self.queue) {
            return self.pass_to_own();
        }
        if queue.extra.attr.format != self.queue.extra.attr.format {
            return Err(Errno::INVAL);
        }
        self.pass_to(queue)
    }

    #[inline(always)]
    fn pass_to_own(&self) -> Result<usize> {
        let outer = READING.replace(self.queue);
        let result = self.pass_to(self.queue);
        READING.set(outer);
        result
    }

    #[inline(always)]
    fn pass_to(&self, queue: &Cq) -> Result<usize> {
        let Self { buffer, count, .. } = *self;
        // SAFETY: the queue is open, and its entries have the size that the application expects.
        unsafe {
            match self.sources {
                None => call!(queue.tables.ops, read(queue.as_ptr(), buffer, count)),
                Some(sources) => {
                    call!(queue.tables.ops, readfrom(queue.as_ptr(), buffer, count, sources))
                }
            }
        }
    }

    /// Makes the provider's own blocking read of the application's queue.
    pub fn block(&self, deadline: Deadline) -> Result<usize> {
        let Self { queue, buffer, count, condition, .. } = *self;
        let (ops, queue) = (queue.tables.ops, queue.as_ptr());
        let timeout = deadline.as_timeout();
        // SAFETY: the application's arguments pass to the call that they were meant for.
        unsafe {
            match self.sources {
                None => call!(ops, sread(queue, buffer, count, condition, timeout)),
                Some(sources) => {
                    call!(ops, sreadfrom(queue, buffer, count, sources, condition, timeout))
                }
            }
        }
    }
}

/// The arguments of the application's `fi_cq_readerr`.
pub struct ReadError<'a> {
    pub(crate) entry: *mut sys::fi_cq_err_entry,
    flags: u64,
    _call: PhantomData<&'a Cq>,
}

impl ReadError<'_> {
    pub fn from(&self, queue: &Cq) -> Result<usize> {
        // SAFETY: the queue is open, and every queue has the same error entry.
        unsafe { call!(queue.tables.ops, readerr(queue.as_ptr(), self.entry, self.flags)) }
    }

    /// The context of the entry that was just read, unless it has none.
    pub fn context(&self) -> Option<Id> {
        // SAFETY: the entry is the application's, and this is its first field in every release.
        let context = unsafe { (*self.entry).op_context };
        (!context.is_null()).then(|| Id::of(context))
    }
}

/// # Safety
/// The arguments are those of `fi_cq_readfrom` or of a call like it.
#[inline(always)]
unsafe fn dispatch<S: CqOps>(
    queue: *mut sys::fid_cq,
    (buffer, count): (*mut c_void, usize),
    sources: Option<*mut sys::fi_addr_t>,
    blocking: Option<(*const c_void, c_int)>,
) -> Result<usize> {
    let condition = blocking.map_or(ptr::null(), |(condition, _)| condition);
    let read_of = |queue| Read { queue, buffer, count, sources, condition };
    // SAFETY: `Read::from` borrows the queue for as long as `READING` names it.
    if let Some(lower) = unsafe { READING.get().as_ref() }
        && lower.as_ptr() == queue
    {
        return read_of(lower).pass_to(lower);
    }
    // SAFETY: the application is in a call on the queue.
    let (state, lower) = unsafe { fid::resolve::<Handle<sys::fid_cq>, S>(queue) }?;
    match blocking {
        None => state.read(lower, &read_of(lower)),
        Some((_, timeout)) => state.read_blocking(lower, &read_of(lower), Deadline::after(timeout)),
    }
}

entry_points! {
    fn read<S: CqOps>(queue: *mut sys::fid_cq, buffer: *mut c_void, count: usize) -> isize {
        dispatch::<S>(queue, (buffer, count), None, None)
    }

    fn readfrom<S: CqOps>(
        queue: *mut sys::fid_cq, buffer: *mut c_void, count: usize, sources: *mut sys::fi_addr_t,
    ) -> isize {
        dispatch::<S>(queue, (buffer, count), Some(sources), None)
    }

    fn sread<S: CqOps>(
        queue: *mut sys::fid_cq, buffer: *mut c_void, count: usize, condition: *const c_void,
        timeout: c_int,
    ) -> isize {
        dispatch::<S>(queue, (buffer, count), None, Some((condition, timeout)))
    }

    fn sreadfrom<S: CqOps>(
        queue: *mut sys::fid_cq, buffer: *mut c_void, count: usize, sources: *mut sys::fi_addr_t,
        condition: *const c_void, timeout: c_int,
    ) -> isize {
        dispatch::<S>(queue, (buffer, count), Some(sources), Some((condition, timeout)))
    }

    fn readerr<S: CqOps>(
        queue: *mut sys::fid_cq, entry: *mut sys::fi_cq_err_entry, flags: u64,
    ) -> isize {
        let (state, lower) = fid::resolve::<Handle<sys::fid_cq>, S>(queue)?;
        if entry.is_null() {
            return Err(Errno::INVAL);
        }
        state.read_error(lower, &ReadError { entry, flags, _call: PhantomData })
    }

    fn signal<S: CqOps>(queue: *mut sys::fid_cq) -> c_int {
        let (state, lower) = fid::resolve::<Handle<sys::fid_cq>, S>(queue)?;
        state.signal(lower)
    }

    fn read_nothing(_queue: *mut sys::fid_cq, _buffer: *mut c_void, _count: usize) -> isize {
        Err::<usize, _>(Errno::AGAIN)
    }
}

unsafe extern "C" fn strerror<S: CqOps>(
    queue: *mut sys::fid_cq,
    errno: c_int,
    data: *const c_void,
    buffer: *mut c_char,
    len: usize,
) -> *const c_char {
    let mut value = c"unknown error".as_ptr();
    // SAFETY: these are the arguments of `fi_cq_strerror`, which the lower queue takes unchanged.
    guard(|| unsafe {
        let (state, lower) = fid::resolve::<Handle<sys::fid_cq>, S>(queue)?;
        if state.can_explain_errors()
            && let Some(strerror) = table::entry(lower.tables.ops, |ops| &ops.strerror)
        {
            value = strerror(queue, errno, data, buffer, len);
        } else if !buffer.is_null() {
            libc::snprintf(buffer, len, c"%s".as_ptr(), value);
        }
        Ok(())
    });
    value
}
