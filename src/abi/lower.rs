//! Objects of the lower providers that we open for ourselves. Each closes when dropped, and keeps
//! its parents open until then.

mod endpoint;
mod queue;

use std::any::Any;
use std::ffi::{CStr, c_int, c_void};
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

pub use self::endpoint::{Endpoint, Passive, Region};
pub use self::queue::{CompletionQueue, EventQueue, MAX_CM_DATA};
use super::library::library;
use super::object::Id;
use super::table::{self, call};
use super::{Errno, Info, Result, Status, sys};

pub type Fabric = Owned<sys::fid_fabric>;
pub type Domain = Owned<sys::fid_domain>;

/// An open object of a type that begins with a `fid`.
pub struct Owned<T> {
    object: NonNull<T>,
    _parent: Option<Arc<dyn Any + Send + Sync>>,
}

// SAFETY: libfabric's control calls are thread-safe. The quarantine is `FI_THREAD_SAFE`, and data
// calls in a compartment are the application's own.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// Takes the object that `open` stores.
    pub fn open(
        parent: Option<Arc<dyn Any + Send + Sync>>,
        open: impl FnOnce(*mut *mut T) -> Result<usize>,
    ) -> Result<Self> {
        let mut object = ptr::null_mut();
        open(&mut object)?;
        Ok(Self { object: NonNull::new(object).ok_or(Errno::OTHER)?, _parent: parent })
    }

    pub fn as_ptr(&self) -> *mut T {
        self.object.as_ptr()
    }

    pub fn fid(&self) -> *mut sys::fid {
        self.as_ptr().cast()
    }

    pub fn id(&self) -> Id {
        Id::of(self.as_ptr())
    }

    fn fid_ops(&self) -> sys::fi_ops {
        // SAFETY: the object is open.
        unsafe { table::copy((*self.fid()).ops) }
    }

    /// Binds `other`, which must be closed after this object.
    pub fn bind<U>(&self, other: &Owned<U>, flags: u64) -> Result<()> {
        // SAFETY: both are open.
        unsafe { call!(self.fid_ops().bind, self.fid(), other.fid(), flags) }.map(drop)
    }

    /// The descriptor to poll, for a queue opened with `FI_WAIT_FD`.
    pub fn wait_fd(&self) -> Result<BorrowedFd<'_>> {
        let mut fd: RawFd = -1;
        // SAFETY: such a queue answers with one descriptor, which lives as long as it does.
        unsafe {
            call!(
                self.fid_ops().control,
                self.fid(),
                sys::FI_GETWAIT as c_int,
                (&raw mut fd).cast()
            )?;
            (fd >= 0).then(|| BorrowedFd::borrow_raw(fd)).ok_or(Errno::OTHER)
        }
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the object is open, and this is its last use.
        if let Err(errno) = unsafe { call!(self.fid_ops().close, self.fid()) } {
            crate::report::trace(format_args!("closing a lower object failed: {errno:?}"));
        }
    }
}

impl Fabric {
    /// Opens the fabric `name` of `provider`, for a user of API `version`.
    pub fn new(provider: &CStr, name: &CStr, version: u32) -> Result<Arc<Self>> {
        let mut info = Info::empty()?;
        info.set_provider(Some(provider))?;
        info.set_fabric_name(name)?;
        info.fabric_attr().api_version = version;
        let fabric = library()?.fabric;
        Self::open(None, |out| {
            // SAFETY: the attribute is libfabric's own allocation, and complete.
            unsafe { fabric(info.fabric_attr(), out, ptr::null_mut()) }.into_result()
        })
        .map(Arc::new)
    }

    pub fn ops(&self) -> sys::fi_ops_fabric {
        // SAFETY: the fabric is open.
        unsafe { table::copy((*self.as_ptr()).ops) }
    }

    pub fn domain(self: &Arc<Self>, info: &Info) -> Result<Arc<Domain>> {
        // SAFETY: there are no flags.
        let object = unsafe { self.open_domain(info, 0, ptr::null_mut()) }?.ok_or(Errno::OTHER)?;
        Ok(Arc::new(Owned { object, _parent: Some(self.clone()) }))
    }

    /// Opens a domain for someone else to own. `None` is a provider's success with no domain.
    ///
    /// # Safety
    /// `context` is what `flags` call for.
    pub unsafe fn open_domain(
        &self,
        info: &Info,
        flags: u64,
        context: *mut c_void,
    ) -> Result<Option<NonNull<sys::fid_domain>>> {
        let (ops, fabric, mut domain) = (self.ops(), self.as_ptr(), ptr::null_mut());
        // SAFETY: the caller's promise.
        unsafe {
            match flags {
                0 => call!(ops.domain, fabric, info.as_ptr(), &mut domain, context),
                _ => call!(ops.domain2, fabric, info.as_ptr(), &mut domain, flags, context),
            }
        }?;
        Ok(NonNull::new(domain))
    }

    /// `fi_trywait`: succeeds if it is safe to sleep on the object's wait object.
    ///
    /// # Safety
    /// `fid` is an open queue, counter or wait set of this provider.
    pub unsafe fn try_wait_on(&self, mut fid: *mut sys::fid) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.ops().trywait, self.as_ptr(), &mut fid, 1) }.map(drop)
    }

    /// `fi_trywait` on a queue opened from this fabric with a wait object.
    pub fn try_wait<T>(&self, queue: &Owned<T>) -> Result<()> {
        // SAFETY: the queue is open.
        unsafe { self.try_wait_on(queue.fid()) }
    }
}

impl Domain {
    pub fn ops(&self) -> sys::fi_ops_domain {
        // SAFETY: the domain is open.
        unsafe { table::copy((*self.as_ptr()).ops) }
    }

    pub fn mr_ops(&self) -> sys::fi_ops_mr {
        // SAFETY: the domain is open.
        unsafe { table::copy((*self.as_ptr()).mr) }
    }
}
