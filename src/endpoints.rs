//! Routes every way of opening an endpoint in a lower provider's domain through its state.

use std::ffi::{c_int, c_void};
use std::ptr;

use crate::abi::object::{self, Object};
use crate::abi::table::call;
use crate::abi::{Errno, Info, InfoRef, Result, guard, output, sys};

/// Opens an endpoint of the lower provider.
pub type OpenBelow<'a> = &'a dyn Fn(&Info) -> Result<*mut sys::fid_ep>;

/// The state of a domain whose endpoints we prepare.
pub trait Opener: Object {
    /// The lower domain's own table.
    fn lower_ops(&self) -> &sys::fi_ops_domain;

    /// `fi_endpoint`.
    ///
    /// # Safety
    /// The info's handle is null, a request's or an open object, and `below` gives a new endpoint.
    unsafe fn open_endpoint(
        &self,
        info: InfoRef<'_>,
        below: OpenBelow<'_>,
    ) -> Result<*mut sys::fid_ep>;
}

/// Edits the table of a domain whose state will be an `S`.
pub fn route<S: Opener>(ops: &mut sys::fi_ops_domain) {
    ops.endpoint = Some(endpoint::<S>);
    ops.endpoint2 = Some(endpoint2::<S>);
    ops.scalable_ep = Some(no_scalable_endpoint);
}

unsafe extern "C" fn endpoint<S: Opener>(
    domain: *mut sys::fid_domain,
    info: *mut sys::fi_info,
    out: *mut *mut sys::fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: no flags is what `fi_endpoint` means.
    unsafe { endpoint2::<S>(domain, info, out, 0, context) }
}

unsafe extern "C" fn endpoint2<S: Opener>(
    domain: *mut sys::fid_domain,
    info: *mut sys::fi_info,
    out: *mut *mut sys::fid_ep,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: libfabric passes the arguments of `fi_endpoint2`.
    guard(|| unsafe {
        let state = object::state::<S>(domain)?;
        let below = |info: &Info| {
            let (ops, mut endpoint) = (state.lower_ops(), ptr::null_mut());
            match flags {
                0 => call!(ops.endpoint, domain, info.as_ptr(), &mut endpoint, context),
                _ => call!(ops.endpoint2, domain, info.as_ptr(), &mut endpoint, flags, context),
            }?;
            if endpoint.is_null() { Err(Errno::OTHER) } else { Ok(endpoint) }
        };
        output(out, || state.open_endpoint(InfoRef::new(info).ok_or(Errno::INVAL)?, &below))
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
