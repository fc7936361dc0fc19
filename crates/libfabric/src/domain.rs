//! Domains. They stay the lower provider's own, with the calls that open objects replaced.

use std::ffi::{c_int, c_void};
use std::marker::PhantomData;
use std::sync::Arc;

use libfabric_sys as sys;

use crate::argument::output;
use crate::av::AvRequest;
use crate::counter::CounterRequest;
use crate::cq::CqRequest;
use crate::entry_points;
use crate::ep::{EpRequest, SrxRequest};
use crate::error::{Errno, Result, Status};
use crate::fid::{self, Exported, FidOps};
use crate::info::{AuthKeyField, Info, InfoRef};
use crate::library;
use crate::mr::{MrRequest, Register};
use crate::object::{Domain, Fabric, Object};
use crate::table::{self, call};

/// libfabric 2's flag for a key that an address vector holds.
const FI_AUTH_KEY: u64 = 1 << 57;

/// The first release that may know more kinds of device memory than we do.
const NEXT_RELEASE: u32 = library::api(2, 7);

/// The flags and the context of `fi_domain2`. By default there are none.
#[derive(Default)]
pub struct DomainRequest<'a> {
    pub(crate) flags: u64,
    pub(crate) context: *mut c_void,
    pub(crate) _call: PhantomData<&'a ()>,
}

impl DomainRequest<'_> {
    /// Whether it has flags, which tie the domain to another provider's.
    pub fn has_flags(&self) -> bool {
        self.flags != 0
    }

    pub fn open_in(self, fabric: &Arc<Fabric>, info: &Info) -> Result<Arc<Domain>> {
        let (ops, lower) = (fabric.tables.ops, fabric.as_ptr());
        // SAFETY: the fabric is open, the info is valid, and the context is what the flags call for.
        let domain = unsafe {
            Object::open(Some(fabric.clone()), (), |out| match self.flags {
                0 => call!(ops, domain(lower, info.as_ptr(), out, self.context)),
                flags => call!(ops, domain2(lower, info.as_ptr(), out, flags, self.context)),
            })
        }?;
        Ok(Arc::new(domain.into()))
    }
}

/// The calls that open objects in a domain.
pub trait DomainOps: FidOps<Class = sys::fid_domain> {
    fn open_endpoint(
        self: &Arc<Self>,
        info: InfoRef<'_>,
        request: EpRequest<'_>,
    ) -> Result<Exported<sys::fid_ep>>;

    fn open_cq(&self, request: CqRequest<'_>) -> Result<Exported<sys::fid_cq>>;

    fn open_counter(&self, request: CounterRequest<'_>) -> Result<Exported<sys::fid_cntr>>;

    fn open_av(&self, request: AvRequest<'_>) -> Result<Exported<sys::fid_av>>;

    fn open_srx(self: &Arc<Self>, request: SrxRequest<'_>) -> Result<Exported<sys::fid_ep>>;

    fn register(self: &Arc<Self>, request: MrRequest<'_>) -> Result<Exported<sys::fid_mr>>;
}

/// Which optional calls go to a domain's [`DomainOps`], and not straight to the lower provider.
pub struct Intercept {
    pub av: bool,
    pub srx: bool,
}

/// Gives the application the lower provider's own domain.
pub fn export<S: DomainOps>(
    lower: Arc<Domain>,
    state: Arc<S>,
    intercept: Intercept,
) -> Result<Exported<sys::fid_domain>> {
    fid::patch(lower, state, |tables| {
        // SAFETY: the table is the open domain's own.
        let mut ops = unsafe { table::copy(tables.ops) };
        ops.endpoint = Some(endpoint::<S>);
        ops.endpoint2 = Some(endpoint2::<S>);
        ops.scalable_ep = Some(scalable_ep);
        ops.cq_open = Some(cq_open::<S>);
        ops.cntr_open = Some(cntr_open::<S>);
        ops.av_open = Some(if intercept.av { av_open::<S> } else { checked_av_open });
        ops.srx_ctx = Some(if intercept.srx { srx_ctx::<S> } else { checked_srx_ctx });
        tables.ops = table::intern(ops);
    })
}

impl Domain {
    /// Sends the domain's registrations to `S`, with which it has been exported.
    pub fn intercept_registrations<S: DomainOps>(&self) -> Result<()> {
        let domain = self.get()?;
        // SAFETY: the domain is open, and interned tables last for ever.
        unsafe {
            let mut mr = table::copy(domain.tables.mr);
            mr.reg = Some(reg::<S>);
            mr.regv = Some(regv::<S>);
            mr.regattr = Some(regattr::<S>);
            table::install(&raw mut (*domain.as_ptr()).mr, table::intern(mr));
        }
        Ok(())
    }
}

/// Lets the state of `domain` open an object, and stores that in `out`.
///
/// # Safety
/// The application is in a call on `domain`, and `out` is null or writable.
unsafe fn open<S: DomainOps, T>(
    domain: *mut impl Sized,
    out: *mut *mut T,
    open: impl FnOnce(&Arc<S>) -> Result<Exported<T>>,
) -> Result<()> {
    // SAFETY: the caller guarantees both pointers.
    unsafe { output(out, || Ok(open(fid::resolve::<Domain, S>(domain)?.0)?.0)) }
}

entry_points! {
    fn endpoint<S: DomainOps>(
        domain: *mut sys::fid_domain, info: *mut sys::fi_info, out: *mut *mut sys::fid_ep,
        context: *mut c_void,
    ) -> c_int {
        endpoint2::<S>(domain, info, out, 0, context).into_result()
    }

    fn endpoint2<S: DomainOps>(
        domain: *mut sys::fid_domain, info: *mut sys::fi_info, out: *mut *mut sys::fid_ep,
        flags: u64, context: *mut c_void,
    ) -> c_int {
        let info = InfoRef::new(info).ok_or(Errno::INVAL)?;
        let request = EpRequest { flags, context, _call: PhantomData };
        open(domain, out, |state: &Arc<S>| state.open_endpoint(info, request))
    }

    /// The contexts of a scalable endpoint would connect unchecked.
    fn scalable_ep(
        _domain: *mut sys::fid_domain, _info: *mut sys::fi_info, _out: *mut *mut sys::fid_ep,
        _context: *mut c_void,
    ) -> c_int {
        Err::<(), _>(Errno::NOSYS)
    }

    fn cq_open<S: DomainOps>(
        domain: *mut sys::fid_domain, attr: *mut sys::fi_cq_attr, out: *mut *mut sys::fid_cq,
        context: *mut c_void,
    ) -> c_int {
        let request = CqRequest { attr: attr.as_mut().ok_or(Errno::INVAL)?, context };
        open(domain, out, |state: &Arc<S>| state.open_cq(request))
    }

    fn cntr_open<S: DomainOps>(
        domain: *mut sys::fid_domain, attr: *mut sys::fi_cntr_attr, out: *mut *mut sys::fid_cntr,
        context: *mut c_void,
    ) -> c_int {
        let request = CounterRequest { attr: attr.as_mut().ok_or(Errno::INVAL)?, context };
        open(domain, out, |state: &Arc<S>| state.open_counter(request))
    }

    fn av_open<S: DomainOps>(
        domain: *mut sys::fid_domain, attr: *mut sys::fi_av_attr, out: *mut *mut sys::fid_av,
        context: *mut c_void,
    ) -> c_int {
        let request = AvRequest { attr: attr.as_mut().ok_or(Errno::INVAL)?, context };
        open(domain, out, |state: &Arc<S>| state.open_av(request))
    }

    fn srx_ctx<S: DomainOps>(
        domain: *mut sys::fid_domain, attr: *mut sys::fi_rx_attr, out: *mut *mut sys::fid_ep,
        context: *mut c_void,
    ) -> c_int {
        if attr.is_null() {
            return Err(Errno::INVAL);
        }
        let request = SrxRequest { attr, context, _call: PhantomData };
        open(domain, out, |state: &Arc<S>| state.open_srx(request))
    }

    fn checked_av_open(
        domain: *mut sys::fid_domain, attr: *mut sys::fi_av_attr, out: *mut *mut sys::fid_av,
        context: *mut c_void,
    ) -> c_int {
        if attr.is_null() || out.is_null() {
            return Err(Errno::INVAL);
        }
        call!(fid::patched(domain)?.tables.ops, av_open(domain, attr, out, context))
    }

    fn checked_srx_ctx(
        domain: *mut sys::fid_domain, attr: *mut sys::fi_rx_attr, out: *mut *mut sys::fid_ep,
        context: *mut c_void,
    ) -> c_int {
        if attr.is_null() || out.is_null() {
            return Err(Errno::INVAL);
        }
        call!(fid::patched(domain)?.tables.ops, srx_ctx(domain, attr, out, context))
    }

    fn reg<S: DomainOps>(
        domain: *mut sys::fid, memory: *const c_void, size: usize, access: u64, offset: u64,
        rkey: u64, flags: u64, out: *mut *mut sys::fid_mr, context: *mut c_void,
    ) -> c_int {
        let register: Register<'_> = &|ops, lower, more, out| {
            call!(ops, reg(lower, memory, size, access, offset, rkey, flags | more, out, context))
        };
        open(domain, out, |state: &Arc<S>| state.register(MrRequest::keyless(register)))
    }

    fn regv<S: DomainOps>(
        domain: *mut sys::fid, memory: *const sys::iovec, size: usize, access: u64, offset: u64,
        rkey: u64, flags: u64, out: *mut *mut sys::fid_mr, context: *mut c_void,
    ) -> c_int {
        let register: Register<'_> = &|ops, lower, more, out| {
            call!(ops, regv(lower, memory, size, access, offset, rkey, flags | more, out, context))
        };
        if memory.is_null() {
            return Err(Errno::INVAL);
        }
        open(domain, out, |state: &Arc<S>| state.register(MrRequest::keyless(register)))
    }

    fn regattr<S: DomainOps>(
        domain: *mut sys::fid, attr: *const sys::fi_mr_attr, flags: u64, out: *mut *mut sys::fid_mr,
    ) -> c_int {
        // The attribute's size varies with the application's release, so it is read by field and
        // passed on as it is.
        if attr.is_null() || (*attr).mr_iov.is_null() {
            return Err(Errno::INVAL);
        }
        // libfabric uses this as an index (`ofi_hmem_is_initialized`).
        if (*attr).iface > sys::FI_HMEM_SYNAPSEAI && library::version() < NEXT_RELEASE {
            return Err(Errno::INVAL);
        }
        let request = MrRequest {
            auth_key: Some(AuthKeyField::new((*attr).auth_key, (*attr).auth_key_size)),
            has_av_key: flags & FI_AUTH_KEY != 0,
            register: &|ops, lower, more, out| call!(ops, regattr(lower, attr, flags | more, out)),
            more_flags: 0,
        };
        open(domain, out, |state: &Arc<S>| state.register(request))
    }
}
