//! The wait sets of rxm's fabric, on which the application sleeps.
//!
//! rxm would add each endpoint's queues in the core to the wait sets of the application's queues and
//! counters (`rxm_ep_msg_cq_open` in rxm_ep.c). It never removes them, so once the endpoint has closed
//! each wait would follow freed memory. So rxm is kept from adding them, and they are [`Member`]s here.
//!
//! libfabric opens even a queue's own set, and sleeps on it, through public tables (`ofi_cq_init` and
//! `ofi_cq_sreadfrom` in util_cq.c). So only a call that is about to sleep comes here.

use std::cell::Cell;
use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::ptr;
use std::sync::{Arc, Mutex, OnceLock};

use authkey_io::{Waker, lock};
use libfabric_sys as sys;

use crate::argument::output;
use crate::entry_points;
use crate::error::{Errno, Result, Status};
use crate::fid::{self, AppFid, FidOps};
use crate::object::{Fabric, Handle, Object, class};
use crate::table::{self, call};

class!(fid_wait, (), WaitTables { ops: fi_ops_wait });

/// A queue whose work must wake whoever sleeps on a set.
pub trait Member: Send + Sync {
    fn descriptor(&self) -> Option<RawFd>;

    /// `fi_trywait`.
    fn try_wait(&self) -> Result<()>;
}

pub struct WaitSet {
    lower: Arc<Handle<sys::fid_wait>>,
    /// The lower set's descriptor.
    epoll: RawFd,
    /// Whether the application asked for `FI_WAIT_POLLFD`, to which nothing could be added.
    is_poll_list: bool,
    members: Mutex<Vec<Arc<dyn Member>>>,
    /// It is opened when it is first needed.
    waker: OnceLock<Waker>,
}

impl WaitSet {
    /// Adds `member`, unless it is there already or has no descriptor.
    pub fn add(&self, member: &Arc<dyn Member>) -> Result<()> {
        let mut members = lock(&self.members);
        if let Some(fd) = member.descriptor()
            && !members.iter().any(|known| Arc::ptr_eq(known, member))
        {
            self.change_epoll(libc::EPOLL_CTL_ADD, fd)?;
            members.push(member.clone());
        }
        Ok(())
    }

    /// Once this returns, no thread is using `member` for this set.
    pub fn remove(&self, member: &Arc<dyn Member>) {
        lock(&self.members).retain(|known| !Arc::ptr_eq(known, member));
        // A child of `fork` may keep the descriptor open, and so in the set.
        if let Some(fd) = member.descriptor() {
            let _ = self.change_epoll(libc::EPOLL_CTL_DEL, fd);
        }
    }

    /// `fi_trywait`, for the members only.
    pub fn try_wait(&self) -> Result<()> {
        if let Some(waker) = self.waker.get() {
            waker.clear();
        }
        lock(&self.members).iter().try_for_each(|member| member.try_wait())
    }

    /// Makes the set's descriptor readable. Unlike `fi_cq_signal`, this ends no blocking read.
    pub fn wake(&self) -> Result<()> {
        if self.waker.get().is_none() {
            let waker = Waker::new()?;
            self.change_epoll(libc::EPOLL_CTL_ADD, waker.as_fd().as_raw_fd())?;
            self.waker.get_or_init(|| waker);
        }
        self.waker.get().ok_or(Errno::OTHER)?.wake();
        Ok(())
    }

    fn change_epoll(&self, operation: c_int, fd: RawFd) -> Result<()> {
        let lower = self.lower.get()?;
        // A queue of tcp 1.17 may share the set, and takes each event's data for an object.
        let data = lower.fid().expose_provenance() as u64;
        let mut event = libc::epoll_event { events: libc::EPOLLIN as u32, u64: data };
        // SAFETY: the set is open and so is its descriptor, and the kernel copies the event.
        if unsafe { libc::epoll_ctl(self.epoll, operation, fd, &mut event) } != 0 {
            return Err(std::io::Error::last_os_error().into());
        }
        Ok(())
    }
}

impl FidOps for WaitSet {
    type Class = sys::fid_wait;

    fn poll_list(&self) -> Option<RawFd> {
        self.is_poll_list.then_some(self.epoll)
    }
}

type Open = unsafe extern "C" fn(
    *mut sys::fid_fabric,
    *mut sys::fi_wait_attr,
    *mut *mut sys::fid_wait,
) -> c_int;

/// rxm's own `fi_wait_open`, which is the same for all its fabrics.
static OPEN_LOWER: OnceLock<Option<Open>> = OnceLock::new();

thread_local! {
    /// The set that this thread opened last. No call asks a counter for its set.
    static LAST_OPENED: Cell<*mut sys::fid_wait> = const { Cell::new(ptr::null_mut()) };
}

impl Fabric {
    /// Makes a [`WaitSet`] of each set that is opened in this fabric, which is rxm's.
    pub fn intercept_wait_sets(&self) {
        // SAFETY: the fabric is open, and interned tables last for ever.
        unsafe {
            let mut ops = table::copy(self.tables.ops);
            OPEN_LOWER.get_or_init(|| ops.wait_open);
            ops.wait_open = Some(wait_open);
            table::install(&raw mut (*self.as_ptr()).ops, table::intern(ops));
        }
    }
}

/// Gives the queue or counter that `open` opens, together with its set if that is one of these.
///
/// # Safety
/// The first two arguments are from the object's attributes.
pub(crate) unsafe fn open_with_set<T>(
    wait_obj: sys::fi_wait_obj,
    wait_set: *mut sys::fid_wait,
    open: impl FnOnce() -> Result<T>,
) -> Result<(T, Option<Arc<WaitSet>>)> {
    // SAFETY: each set is null, or stays open for as long as the object does.
    let find = |set| unsafe { AppFid::new(set) }.ok()?.state::<WaitSet>().cloned();
    if wait_obj == sys::FI_WAIT_SET {
        let set = find(wait_set).ok_or(Errno::INVAL)?;
        return Ok((open()?, Some(set)));
    }
    LAST_OPENED.set(ptr::null_mut());
    let object = open()?;
    Ok((object, find(LAST_OPENED.get())))
}

entry_points! {
    pub(crate) fn wait_open(
        fabric: *mut sys::fid_fabric, attr: *mut sys::fi_wait_attr, out: *mut *mut sys::fid_wait,
    ) -> c_int {
        let open = OPEN_LOWER.get().copied().flatten().ok_or(Errno::NOSYS)?;
        let mut attr = *attr.as_ref().ok_or(Errno::INVAL)?;
        let is_poll_list = attr.wait_obj == sys::FI_WAIT_POLLFD;
        if is_poll_list {
            attr.wait_obj = sys::FI_WAIT_FD;
        }
        output(out, || {
            let lower = Object::open(None, (), |out| open(fabric, &mut attr, out).into_result())?;
            let epoll = lower.query_wait_fd(attr.wait_obj).ok_or(Errno::NOSYS)?;
            let lower = Arc::new(Handle::from(lower));
            let set = WaitSet { lower: lower.clone(), epoll, is_poll_list, members: Mutex::default(), waker: OnceLock::new() };
            let exported = fid::patch(lower, Arc::new(set), |tables| {
                let size = size_of::<sys::fi_ops_wait>();
                tables.ops = table::intern(sys::fi_ops_wait { size, wait: Some(wait) });
            })?;
            LAST_OPENED.set(exported.0);
            Ok(exported.0)
        })
    }

    fn wait(set: *mut sys::fid_wait, timeout: c_int) -> c_int {
        let (state, lower) = fid::resolve::<Handle<sys::fid_wait>, WaitSet>(set)?;
        match state.try_wait() {
            Ok(()) => call!(lower.tables.ops, wait(set, timeout)).map(drop),
            Err(Errno::AGAIN) => Ok(()),
            Err(errno) => Err(errno),
        }
    }
}
