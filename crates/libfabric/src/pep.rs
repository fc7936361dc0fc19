//! Passive endpoints and their connection requests. The application's is a wrapper around the core's.

use std::ffi::{c_int, c_void};
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::{mem, process, ptr};

use authkey_io::lock;
use libfabric_sys as sys;

use crate::cm_data::CmEndpoint;
use crate::entry_points;
use crate::eq::Eq;
use crate::error::{Errno, Result};
use crate::event::Event;
use crate::fid::{self, Context, Exported, FidOps};
use crate::info::Info;
use crate::object::{AsFid, Fabric, Handle, Id, Lower, Object, class};
use crate::table::{self, call};
use crate::{address, argument};

class!(fid_pep, (), PepTables { ops: fi_ops_ep, cm: fi_ops_cm });

/// How many other events one look for a request skips. They come from callers that gave up.
const MAX_SKIPPED: usize = 32;

/// A passive endpoint of the core, with an event queue to itself.
///
/// tcp keeps half-open sockets in that queue, which point to the endpoint. So the queue is read only
/// while the endpoint is open. verbs keeps requests there, so the queue outlives the endpoint.
pub struct Pep {
    pub(crate) handle: Handle<sys::fid_pep>,
    queue: OnceLock<Arc<Eq>>,
    fabric: Arc<Fabric>,
    process: u32,
}

impl Pep {
    pub fn open(fabric: &Arc<Fabric>, mut info: Info) -> Result<Arc<Self>> {
        info.set_handle(None);
        // SAFETY: the fabric is open, and the info is valid.
        let object = unsafe {
            Object::open(None, (), |out| {
                call!(
                    fabric.tables.ops,
                    passive_ep(fabric.as_ptr(), info.as_ptr(), out, ptr::null_mut())
                )
            })
        }?;
        Ok(Arc::new(Self {
            handle: object.into(),
            queue: OnceLock::new(),
            fabric: fabric.clone(),
            process: process::id(),
        }))
    }

    pub fn name(&self) -> Result<SocketAddr> {
        let pep = self.handle.get()?;
        // SAFETY: the endpoint is open, and `fetch` gives a buffer with its length.
        address::fetch(|out, len| unsafe { call!(pep.tables.cm, getname(pep.fid(), out, len)) })
    }

    pub fn is_listening(&self) -> bool {
        self.queue.get().is_some()
    }

    pub fn listen(&self) -> Result<()> {
        let pep = self.handle.get()?;
        if !self.is_listening() {
            let queue = Arc::new(Eq::pollable(&self.fabric)?);
            pep.bind(queue.clone(), 0)?;
            self.queue.get_or_init(|| queue);
        }
        // SAFETY: the endpoint is open.
        unsafe { call!(pep.tables.cm, listen(pep.as_ptr())) }.map(drop)
    }

    /// Drives the provider's connection work, and takes the next request.
    pub fn next_request(self: &Arc<Self>) -> Result<Option<Incoming>> {
        let _open = self.handle.get()?;
        let queue = self.queue.get().ok_or(Errno::BADSTATE)?;
        for _ in 0..MAX_SKIPPED {
            let Some(event) = queue.next()? else { break };
            if let Event::Request { info, data, .. } = event {
                let request = ConnRequest {
                    fid: fid::new_fid(sys::FI_CLASS_CONNREQ, ptr::null_mut()),
                    state: Mutex::new(RequestState::New(info.view().handle().ok_or(Errno::INVAL)?)),
                    pep: self.clone(),
                };
                return Ok(Some(Incoming { request, info, data }));
            }
        }
        Ok(None)
    }

    /// The descriptor to sleep on, or `FI_EAGAIN` if a request may be waiting.
    pub fn try_wait(&self) -> Result<BorrowedFd<'_>> {
        let _open = self.handle.get()?;
        self.fabric.try_wait(self.queue.get().ok_or(Errno::BADSTATE)?.as_fid()?)?;
        self.wait_fd()
    }

    pub fn wait_fd(&self) -> Result<BorrowedFd<'_>> {
        self.queue.get().ok_or(Errno::BADSTATE)?.wait_fd()
    }
}

impl Lower for Pep {
    type Class = sys::fid_pep;

    unsafe fn object(&self) -> &Object<sys::fid_pep> {
        // SAFETY: the caller guarantees that the application is in a call on the endpoint.
        unsafe { self.handle.object() }
    }

    fn close(&self) -> Result<()> {
        // A child that was forked while a thread was reading would wait for that thread for ever.
        if self.process != process::id() && self.handle.is_in_use() {
            return Ok(());
        }
        self.handle.close()
    }
}

/// What the core reports of a connection request.
pub struct Incoming {
    pub request: ConnRequest,
    pub info: Info,
    /// The caller's connection data.
    pub data: Vec<u8>,
}

/// A connection request, which can be answered once.
pub struct ConnRequest {
    /// What the application gets as the handle. It never sees the core's, with which it could open
    /// an endpoint that nothing checks.
    fid: sys::fid,
    state: Mutex<RequestState>,
    pep: Arc<Pep>,
}

pub(crate) enum RequestState {
    /// With the core's handle.
    New(Id),
    /// With that handle, and the endpoint that was opened for it.
    Taken(Id, Id),
    Answered,
}

// SAFETY: the pointers in `fid` are null.
unsafe impl Send for ConnRequest {}
// SAFETY: the same reason holds.
unsafe impl Sync for ConnRequest {}

impl ConnRequest {
    /// The handle for the application. It changes if the request is moved.
    pub fn id(&self) -> Id {
        Id::of(&self.fid)
    }

    pub fn reject(&self, data: &[u8]) -> Result<()> {
        let state = mem::replace(&mut *self.state(), RequestState::Answered);
        let (RequestState::New(request) | RequestState::Taken(request, _)) = state else {
            return Err(Errno::BADSTATE);
        };
        let pep = self.pep.handle.get()?;
        // SAFETY: the endpoint is open, and its request has not been answered.
        unsafe {
            call!(
                pep.tables.cm,
                reject(pep.as_ptr(), request.as_ptr(), data.as_ptr().cast(), data.len())
            )
        }
        .map(drop)
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, RequestState> {
        lock(&self.state)
    }
}

/// The calls on a passive endpoint.
pub trait PepOps: FidOps<Class = sys::fid_pep> {
    /// How many bytes of the core's connection data the provider takes.
    const RESERVED_CM_DATA: usize;

    /// `fi_listen`.
    fn listen(&self) -> Result<()>;

    /// `fi_reject`.
    fn reject(&self, handle: Id, data: &[u8]) -> Result<()>;
}

/// Gives the application a passive endpoint in front of `lower`. `state` is told its identity.
pub fn export<S: PepOps>(
    lower: Arc<Pep>,
    context: Context,
    state: impl FnOnce(Id) -> Arc<S>,
) -> Exported<sys::fid_pep> {
    // The missing entries take an active endpoint.
    let wrapper = sys::fid_pep {
        fid: fid::new_fid(sys::FI_CLASS_PEP, context.0),
        ops: table::intern(sys::fi_ops_ep {
            size: size_of::<sys::fi_ops_ep>(),
            cancel: table::refusing::<sys::fi_ops_ep>().cancel,
            getopt: Some(getopt::<S>),
            setopt: Some(setopt::<S>),
            ..Default::default()
        }),
        cm: table::intern(sys::fi_ops_cm {
            size: size_of::<sys::fi_ops_cm>(),
            setname: Some(setname::<S>),
            getname: Some(getname::<S>),
            listen: Some(listen::<S>),
            reject: Some(reject::<S>),
            ..Default::default()
        }),
    };
    fid::wrap(wrapper, lower, state)
}

fn cm_endpoint<S: PepOps>(lower: &Object<sys::fid_pep>) -> CmEndpoint {
    CmEndpoint { ops: lower.tables.ops, fid: lower.fid(), reserved: S::RESERVED_CM_DATA }
}

entry_points! {
    fn getopt<S: PepOps>(
        fid: *mut sys::fid, level: c_int, option: c_int, value: *mut c_void, len: *mut usize,
    ) -> c_int {
        let (_, lower) = fid::resolve::<Pep, S>(fid)?;
        cm_endpoint::<S>(lower).get_option((level, option), value, len)
    }

    fn setopt<S: PepOps>(
        fid: *mut sys::fid, level: c_int, option: c_int, value: *const c_void, len: usize,
    ) -> c_int {
        let (_, lower) = fid::resolve::<Pep, S>(fid)?;
        argument::check_option((level, option), value, len)?;
        call!(lower.tables.ops, setopt(lower.fid(), level, option, value, len)).map(drop)
    }

    fn setname<S: PepOps>(fid: *mut sys::fid, address: *mut c_void, len: usize) -> c_int {
        let pep = &fid::binding::<Pep, S>(fid)?.lower;
        if pep.is_listening() {
            return Err(Errno::BADSTATE);
        }
        argument::bytes(address, len)?;
        let lower = pep.object();
        call!(lower.tables.cm, setname(lower.fid(), address, len)).map(drop)
    }

    fn getname<S: PepOps>(fid: *mut sys::fid, address: *mut c_void, len: *mut usize) -> c_int {
        let (_, lower) = fid::resolve::<Pep, S>(fid)?;
        argument::check_buffer(address, len)?;
        call!(lower.tables.cm, getname(lower.fid(), address, len)).map(drop)
    }

    fn listen<S: PepOps>(pep: *mut sys::fid_pep) -> c_int {
        fid::resolve::<Pep, S>(pep)?.0.listen()
    }

    fn reject<S: PepOps>(
        pep: *mut sys::fid_pep, handle: *mut sys::fid, data: *const c_void, len: usize,
    ) -> c_int {
        let (state, lower) = fid::resolve::<Pep, S>(pep)?;
        state.reject(Id::of(handle), cm_endpoint::<S>(lower).checked(data, len)?)
    }
}
