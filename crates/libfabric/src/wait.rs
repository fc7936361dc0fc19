//! Wait objects, and what else completion queues and counters have in common.

use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;

use libfabric_sys as sys;

use crate::error::Result;
use crate::object::{Class, Domain, Fabric, Fid, Object};
use crate::table::call;
use crate::wait_set::WaitSet;

/// A completion queue or a counter.
pub trait Waitable: Class {
    /// Whether the object was opened with a wait object.
    fn can_block(object: &Object<Self>) -> bool;

    /// Its wait object, if that is one descriptor.
    fn wait_fd(object: &Object<Self>) -> Option<BorrowedFd<'_>>;

    /// The set on which its waits sleep, if that is of rxm's fabric.
    fn wait_set(object: &Object<Self>) -> Option<&Arc<WaitSet>>;

    /// Opens another like it in `domain`. That fails with `FI_ENOSYS` if it has flags, which would
    /// call for a context, or a wait set, which reads its members under a lock of its own.
    fn open_like(object: &Object<Self>, domain: &Arc<Domain>) -> Result<Object<Self>>;

    /// Lets the provider do its work once, and takes no completion.
    fn progress(object: &Object<Self>);

    /// Wakes a thread that is blocked in the provider's own read, if the class allows that.
    fn wake(_object: &Object<Self>) {}
}

impl Fabric {
    /// `fi_trywait` on a queue, counter or wait set. It succeeds if it is safe to sleep on that.
    pub fn try_wait(&self, object: Fid<'_>) -> Result<()> {
        let mut fid = object.0;
        // SAFETY: both objects are open.
        unsafe { call!(self.tables.ops, trywait(self.as_ptr(), &mut fid, 1)) }.map(drop)
    }
}

impl<T: Waitable> Object<T> {
    /// Whether it has a wait object. A provider may make one that nobody asked for.
    pub fn has_wait_object(&self) -> bool {
        let mut kind = sys::FI_WAIT_NONE;
        // SAFETY: the command gets the type that it stores.
        T::can_block(self)
            || unsafe { self.control(sys::FI_GETWAITOBJ, (&raw mut kind).cast()) }.is_ok()
    }
}

impl<T: Class> Object<T> {
    /// Asks for the descriptor of an object that was opened with `wait_obj`.
    pub(crate) fn query_wait_fd(&self, mut wait_obj: sys::fi_wait_obj) -> Option<RawFd> {
        let mut fd: RawFd = -1;
        // SAFETY: each command gets the type that it stores.
        unsafe {
            if wait_obj == sys::FI_WAIT_UNSPEC {
                self.control(sys::FI_GETWAITOBJ, (&raw mut wait_obj).cast()).ok()?;
            }
            if wait_obj == sys::FI_WAIT_FD {
                self.control(sys::FI_GETWAIT, (&raw mut fd).cast()).ok()?;
            }
        }
        (fd >= 0).then_some(fd)
    }

    /// Borrows a descriptor that [`query_wait_fd`](Self::query_wait_fd) gave for this object.
    pub(crate) fn borrow_fd(&self, fd: Option<RawFd>) -> Option<BorrowedFd<'_>> {
        // SAFETY: an object's wait descriptor stays open for as long as the object does.
        fd.map(|fd| unsafe { BorrowedFd::borrow_raw(fd) })
    }
}

/// When a peer hangs up, tcp 1.17 reports whatever `errno` held (`rx_cm_data` in tcpx_conn_mgr.c).
/// If that is `EAGAIN`, it keeps the dead socket and spins. So each read starts with this.
pub(crate) fn clear_errno() {
    // SAFETY: this is the calling thread's own `errno`.
    unsafe { *libc::__errno_location() = 0 };
}
