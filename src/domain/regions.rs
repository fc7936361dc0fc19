//! Registers each memory region in the compartment of its key.

use std::ffi::{c_int, c_void};
use std::ptr;

use authkey_proto::Key;

use super::{Lower, ledger};
use crate::abi::table::call;
use crate::abi::{Errno, KeyField, Result, guard, output, sys};
use crate::{keys, report};

/// libfabric 2's flag for a key that an address vector holds.
const FI_AUTH_KEY: u64 = 1 << 57;

pub fn route(ops: &mut sys::fi_ops_mr) {
    ops.reg = Some(reg);
    ops.regv = Some(regv);
    ops.regattr = Some(regattr);
}

/// # Safety
/// `domain` is open, `out` is null or writable, and `call` is a registration that it may repeat.
unsafe fn register(
    domain: *mut sys::fid,
    key: Option<Key>,
    out: *mut *mut sys::fid_mr,
    call: impl Fn(&sys::fi_ops_mr, *mut sys::fid, *mut *mut sys::fid_mr) -> Result<usize>,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        let domain = super::of(domain)?;
        output(out, || {
            let compartment = domain.compartment(key.unwrap_or(domain.defaults.memory))?;
            ledger::enter(domain, &compartment, || {
                let (Lower { id, mr, .. }, mut region) = (&compartment.lower, ptr::null_mut());
                call(mr, id.as_fid(), &mut region)?;
                if region.is_null() { Err(Errno::OTHER) } else { Ok(region) }
            })
        })
    }
}

macro_rules! keyless {
    ($($name:ident($memory:ty);)*) => {$(
        unsafe extern "C" fn $name(
            domain: *mut sys::fid,
            memory: $memory,
            size: usize,
            access: u64,
            offset: u64,
            rkey: u64,
            flags: u64,
            out: *mut *mut sys::fid_mr,
            context: *mut c_void,
        ) -> c_int {
            // SAFETY: the arguments pass unchanged to the lower provider's own call.
            guard(|| unsafe {
                register(domain, None, out, |ops, lower, out| {
                    call!(ops.$name, lower, memory, size, access, offset, rkey, flags, out, context)
                })
            })
        }
    )*};
}

keyless! {
    reg(*const c_void);
    regv(*const sys::iovec);
}

unsafe extern "C" fn regattr(
    domain: *mut sys::fid,
    attr: *const sys::fi_mr_attr,
    flags: u64,
    out: *mut *mut sys::fid_mr,
) -> c_int {
    // SAFETY: libfabric passes the arguments of `fi_mr_regattr`. The attribute's size varies with
    // the application's release, so it is read by field and passed on as it is.
    guard(|| unsafe {
        if attr.is_null() {
            return Err(Errno::INVAL);
        }
        if flags & FI_AUTH_KEY != 0 {
            return Err(report::error(
                Errno::INVAL,
                "FI_AUTH_KEY is not supported; put the key's bytes in auth_key",
            ));
        }
        let key = keys::read(KeyField::new((*attr).auth_key, (*attr).auth_key_size))?;
        register(domain, key, out, |ops, lower, out| call!(ops.regattr, lower, attr, flags, out))
    })
}
