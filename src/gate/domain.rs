//! The core's domain, made to hand out gated endpoints.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use authkey_proto::Key;

use super::{core, endpoint, queue};
use crate::abi::object::{self, Below, Object, Patch};
use crate::abi::table::call;
use crate::abi::{Errno, Info, InfoRef, Result, guard, output, sys};
use crate::credentials::Credentials;
use crate::fabric::Fabric;
use crate::keys::DomainKey;
use crate::regions::{self, Registrar};
use crate::{facade, keys};

/// What a domain's endpoints need of it.
pub struct Domain {
    pub fabric: Arc<Fabric>,
    /// What it was opened with: the pattern for its endpoints' knocks.
    pub info: Arc<Info>,
    key: Arc<DomainKey>,
}

impl Domain {
    /// The key of a new endpoint. One that answers a request has the key that its caller proved.
    pub fn endpoint_key(&self, info: InfoRef<'_>, proved: Option<Key>) -> Result<Key> {
        let asked = match self.fabric.beneath_rxm {
            // rxm passes no keys down; the facade settled this one when it opened rxm's endpoint.
            true => Some(self.key.current().ok_or(Errno::NOKEY)?),
            false => keys::of_endpoint(info)?,
        };
        let key = self.key.claim(asked.or(proved))?;
        proved.map_or(Ok(key), |proved| self.key.claim(Some(proved)))
    }
}

struct Handle {
    domain: Arc<Domain>,
    ops: sys::fi_ops_domain,
    mr: Option<sys::fi_ops_mr>,
    queues: queue::Bindings,
}

impl Object for Handle {
    unsafe fn bind(&self, below: &Below, other: *mut sys::fid, flags: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.queues.bind(queue::Layer::Core, below, other, flags) }
    }
}

impl Registrar for Handle {
    fn registrar(&self) -> Option<(&DomainKey, &sys::fi_ops_mr)> {
        Some((&self.domain.key, self.mr.as_ref()?))
    }
}

/// # Safety
/// `context` is what `flags` call for.
pub unsafe fn open(
    fabric: &Arc<Fabric>,
    info: InfoRef<'_>,
    flags: u64,
    context: *mut c_void,
) -> Result<*mut sys::fid_domain> {
    let key = match fabric.beneath_rxm {
        true => facade::beneath().and_then(|context| context.key).ok_or(Errno::NOKEY)?,
        false => Arc::new(DomainKey::new(info)?),
    };
    Credentials::get()?;
    let info = Arc::new(core::info_for(info)?);
    let mut patch = Patch::default();
    // SAFETY: the caller's promise; the new domain is ours alone until we return it.
    unsafe {
        let object =
            fabric.core.fabric.open_domain(&info, flags, context)?.ok_or(Errno::OTHER)?.as_ptr();
        let ops = patch.table(&raw mut (*object).ops, |ops| {
            ops.endpoint = Some(open_endpoint);
            ops.endpoint2 = Some(open_endpoint2);
            ops.scalable_ep = Some(no_scalable_endpoint);
        });
        // Beneath rxm the facade has checked already, and rxm registers memory while it sends.
        let mr = (!fabric.beneath_rxm).then(|| regions::check_keys::<Handle>(&mut patch, object));
        let domain = Arc::new(Domain { fabric: fabric.clone(), info, key });
        patch.apply(object, Handle { domain, ops, mr, queues: Default::default() });
        Ok(object)
    }
}

unsafe extern "C" fn open_endpoint(
    domain: *mut sys::fid_domain,
    info: *mut sys::fi_info,
    out: *mut *mut sys::fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: no flags is what `fi_endpoint` means.
    unsafe { open_endpoint2(domain, info, out, 0, context) }
}

unsafe extern "C" fn open_endpoint2(
    domain: *mut sys::fid_domain,
    info: *mut sys::fi_info,
    out: *mut *mut sys::fid_ep,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: libfabric passes the arguments of `fi_endpoint2`.
    guard(|| unsafe {
        let (handle, info) =
            (object::state::<Handle>(domain)?, InfoRef::new(info).ok_or(Errno::INVAL)?);
        let open_below =
            |info: &Info| open_endpoint_below(&handle.ops, domain, info, flags, context);
        output(out, || endpoint::open(&handle.domain, info, open_below))
    })
}

/// Opens an endpoint through a lower domain's own table.
///
/// # Safety
/// The arguments are valid for `fi_endpoint2`.
pub unsafe fn open_endpoint_below(
    ops: &sys::fi_ops_domain,
    domain: *mut sys::fid_domain,
    info: &Info,
    flags: u64,
    context: *mut c_void,
) -> Result<*mut sys::fid_ep> {
    let mut endpoint = std::ptr::null_mut();
    // SAFETY: the caller's promise.
    unsafe {
        match flags {
            0 => call!(ops.endpoint, domain, info.as_ptr(), &mut endpoint, context),
            _ => call!(ops.endpoint2, domain, info.as_ptr(), &mut endpoint, flags, context),
        }
    }?;
    Ok(endpoint)
}

/// Its contexts would have no gate.
pub extern "C" fn no_scalable_endpoint(
    _: *mut sys::fid_domain,
    _: *mut sys::fi_info,
    _: *mut *mut sys::fid_ep,
    _: *mut c_void,
) -> c_int {
    -Errno::NOSYS.0
}
