//! The core's endpoint, made to connect and accept only with proof. Its data tables are untouched
//! until its sentry has something to check.

use std::ffi::{c_int, c_void};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use authkey_proto::caller::ConnectParams;
use authkey_proto::{Authorized, Denial, ProverError};

use super::line::Line;
use super::queue::{self, Queue};
use super::requests::Request;
use super::{core, passive, shared_receive};
use crate::abi::address::{self, Raw};
use crate::abi::object::{self, Below, Id, Object, Patch};
use crate::abi::table::{self, call};
use crate::abi::{self, Errno, InfoRef, Result, guard, lock, sys};
use crate::credentials::Credentials;
use crate::domain::{Compartment, Domain, OpenBelow};
use crate::sentry::{Guarded, Sentry};
use crate::tap::{self, Siblings};
use crate::{keys, report};

/// The core's own connection calls on one endpoint. Nothing else reaches them, so nothing connects
/// or accepts without an [`Authorized`].
#[derive(Clone, Copy)]
pub struct CoreEndpoint {
    pub id: Id,
    cm: &'static sys::fi_ops_cm,
}

// A `CoreEndpoint` is used only by its endpoint's calls, its queue and its line, which forget it
// as the endpoint closes.
impl CoreEndpoint {
    fn as_ptr(&self) -> *mut sys::fid_ep {
        self.id.as_fid().cast()
    }

    /// The address of the application's context.
    pub fn context(&self) -> usize {
        // SAFETY: the endpoint is open.
        unsafe { (*self.id.as_fid()).context.expose_provenance() }
    }

    pub fn connect(&self, _: Authorized, to: &Raw, data: &[u8]) -> Result<()> {
        // SAFETY: the endpoint is open, and copies both arguments.
        unsafe {
            call!(
                self.cm.connect,
                self.as_ptr(),
                to.as_bytes().as_ptr().cast(),
                data.as_ptr().cast(),
                data.len()
            )
        }
        .map(drop)
    }

    fn accept(&self, _: Authorized, data: &[u8]) -> Result<()> {
        // SAFETY: the endpoint is open, and copies the data.
        unsafe { call!(self.cm.accept, self.as_ptr(), data.as_ptr().cast(), data.len()) }.map(drop)
    }

    pub fn hang_up(&self) {
        // It fails only if the connection is down already.
        let _ = self.shut_down(0);
    }

    fn shut_down(&self, flags: u64) -> Result<()> {
        // SAFETY: the endpoint is open.
        unsafe { call!(self.cm.shutdown, self.as_ptr(), flags) }.map(drop)
    }

    pub fn name(&self) -> Result<SocketAddr> {
        // SAFETY: the endpoint is open, and `fetch` gives a buffer with its length.
        address::fetch(|out, len| unsafe { call!(self.cm.getname, self.id.as_fid(), out, len) })
    }

    pub fn peer_name(&self) -> Result<SocketAddr> {
        // SAFETY: as in `name`.
        address::fetch(|out, len| unsafe { call!(self.cm.getpeer, self.as_ptr(), out, len) })
    }

    /// Writes no bytes, for which InfiniBand needs no key or address at the peer.
    pub fn write_nothing(&self, context: *mut c_void) -> Result<()> {
        let target = sys::fi_rma_iov { addr: 0, len: 0, key: 0 };
        let message =
            sys::fi_msg_rma { rma_iov: &target, rma_iov_count: 1, context, ..Default::default() };
        let flags = u64::from(sys::FI_COMPLETION);
        // SAFETY: the endpoint is open, and copies the message.
        unsafe { call!(table::copy((*self.as_ptr()).rma).writemsg, self.as_ptr(), &message, flags) }
            .map(drop)
    }
}

struct Endpoint {
    core: CoreEndpoint,
    ops: &'static sys::fi_ops_ep,
    line: Arc<Line>,
    /// Beneath rxm there is none: rxm's endpoint has the key, and the domain has no other.
    keyed: Option<Keyed>,
    /// Until it connects or accepts.
    origin: Mutex<Option<Box<Origin>>>,
    enabled: AtomicBool,
    queue: OnceLock<Arc<Queue>>,
    domain: Arc<Domain>,
}

/// What an endpoint's info said.
enum Origin {
    Addresses {
        source: Option<SocketAddr>,
        destination: Option<SocketAddr>,
    },
    /// The request that it answers, and that one's handle.
    Request(Id, Arc<Request>),
}

struct Keyed {
    sentry: Arc<Sentry>,
    siblings: Siblings,
    compartment: Arc<Compartment>,
}

impl Guarded for Endpoint {
    fn sentry(&self) -> Option<&Arc<Sentry>> {
        Some(&self.keyed.as_ref()?.sentry)
    }
}

impl Endpoint {
    /// The sentry that has its key and hears of its connection, once it is bound to `queue`.
    fn reports_to<'a>(&'a self, queue: &'a Queue) -> Result<&'a Arc<Sentry>> {
        self.keyed.as_ref().map(|keyed| &keyed.sentry).or(queue.sentry.as_ref()).ok_or(Errno::NOKEY)
    }

    /// Starts a knock. The core's endpoint connects when the queue sees the answer.
    fn connect(&self, to: Option<SocketAddr>, data: &[u8]) -> Result<()> {
        let queue = self.queue.get().ok_or(Errno::NOEQ)?;
        let mut origin = lock(&self.origin);
        let Some(&Origin::Addresses { source, destination }) = origin.as_deref() else {
            return Err(Errno::INVAL);
        };
        let to = to.or(destination).ok_or(Errno::INVAL)?;
        self.check_fits(data)?;
        // `fi_connect` implies `fi_enable`: the application may post receives when it returns.
        if !self.enabled.load(Ordering::Relaxed) {
            let fid = self.core.id.as_fid();
            // SAFETY: the endpoint is open, and the command takes no argument.
            unsafe { call!((*(*fid).ops).control, fid, sys::FI_ENABLE as c_int, ptr::null_mut()) }?;
        }

        let bound =
            |source: &SocketAddr| !source.ip().is_unspecified() && source.is_ipv4() == to.is_ipv4();
        let source = self.core.name().ok().filter(bound).or(source.filter(bound));
        let mut listener = to;
        if to.ip().is_unspecified() {
            // The kernel sends these to the caller's own address, and the proof must name that.
            let loopback: IpAddr =
                if to.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
            listener.set_ip(source.map_or(loopback, |source| source.ip()));
        }
        let dial = ConnectParams {
            core: core::name()?.to_string_lossy().into_owned(),
            source: source.unwrap_or(address::unspecified_like(to)),
            listener,
            key: self.reports_to(queue)?.key,
            user_data: data.to_vec(),
        };
        queue.dial(self.core.id, &self.domain, dial)?;
        *origin = None;
        Ok(())
    }

    fn accept(&self, data: &[u8]) -> Result<()> {
        let queue = self.queue.get().ok_or(Errno::NOEQ)?;
        self.check_fits(data)?;
        let mut origin = lock(&self.origin);
        let Some(Origin::Request(handle, request)) = origin.as_deref() else {
            return Err(Errno::INVAL);
        };
        let (authorized, data) = request.admitted.accept(Credentials::get()?, data).map_err(
            |refusal| match refusal {
                ProverError::NoSession => Errno::CONNRESET,
                ProverError::Denied(reason) => report::error(
                    Errno::ACCES,
                    format_args!("a connection request was {}", Denial::ours(reason)),
                ),
            },
        )?;
        queue.expect_accepted(self.core.id);
        self.domain
            .fabric
            .core
            .requests
            .accept(*handle, request, || self.core.accept(authorized, &data))?;
        // `fi_accept` implies `fi_enable`.
        self.sentry().inspect(|sentry| sentry.arm());
        let established = self.line.establish(request.admitted.proved(), request.caller);
        *origin = None;
        established
    }

    fn check_fits(&self, data: &[u8]) -> Result<()> {
        // SAFETY: the endpoint is open, and the table is its own.
        unsafe { core::check_fits(self.ops, self.core.id.as_fid(), data) }
    }
}

impl Object for Endpoint {
    fn close(&self, close_below: &dyn Fn() -> Result<()>) -> Result<()> {
        let close = || match self.queue.get() {
            Some(queue) => queue.remove(self.core.id, &|| self.line.close(close_below)),
            None => self.line.close(close_below),
        };
        self.sentry().map_or_else(close, |sentry| sentry.close(&close))
    }

    unsafe fn bind(&self, below: &Below, other: *mut sys::fid, flags: u64) -> Result<()> {
        // SAFETY: the caller's promise. What is bound can't close before the endpoint does.
        unsafe {
            if (*other).fclass == sys::FI_CLASS_EQ as usize {
                // Any other provider's queue would report the connection unchecked.
                let queue = queue::of(other).ok().filter(|_| self.queue.get().is_none());
                let queue = queue.ok_or(Errno::INVAL)?;
                let sentry = self.reports_to(queue)?.clone();
                below.bind(queue.lower(queue::Layer::Core)?, flags)?;
                self.line.report_to(sentry, queue.mailbox.clone());
                self.queue.get_or_init(|| queue.clone()).add(self.core, self.line.clone());
                return Ok(());
            }
            match &self.keyed {
                Some(Keyed { sentry, siblings, compartment }) => {
                    shared_receive::check(other, sentry.key)?;
                    siblings.bind(compartment, below, other, flags)?;
                    sentry.bound(other);
                }
                None => below.bind(other, flags)?,
            }
            if let Ok(tap) = tap::of(other) {
                self.line.driven_by(tap);
            }
        }
        Ok(())
    }

    unsafe fn control(
        &self,
        below: &Below,
        command: c_int,
        argument: *mut c_void,
    ) -> Result<usize> {
        // SAFETY: the caller's promise.
        let status = unsafe { below.control(command, argument) }?;
        if command == sys::FI_ENABLE as c_int {
            self.enabled.store(true, Ordering::Relaxed);
            self.sentry().inspect(|sentry| sentry.arm());
        }
        Ok(status)
    }
}

/// # Safety
/// The info's handle is null, a request's or an open object, and `open_below` gives a new endpoint.
pub unsafe fn open(
    domain: &Arc<Domain>,
    info: InfoRef<'_>,
    open_below: OpenBelow<'_>,
) -> Result<*mut sys::fid_ep> {
    let request =
        info.handle().and_then(|handle| Some((handle, domain.fabric.core.requests.get(handle)?)));
    let keyed = (!domain.fabric.beneath_rxm).then(|| {
        let proved = request.as_ref().map(|(_, request)| request.admitted.proved().attempt.key);
        let key = domain.defaults.endpoint(keys::of_endpoint(info)?, proved)?;
        let compartment = domain.compartment(match proved {
            Some(_) => key,
            None => Credentials::get()?.usable(key)?,
        })?;
        Ok::<_, Errno>(Keyed {
            sentry: Sentry::new(key),
            siblings: Siblings::default(),
            compartment,
        })
    });
    let keyed = keyed.transpose()?;
    let mut core_info = core::info_for(info)?;
    core_info.set_handle(match (&request, info.handle()) {
        (Some((_, request)), _) => Some(request.core_handle),
        // SAFETY: the caller's promise.
        (None, Some(handle)) => Some(unsafe { passive::core_of(handle) }?),
        (None, None) => None,
    });

    let origin = match request {
        Some((handle, request)) => Origin::Request(handle, request),
        None => Origin::Addresses { source: info.source(), destination: info.destination() },
    };

    let lower = keyed.as_ref().map_or(&domain.home, |keyed| &keyed.compartment.lower);
    let (object, mut patch) = (open_below(lower, &core_info)?, Patch::default());
    // SAFETY: the new endpoint is ours alone until we return it.
    unsafe {
        let ops = patch.table(&raw mut (*object).ops, |ops| ops.getopt = Some(getopt));
        let cm = patch.table(&raw mut (*object).cm, |cm| {
            cm.connect = Some(connect);
            cm.accept = Some(accept);
            cm.shutdown = Some(shutdown);
        });
        let core = CoreEndpoint { id: Id::of(object), cm: table::share(cm) };
        keyed.iter().for_each(|keyed| keyed.sentry.attach::<Endpoint>(domain, core.id));
        let endpoint = Endpoint {
            core,
            ops: table::share(ops),
            line: Line::new(core, domain),
            keyed,
            origin: Mutex::new(Some(Box::new(origin))),
            enabled: AtomicBool::new(false),
            queue: OnceLock::new(),
            domain: domain.clone(),
        };
        patch.apply(object, endpoint);
    }
    Ok(object)
}

unsafe extern "C" fn getopt(
    fid: *mut sys::fid,
    level: c_int,
    option: c_int,
    value: *mut c_void,
    len: *mut usize,
) -> c_int {
    // SAFETY: the arguments pass unchanged to the core's own call.
    guard(|| unsafe {
        core::get_option(object::state::<Endpoint>(fid)?.ops, fid, (level, option), value, len)
    })
}

unsafe extern "C" fn connect(
    endpoint: *mut sys::fid_ep,
    to: *const c_void,
    data: *const c_void,
    len: usize,
) -> c_int {
    // SAFETY: libfabric passes the arguments of `fi_connect`, whose address is a whole one.
    guard(|| unsafe {
        let to = (!to.is_null()).then(|| address::read(to, usize::MAX).ok_or(Errno::INVAL));
        object::state::<Endpoint>(endpoint)?.connect(to.transpose()?, abi::bytes(data, len)?)
    })
}

unsafe extern "C" fn accept(endpoint: *mut sys::fid_ep, data: *const c_void, len: usize) -> c_int {
    // SAFETY: libfabric passes the arguments of `fi_accept`.
    guard(|| unsafe { object::state::<Endpoint>(endpoint)?.accept(abi::bytes(data, len)?) })
}

unsafe extern "C" fn shutdown(endpoint: *mut sys::fid_ep, flags: u64) -> c_int {
    guard(|| {
        // SAFETY: libfabric passes an open object.
        let endpoint = unsafe { object::state::<Endpoint>(endpoint) }?;
        match endpoint.queue.get() {
            Some(queue) if queue.cancel_knock(endpoint.core.id) => Ok(()),
            _ => endpoint.core.shut_down(flags),
        }
    })
}
