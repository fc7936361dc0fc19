//! Makes an injected write honour its endpoint's `FI_DELIVERY_COMPLETE`.

use std::ffi::c_void;

use libfabric_sys as sys;

use super::lower::Ep;
use crate::entry_points;
use crate::error::Result;
use crate::table::{self, call};

impl Ep {
    /// Turns the endpoint's injected writes into `fi_writemsg`, which passes the flag on. That leaves
    /// a completion unless the endpoint was bound with `FI_SELECTIVE_COMPLETION`.
    pub fn complete_injected_writes_on_delivery(&self) {
        // SAFETY: the endpoint is open. rxm never writes through this pointer, or frees it.
        unsafe {
            let slot = &raw mut (*self.as_ptr()).rma;
            let ours = sys::fi_ops_rma {
                inject: Some(inject),
                injectdata: Some(inject_with_data),
                ..table::copy(*slot)
            };
            table::install(slot, table::intern(ours));
        }
    }
}

entry_points! {
    fn inject(
        endpoint: *mut sys::fid_ep, buffer: *const c_void, len: usize, peer: sys::fi_addr_t,
        addr: u64, key: u64,
    ) -> isize {
        write(endpoint, buffer, peer, sys::fi_rma_iov { addr, len, key }, None)
    }

    fn inject_with_data(
        endpoint: *mut sys::fid_ep, buffer: *const c_void, len: usize, data: u64,
        peer: sys::fi_addr_t, addr: u64, key: u64,
    ) -> isize {
        write(endpoint, buffer, peer, sys::fi_rma_iov { addr, len, key }, Some(data))
    }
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
    // SAFETY: the caller guarantees the arguments. With `FI_INJECT` the message is copied.
    unsafe { call!((*endpoint).rma, writemsg(endpoint, &message, flags)) }
}
