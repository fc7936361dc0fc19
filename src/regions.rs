//! Holds the keys of memory regions to their domain's. The regions themselves are the lower
//! provider's, untouched.

use std::ffi::c_int;

use crate::abi::object::{self, Object, Patch};
use crate::abi::table::call;
use crate::abi::{Errno, KeyField, guard, sys};
use crate::keys::{self, DomainKey};
use crate::report;

/// libfabric 2's flag for a key that an address vector holds.
const FI_AUTH_KEY: u64 = 1 << 57;

/// The state of a domain in which the application registers memory.
pub trait Registrar: Object {
    /// Its key, and the table that [`check_keys`] gave.
    fn registrar(&self) -> Option<(&DomainKey, &sys::fi_ops_mr)>;
}

/// Routes `fi_mr_regattr`, the one call that can name a key, through a check.
///
/// # Safety
/// `patch` will be applied to `domain`, with an `S`.
pub unsafe fn check_keys<S: Registrar>(
    patch: &mut Patch,
    domain: *mut sys::fid_domain,
) -> sys::fi_ops_mr {
    // SAFETY: the caller's promise.
    unsafe { patch.table(&raw mut (*domain).mr, |ops| ops.regattr = Some(register::<S>)) }
}

unsafe extern "C" fn register<S: Registrar>(
    domain: *mut sys::fid,
    attr: *const sys::fi_mr_attr,
    flags: u64,
    out: *mut *mut sys::fid_mr,
) -> c_int {
    // SAFETY: libfabric passes the arguments of `fi_mr_regattr`. The attribute's size varies with
    // the application's release, so it is read by field and passed on as it is.
    guard(|| unsafe {
        let (domain_key, ops) = object::state::<S>(domain)?.registrar().ok_or(Errno::INVAL)?;
        if attr.is_null() {
            return Err(Errno::INVAL);
        }
        if flags & FI_AUTH_KEY != 0 {
            return Err(report::error(
                Errno::INVAL,
                "FI_AUTH_KEY is not supported; put the key's bytes in auth_key",
            ));
        }
        if let Some(key) = keys::read(KeyField::new((*attr).auth_key, (*attr).auth_key_size))? {
            domain_key.claim(Some(key))?;
        }
        call!(ops.regattr, domain, attr, flags, out).map(drop)
    })
}
