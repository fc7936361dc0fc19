//! A shared receive context of the core. Like a region that names no key, it has its domain's.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use authkey_proto::Key;

use crate::abi::object::{self, Below, Id, Object, Patch};
use crate::abi::table::call;
use crate::abi::{Errno, Result, sys};
use crate::domain::{Compartment, Domain};
use crate::report;
use crate::sentry::{Guarded, Sentry};
use crate::tap::Siblings;

struct SharedReceive {
    sentry: Arc<Sentry>,
    siblings: Siblings,
    compartment: Arc<Compartment>,
}

impl Guarded for SharedReceive {
    fn sentry(&self) -> Option<&Arc<Sentry>> {
        Some(&self.sentry)
    }
}

impl Object for SharedReceive {
    fn close(&self, close_below: &dyn Fn() -> Result<()>) -> Result<()> {
        self.sentry.close(close_below)
    }

    unsafe fn bind(&self, below: &Below, other: *mut sys::fid, flags: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.siblings.bind(&self.compartment, below, other, flags) }
    }
}

/// # Safety
/// The arguments are valid for `fi_srx_context`.
pub unsafe fn open(
    domain: &Arc<Domain>,
    attr: *mut sys::fi_rx_attr,
    context: *mut c_void,
) -> Result<*mut sys::fid_ep> {
    let (compartment, mut object) = (domain.compartment(domain.defaults.memory)?, ptr::null_mut());
    let (lower, sentry) = (compartment.lower, Sentry::new(compartment.key));
    // SAFETY: the caller's promise; the new context is ours alone until we return it.
    unsafe {
        call!(lower.ops.srx_ctx, lower.id.as_fid().cast(), attr, &mut object, context)?;
        sentry.attach::<SharedReceive>(domain, Id::of(object));
        let siblings = Siblings::default();
        Patch::default()
            .apply(object, SharedReceive { sentry: sentry.clone(), siblings, compartment });
    }
    sentry.arm();
    Ok(object)
}

/// Refuses to let an endpoint of `key` fill the buffers of another key's context.
///
/// # Safety
/// `other` is open.
pub unsafe fn check(other: *mut sys::fid, key: Key) -> Result<()> {
    // SAFETY: the caller's promise.
    match unsafe { object::state::<SharedReceive>(other) } {
        Ok(context) if context.compartment.key != key => Err(report::error(
            Errno::KEYREJECTED,
            "a shared receive context has its domain's auth_key, and this endpoint has another; \
             post receives on the endpoint itself",
        )),
        _ => Ok(()),
    }
}
