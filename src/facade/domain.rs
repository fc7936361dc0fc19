//! rxm's domain, made to track the objects that the facade must know about.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use super::alarm::Alarmed;
use super::{Context, call_rxm, endpoint, info_for_rxm};
use crate::abi::object::{self, Below, Object, Patch};
use crate::abi::table::call;
use crate::abi::{Errno, InfoRef, Result, guard, sys};
use crate::credentials::Credentials;
use crate::endpoints::{self, OpenBelow, Opener};
use crate::fabric::Fabric;
use crate::gate::queue::{Bindings, Layer};
use crate::keys::DomainKey;
use crate::regions::{self, Registrar};
use crate::report;

/// When `FI_PROVIDER` filters out rxm's helper for collectives, libfabric 2 reports success but
/// opens no domain. A program on the bare stack crashes there.
const NO_COLLECTIVES: &str = "FI_PROVIDER hides the provider that ofi_rxm needs for FI_COLLECTIVE; \
                              set FI_PROVIDER=authkey,off_coll";

struct Domain {
    key: Arc<DomainKey>,
    ops: sys::fi_ops_domain,
    mr: sys::fi_ops_mr,
    queues: Bindings,
    _fabric: Arc<Fabric>,
}

impl Object for Domain {
    unsafe fn bind(&self, below: &Below, other: *mut sys::fid, flags: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.queues.bind(Layer::Rxm, below, other, flags) }
    }
}

impl Opener for Domain {
    fn lower_ops(&self) -> &sys::fi_ops_domain {
        &self.ops
    }

    unsafe fn open_endpoint(
        &self,
        info: InfoRef<'_>,
        below: OpenBelow<'_>,
    ) -> Result<*mut sys::fid_ep> {
        // SAFETY: the caller's promise.
        unsafe { endpoint::open(&self.key, info, below) }
    }
}

impl Registrar for Domain {
    fn registrar(&self) -> Option<(&DomainKey, &sys::fi_ops_mr)> {
        Some((&self.key, &self.mr))
    }
}

/// An address vector or a counter of rxm's. Only `fid.ops` is replaced.
#[derive(Default)]
struct Marked(Bindings);

impl Object for Marked {
    unsafe fn bind(&self, below: &Below, other: *mut sys::fid, flags: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.bind(Layer::Rxm, below, other, flags) }
    }
}

/// Whether a completion queue or counter is rxm's rather than the core's.
///
/// # Safety
/// `fid` is open.
pub unsafe fn owns(fid: *mut sys::fid) -> bool {
    // SAFETY: the caller's promise.
    unsafe { object::state::<Alarmed>(fid).is_ok() || object::state::<Marked>(fid).is_ok() }
}

/// # Safety
/// `context` is what `flags` call for.
pub unsafe fn open(
    fabric: &Arc<Fabric>,
    info: InfoRef<'_>,
    flags: u64,
    context: *mut c_void,
) -> Result<*mut sys::fid_domain> {
    let key = Arc::new(DomainKey::new(info)?);
    Credentials::get()?;
    let (rxm, info) = (fabric.rxm()?, info_for_rxm(info)?);
    let (for_gate, mut patch) =
        (Context { key: Some(key.clone()), refusals: None }, Patch::default());
    // SAFETY: the caller's promise; the new domain is ours alone until we return it.
    unsafe {
        let object = call_rxm(for_gate, || rxm.open_domain(&info, flags, context))?;
        let object = object.ok_or_else(|| report::error(Errno::NOSYS, NO_COLLECTIVES))?.as_ptr();
        let ops = patch.table(&raw mut (*object).ops, |ops| {
            ops.av_open = Some(open_av);
            ops.cq_open = Some(open_cq);
            ops.cntr_open = Some(open_counter);
            endpoints::route::<Domain>(ops);
        });
        let mr = regions::check_keys::<Domain>(&mut patch, object);
        patch.apply(
            object,
            Domain { key, ops, mr, queues: Bindings::default(), _fabric: fabric.clone() },
        );
        Ok(object)
    }
}

unsafe extern "C" fn open_av(
    domain: *mut sys::fid_domain,
    attr: *mut sys::fi_av_attr,
    out: *mut *mut sys::fid_av,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the arguments pass unchanged to rxm's own call, which stores a new object.
    guard(|| unsafe {
        call!(object::state::<Domain>(domain)?.ops.av_open, domain, attr, out, context)?;
        Patch::default().apply(*out, Marked::default());
        Ok(())
    })
}

unsafe extern "C" fn open_counter(
    domain: *mut sys::fid_domain,
    attr: *mut sys::fi_cntr_attr,
    out: *mut *mut sys::fid_cntr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the arguments pass unchanged to rxm's own call, which stores a new object.
    guard(|| unsafe {
        call!(object::state::<Domain>(domain)?.ops.cntr_open, domain, attr, out, context)?;
        Patch::default().apply(*out, Marked::default());
        Ok(())
    })
}

unsafe extern "C" fn open_cq(
    domain: *mut sys::fid_domain,
    attr: *mut sys::fi_cq_attr,
    out: *mut *mut sys::fid_cq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the arguments pass unchanged to rxm's own call, which stores a new object.
    guard(|| unsafe {
        let can_block = attr.as_ref().ok_or(Errno::INVAL)?.wait_obj != sys::FI_WAIT_NONE;
        call!(object::state::<Domain>(domain)?.ops.cq_open, domain, attr, out, context)?;
        Patch::default().apply(*out, Alarmed::new(*out, can_block));
        Ok(())
    })
}
