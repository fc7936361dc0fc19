//! Makes an injected write honour its endpoint's `FI_DELIVERY_COMPLETE`.
//!
//! rxm drops that flag (`rxm_ep_inject_write` in rxm_rma.c), so on tcp it counts such a write as done
//! once the socket has it. MPICH and its relatives inject each small put, and `MPI_Win_flush` would
//! return before the target had the data. MPICH's variable against that,
//! `MPIR_CVAR_CH4_OFI_DISABLE_INJECT_WRITE`, is never read (4.3 and 5.0).

use std::ffi::c_void;

use crate::abi::table::{self, call};
use crate::abi::{Result, guard_count, sys};

/// Turns the endpoint's injected writes into `fi_writemsg`, which passes the flag on.
///
/// # Safety
/// `endpoint` is rxm's, and no call is using it. It reports only the completions that are asked for.
pub unsafe fn complete_on_delivery(endpoint: *mut sys::fid_ep) {
    // SAFETY: the caller's promise. rxm never writes through this pointer, or frees it.
    unsafe {
        let ours = sys::fi_ops_rma {
            inject: Some(inject),
            injectdata: Some(inject_with_data),
            ..table::copy((*endpoint).rma)
        };
        (*endpoint).rma = std::ptr::from_ref(table::share(ours)).cast_mut();
    }
}

unsafe extern "C" fn inject(
    endpoint: *mut sys::fid_ep,
    buffer: *const c_void,
    len: usize,
    peer: sys::fi_addr_t,
    addr: u64,
    key: u64,
) -> isize {
    // SAFETY: the arguments are those of `fi_inject_write`.
    guard_count(|| unsafe {
        write(endpoint, buffer, peer, sys::fi_rma_iov { addr, len, key }, None)
    })
}

unsafe extern "C" fn inject_with_data(
    endpoint: *mut sys::fid_ep,
    buffer: *const c_void,
    len: usize,
    data: u64,
    peer: sys::fi_addr_t,
    addr: u64,
    key: u64,
) -> isize {
    // SAFETY: the arguments are those of `fi_inject_writedata`.
    guard_count(|| unsafe {
        write(endpoint, buffer, peer, sys::fi_rma_iov { addr, len, key }, Some(data))
    })
}

/// # Safety
/// `endpoint` is open, and `buffer` is as long as `target`.
unsafe fn write(
    endpoint: *mut sys::fid_ep,
    buffer: *const c_void,
    peer: sys::fi_addr_t,
    target: sys::fi_rma_iov,
    data: Option<u64>,
) -> Result<usize> {
    let source = sys::iovec { iov_base: buffer.cast_mut(), iov_len: target.len };
    let message = sys::fi_msg_rma {
        msg_iov: &source,
        iov_count: 1,
        addr: peer,
        rma_iov: &target,
        rma_iov_count: 1,
        data: data.unwrap_or(0),
        ..Default::default()
    };
    let with_data = if data.is_some() { sys::FI_REMOTE_CQ_DATA } else { 0 };
    let flags = u64::from(sys::FI_INJECT | sys::FI_DELIVERY_COMPLETE | with_data);
    // SAFETY: the caller's promise. With `FI_INJECT` the message is copied.
    unsafe { call!(table::copy((*endpoint).rma).writemsg, endpoint, &message, flags) }
}
