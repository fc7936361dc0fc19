//! The objects that endpoints are bound to. Each is the lower provider's own, with its data path
//! untouched.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use super::Domain;
use crate::abi::table::call;
use crate::abi::{Errno, Result, guard, output, sys};
use crate::facade::addresses;
use crate::gate::queue::Layer;
use crate::gate::shared_receive;
use crate::tap::{self, Attr};

pub fn route(ops: &mut sys::fi_ops_domain, layer: Layer, beneath_rxm: bool) {
    ops.cq_open = Some(open_queue);
    ops.cntr_open = Some(open_counter);
    match layer {
        Layer::Rxm => ops.av_open = Some(open_address_vector),
        Layer::Core if !beneath_rxm => ops.srx_ctx = Some(open_shared_receive),
        Layer::Core => {}
    }
}

unsafe extern "C" fn open_address_vector(
    domain: *mut sys::fid_domain,
    attr: *mut sys::fi_av_attr,
    out: *mut *mut sys::fid_av,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the arguments pass unchanged to rxm's own call, which stores a new object.
    guard(|| unsafe {
        attr.as_ref().ok_or(Errno::INVAL)?;
        call!(super::of(domain)?.home.ops.av_open, domain, attr, out, context)?;
        addresses::attach(*out, &*attr);
        Ok(())
    })
}

unsafe extern "C" fn open_queue(
    domain: *mut sys::fid_domain,
    attr: *mut sys::fi_cq_attr,
    out: *mut *mut sys::fid_cq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: libfabric passes the arguments of `fi_cq_open`.
    guard(|| unsafe {
        open_tapped(
            super::of(domain)?,
            Attr::Queue(*attr.as_ref().ok_or(Errno::INVAL)?),
            out,
            |ops| call!(ops.cq_open, domain, attr, out, context),
        )
    })
}

unsafe extern "C" fn open_counter(
    domain: *mut sys::fid_domain,
    attr: *mut sys::fi_cntr_attr,
    out: *mut *mut sys::fid_cntr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: libfabric passes the arguments of `fi_cntr_open`.
    guard(|| unsafe {
        open_tapped(
            super::of(domain)?,
            Attr::Counter(*attr.as_ref().ok_or(Errno::INVAL)?),
            out,
            |ops| call!(ops.cntr_open, domain, attr, out, context),
        )
    })
}

/// # Safety
/// `open` stores in `out` a new object with these attributes.
unsafe fn open_tapped<T>(
    domain: &Arc<Domain>,
    attr: Attr,
    out: *mut *mut T,
    open: impl FnOnce(&sys::fi_ops_domain) -> Result<usize>,
) -> Result<()> {
    open(&domain.home.ops)?;
    // SAFETY: the caller's promise.
    unsafe { tap::attach((*out).cast(), attr, domain) };
    Ok(())
}

unsafe extern "C" fn open_shared_receive(
    domain: *mut sys::fid_domain,
    attr: *mut sys::fi_rx_attr,
    out: *mut *mut sys::fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: libfabric passes the arguments of `fi_srx_context`.
    guard(|| unsafe { output(out, || shared_receive::open(super::of(domain)?, attr, context)) })
}
