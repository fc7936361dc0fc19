//! Routes every way of opening an endpoint through the facade or the gate.

use std::ffi::{c_int, c_void};
use std::ptr;

use super::Lower;
use crate::abi::table::call;
use crate::abi::{Errno, Info, InfoRef, Result, guard, output, sys};
use crate::gate::queue::Layer;
use crate::{facade, gate};

/// Opens an endpoint in a lower provider's domain.
pub type OpenBelow<'a> = &'a dyn Fn(&Lower, &Info) -> Result<*mut sys::fid_ep>;

pub fn route(ops: &mut sys::fi_ops_domain) {
    ops.endpoint = Some(endpoint);
    ops.endpoint2 = Some(endpoint2);
    ops.scalable_ep = Some(no_scalable_endpoint);
}

unsafe extern "C" fn endpoint(
    domain: *mut sys::fid_domain,
    info: *mut sys::fi_info,
    out: *mut *mut sys::fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: no flags is what `fi_endpoint` means.
    unsafe { endpoint2(domain, info, out, 0, context) }
}

unsafe extern "C" fn endpoint2(
    domain: *mut sys::fid_domain,
    info: *mut sys::fi_info,
    out: *mut *mut sys::fid_ep,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: libfabric passes the arguments of `fi_endpoint2`.
    guard(|| unsafe {
        let (domain, info) = (super::of(domain)?, InfoRef::new(info).ok_or(Errno::INVAL)?);
        let below = |Lower { id, ops, .. }: &Lower, info: &Info| {
            let (lower, mut endpoint) = (id.as_fid().cast(), ptr::null_mut());
            match flags {
                0 => call!(ops.endpoint, lower, info.as_ptr(), &mut endpoint, context),
                _ => call!(ops.endpoint2, lower, info.as_ptr(), &mut endpoint, flags, context),
            }?;
            if endpoint.is_null() { Err(Errno::OTHER) } else { Ok(endpoint) }
        };
        output(out, || match (domain.layer, info.endpoint_type()) {
            (Layer::Core, sys::FI_EP_MSG) => gate::endpoint::open(domain, info, &below),
            (Layer::Rxm, sys::FI_EP_RDM) => facade::endpoint::open(domain, info, &below),
            _ => Err(Errno::INVAL),
        })
    })
}

/// Its contexts would have no gate.
extern "C" fn no_scalable_endpoint(
    _: *mut sys::fid_domain,
    _: *mut sys::fi_info,
    _: *mut *mut sys::fid_ep,
    _: *mut c_void,
) -> c_int {
    -Errno::NOSYS.0
}
