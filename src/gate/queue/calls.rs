//! An event queue's face to C.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;
use std::sync::{Arc, Mutex, OnceLock};

use rustix::event::epoll;

use super::{Layer, Queue, State};
use crate::abi::object::{self, Below, Object};
use crate::abi::{
    self, API_1_5, Deadline, Errno, Event, Result, guard, guard_count, lock, lower, sys,
};
use crate::fabric::Fabric;
use crate::facade;
use crate::gate::connections::Connections;
use crate::gate::mailbox::{Mailbox, Post};

struct Handle(Arc<Queue>);

impl Object for Handle {
    fn close(&self, _: &dyn Fn() -> Result<()>) -> Result<()> {
        if Arc::strong_count(&self.0) > 1 { Err(Errno::BUSY) } else { Ok(()) }
    }

    unsafe fn control(
        &self,
        below: &Below,
        command: c_int,
        argument: *mut c_void,
    ) -> Result<usize> {
        // SAFETY: the caller's promise; with `FI_WAIT_FD` the wait object is an `int`.
        unsafe {
            match self.0.wait_fd().filter(|_| command == sys::FI_GETWAIT as c_int) {
                Some(fd) => abi::output(argument.cast(), || Ok(fd)).map(|()| 0),
                None => below.control(command, argument),
            }
        }
    }
}

/// # Safety
/// `attr.wait_set` is an open wait set, if `attr` asks for one, and outlives the queue.
pub unsafe fn open(
    fabric: &Arc<Fabric>,
    mut attr: sys::fi_eq_attr,
    context: *mut c_void,
) -> Result<*mut sys::fid_eq> {
    attr.flags |= u64::from(sys::FI_WRITE);
    if attr.wait_obj == sys::FI_WAIT_UNSPEC {
        attr.wait_obj = sys::FI_WAIT_FD;
    }
    // SAFETY: the caller's promise.
    let core =
        Arc::new(unsafe { lower::EventQueue::with_attr(&fabric.core.fabric, attr, context) }?);

    let sys::fi_eq_attr { size, flags, wait_obj, signaling_vector, .. } = attr;
    let wait_set = attr.wait_set.expose_provenance();
    let open_rxm = move |rxm: &Arc<lower::Fabric>| {
        let attr = sys::fi_eq_attr {
            size,
            flags,
            wait_obj,
            signaling_vector,
            wait_set: ptr::with_exposed_provenance_mut(wait_set),
        };
        // SAFETY: the promise made to `open`.
        unsafe { lower::EventQueue::with_attr(rxm, attr, ptr::null_mut()) }
    };
    // rxm binds nothing of its own to its queue, and the kernel limits how deep epolls may nest.
    let has_two_sources = wait_obj == sys::FI_WAIT_FD && !fabric.beneath_rxm;

    let mailbox = Arc::new(Mailbox::new(core.clone()));
    let sentry = facade::beneath().and_then(|context| context.sentry);
    let connections = Connections::new(mailbox.clone(), sentry.clone());
    let queue = Queue {
        mailbox,
        sentry,
        state: Mutex::new(State {
            events: Default::default(),
            connections,
            loan: Vec::new(),
            sleepers: 0,
        }),
        core,
        rxm: OnceLock::new(),
        open_rxm: Box::new(open_rxm),
        epoll: has_two_sources.then(|| epoll::create(epoll::CreateFlags::CLOEXEC)).transpose()?,
        fabric: fabric.clone(),
    };
    queue.watch(&queue.core)?;
    let object = sys::fid_eq {
        fid: object::new_fid(sys::FI_CLASS_EQ, context),
        ops: (&raw const OPS).cast_mut(),
    };
    let queue = Arc::new(queue);
    if let Some(context) = facade::beneath() {
        context.queue.get_or_init(|| Arc::downgrade(&queue));
    }
    // SAFETY: the state holds the core's queue.
    Ok(unsafe { object::wrap(object, queue.core.fid(), |_| Handle(queue)) })
}

/// The queue behind `object`, if it is one of ours.
///
/// # Safety
/// `object` is null or open.
pub unsafe fn of<'a>(object: *const impl Sized) -> Result<&'a Arc<Queue>> {
    // SAFETY: the caller's promise.
    unsafe { object::state::<Handle>(object) }.map(|handle| &handle.0)
}

/// The queues that a lower provider's object is bound to, kept open for as long as it is.
#[derive(Default)]
pub struct Bindings(Mutex<Vec<Arc<Queue>>>);

impl Bindings {
    /// Binds `other` to the object below, or the lower queue behind it if it is one of ours.
    ///
    /// # Safety
    /// `other` is an open object.
    pub unsafe fn bind(
        &self,
        layer: Layer,
        below: &Below,
        other: *mut sys::fid,
        flags: u64,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            let Ok(queue) = of(other) else { return below.bind(other, flags) };
            below.bind(queue.lower(layer)?, flags)?;
            lock(&self.0).push(queue.clone());
        }
        Ok(())
    }
}

static OPS: sys::fi_ops_eq = sys::fi_ops_eq {
    size: size_of::<sys::fi_ops_eq>(),
    read: Some(read),
    readerr: Some(readerr),
    write: Some(write),
    sread: Some(sread),
    strerror: Some(strerror),
};

fn consumes(flags: u64) -> bool {
    flags & u64::from(sys::FI_PEEK) == 0
}

unsafe extern "C" fn read(
    queue: *mut sys::fid_eq,
    kind: *mut u32,
    buffer: *mut c_void,
    len: usize,
    flags: u64,
) -> isize {
    // SAFETY: libfabric passes the arguments of `fi_eq_read`.
    guard_count(|| unsafe {
        let queue = of(queue)?;
        let result = queue.first(consumes(flags), |event, _| event.copy_out(kind, buffer, len));
        if result == Err(Errno::AGAIN) {
            queue.give_way();
        }
        result
    })
}

unsafe extern "C" fn sread(
    queue: *mut sys::fid_eq,
    kind: *mut u32,
    buffer: *mut c_void,
    len: usize,
    timeout: c_int,
    flags: u64,
) -> isize {
    // SAFETY: libfabric passes the arguments of `fi_eq_sread`.
    guard_count(|| unsafe {
        let (queue, deadline) = (of(queue)?, Deadline::after(timeout));
        loop {
            let result = queue.first(consumes(flags), |event, _| event.copy_out(kind, buffer, len));
            if result != Err(Errno::AGAIN) || deadline.has_passed() {
                return result;
            }
            queue.sleep(deadline.left())?;
        }
    })
}

unsafe extern "C" fn readerr(
    queue: *mut sys::fid_eq,
    entry: *mut sys::fi_eq_err_entry,
    flags: u64,
) -> isize {
    // SAFETY: libfabric passes the arguments of `fi_eq_readerr`.
    guard_count(|| unsafe {
        let (queue, entry) = (of(queue)?, entry.as_mut().ok_or(Errno::INVAL)?);
        queue.first(consumes(flags), |event, loan| {
            let Event::Failed(failure) = event else { return Err(Errno::AGAIN) };
            failure.copy_out(entry, queue.fabric.api_version >= API_1_5, loan);
            Ok(size_of_val(entry))
        })
    })
}

unsafe extern "C" fn write(
    queue: *mut sys::fid_eq,
    kind: u32,
    buffer: *const c_void,
    len: usize,
    _flags: u64,
) -> isize {
    // SAFETY: libfabric passes the arguments of `fi_eq_write`.
    guard_count(|| unsafe {
        let bytes = abi::bytes(buffer, len)?.to_vec();
        of(queue)?.mailbox.post(Post::Event(Event::Other { kind, subject: None, bytes }));
        Ok(len)
    })
}

unsafe extern "C" fn strerror(
    queue: *mut sys::fid_eq,
    errno: c_int,
    data: *const c_void,
    buffer: *mut c_char,
    len: usize,
) -> *const c_char {
    let mut value = c"unknown error".as_ptr();
    // SAFETY: the arguments pass unchanged to the same call on the core's queue.
    guard(|| unsafe {
        let core = &of(queue)?.core;
        value = core.ops().strerror.ok_or(Errno::NOSYS)?(core.as_ptr(), errno, data, buffer, len);
        Ok(())
    });
    value
}
