//! Transmit tables that check the destination, for an endpoint with a denied peer.

use std::ffi::c_void;

use super::endpoint::Endpoint;
use crate::abi::sys::{
    fi_addr_t, fi_datatype, fi_ioc, fi_msg, fi_msg_atomic, fi_msg_rma, fi_msg_tagged, fi_op, iovec,
};
use crate::abi::table::{Swap, call};
use crate::abi::{guard_count, object, sys};

type In = *const c_void;
type Any = *mut c_void;
type List = *mut *mut c_void;

/// Takes each table with its transmit calls: their arguments after the endpoint, and where the
/// destination is among them.
macro_rules! checked_tables {
    ($($table:ident: $table_type:ident {
        $($name:ident($($argument:ident: $type:ty),*) => $destination:expr;)*
    })*) => {
        /// Checking copies of one endpoint's tables, and plain copies to forward to.
        pub struct Checked {
            swaps: Vec<Swap>,
            $($table: sys::$table_type,)*
        }

        impl Checked {
            /// # Safety
            /// `endpoint` has an `Endpoint` state that owns the result, and is open at each
            /// `engage` and `release`.
            pub unsafe fn new(endpoint: *mut sys::fid_ep) -> Self {
                let mut swaps = Vec::new();
                // SAFETY: the caller's promise.
                $(let $table = unsafe {
                    let (swap, plain) = Swap::new(&raw mut (*endpoint).$table, |ops| {
                        $(ops.$name = Some($table::$name);)*
                    });
                    if !(*endpoint).$table.is_null() {
                        swaps.push(swap);
                    }
                    plain
                };)*
                Self { swaps, $($table,)* }
            }
        }

        $(mod $table {
            use super::*;

            $(pub unsafe extern "C" fn $name(endpoint: *mut sys::fid_ep, $($argument: $type),*) -> isize {
                // SAFETY: the arguments pass unchanged to rxm's own call, which reads the same.
                guard_count(|| unsafe {
                    let checked = object::state::<Endpoint>(endpoint)?.refusals.check($destination)?;
                    call!(checked.$table.$name, endpoint, $($argument),*)
                })
            })*
        })*
    };
}

#[rustfmt::skip]
checked_tables! {
    msg: fi_ops_msg {
        send(buf: In, len: usize, desc: Any, to: fi_addr_t, context: Any) => to;
        sendv(iov: *const iovec, desc: List, count: usize, to: fi_addr_t, context: Any) => to;
        sendmsg(msg: *const fi_msg, flags: u64) => (*msg).addr;
        inject(buf: In, len: usize, to: fi_addr_t) => to;
        senddata(buf: In, len: usize, desc: Any, data: u64, to: fi_addr_t, context: Any) => to;
        injectdata(buf: In, len: usize, data: u64, to: fi_addr_t) => to;
    }
    tagged: fi_ops_tagged {
        send(buf: In, len: usize, desc: Any, to: fi_addr_t, tag: u64, context: Any) => to;
        sendv(iov: *const iovec, desc: List, count: usize, to: fi_addr_t, tag: u64,
            context: Any) => to;
        sendmsg(msg: *const fi_msg_tagged, flags: u64) => (*msg).addr;
        inject(buf: In, len: usize, to: fi_addr_t, tag: u64) => to;
        senddata(buf: In, len: usize, desc: Any, data: u64, to: fi_addr_t, tag: u64,
            context: Any) => to;
        injectdata(buf: In, len: usize, data: u64, to: fi_addr_t, tag: u64) => to;
    }
    rma: fi_ops_rma {
        read(buf: Any, len: usize, desc: Any, to: fi_addr_t, at: u64, key: u64, context: Any) => to;
        readv(iov: *const iovec, desc: List, count: usize, to: fi_addr_t, at: u64, key: u64,
            context: Any) => to;
        readmsg(msg: *const fi_msg_rma, flags: u64) => (*msg).addr;
        write(buf: In, len: usize, desc: Any, to: fi_addr_t, at: u64, key: u64, context: Any) => to;
        writev(iov: *const iovec, desc: List, count: usize, to: fi_addr_t, at: u64, key: u64,
            context: Any) => to;
        writemsg(msg: *const fi_msg_rma, flags: u64) => (*msg).addr;
        inject(buf: In, len: usize, to: fi_addr_t, at: u64, key: u64) => to;
        writedata(buf: In, len: usize, desc: Any, data: u64, to: fi_addr_t, at: u64, key: u64,
            context: Any) => to;
        injectdata(buf: In, len: usize, data: u64, to: fi_addr_t, at: u64, key: u64) => to;
    }
    atomic: fi_ops_atomic {
        write(buf: In, count: usize, desc: Any, to: fi_addr_t, at: u64, key: u64,
            datatype: fi_datatype, op: fi_op, context: Any) => to;
        writev(iov: *const fi_ioc, desc: List, count: usize, to: fi_addr_t, at: u64, key: u64,
            datatype: fi_datatype, op: fi_op, context: Any) => to;
        writemsg(msg: *const fi_msg_atomic, flags: u64) => (*msg).addr;
        inject(buf: In, count: usize, to: fi_addr_t, at: u64, key: u64,
            datatype: fi_datatype, op: fi_op) => to;
        readwrite(buf: In, count: usize, desc: Any, result: Any, result_desc: Any,
            to: fi_addr_t, at: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Any) => to;
        readwritev(iov: *const fi_ioc, desc: List, count: usize,
            results: *mut fi_ioc, result_desc: List, result_count: usize,
            to: fi_addr_t, at: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Any) => to;
        readwritemsg(msg: *const fi_msg_atomic,
            results: *mut fi_ioc, result_desc: List, result_count: usize, flags: u64) => (*msg).addr;
        compwrite(buf: In, count: usize, desc: Any, compare: In, compare_desc: Any,
            result: Any, result_desc: Any,
            to: fi_addr_t, at: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Any) => to;
        compwritev(iov: *const fi_ioc, desc: List, count: usize,
            compares: *const fi_ioc, compare_desc: List, compare_count: usize,
            results: *mut fi_ioc, result_desc: List, result_count: usize,
            to: fi_addr_t, at: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Any) => to;
        compwritemsg(msg: *const fi_msg_atomic,
            compares: *const fi_ioc, compare_desc: List, compare_count: usize,
            results: *mut fi_ioc, result_desc: List, result_count: usize, flags: u64) => (*msg).addr;
    }
}

impl Checked {
    pub fn engage(&self) {
        self.swaps.iter().for_each(Swap::engage);
    }

    pub fn release(&self) {
        self.swaps.iter().for_each(Swap::release);
    }
}
