//! Data tables that ask a [`DataCheck`] before each operation.

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::slice;
use std::sync::{Arc, OnceLock};

use libfabric_sys::{
    self as sys, fi_addr_t, fi_datatype, fi_ioc, fi_msg, fi_msg_atomic, fi_msg_rma, fi_msg_tagged,
    fi_op, iovec,
};

use crate::entry_points;
use crate::error::{Errno, Result};
use crate::fid;
use crate::mr::Descriptor;
use crate::object::Object;
use crate::table::{self, Table, call};

/// Decides whether an endpoint's data calls may go ahead.
pub trait DataCheck: Send + Sync {
    /// Judges one operation by its destination, which a receive lacks, and its descriptors.
    fn check(&self, to: Option<fi_addr_t>, descriptors: &[&[Descriptor]]) -> Result<()>;
}

impl Object<sys::fid_ep> {
    /// Sends the endpoint's data calls past `check`, which must be the same each time. A provider
    /// may change its tables until the endpoint is enabled, so this must come later.
    pub fn check_data_calls(&self, check: &Arc<impl DataCheck + 'static>) {
        // SAFETY: the endpoint is open, and owns the tables until it is dropped.
        unsafe {
            CheckedTables::of(&self.extra.checked, self.as_ptr(), check)
                .install(self.as_ptr(), true)
        }
    }

    /// Gives the endpoint the lower provider's own data tables back.
    pub fn stop_checking_data_calls(&self) {
        if let Some(tables) = self.extra.checked.get() {
            // SAFETY: the endpoint is open, and the tables were made from its own.
            unsafe { tables.install(self.as_ptr(), false) }
        }
    }
}

/// One data table of an endpoint, and our table for it. Ours is not shared with other endpoints,
/// because verbs edits the message table each time that one is enabled (`vrb_ep_enable`).
struct Replacement<T> {
    lower: *mut T,
    ours: UnsafeCell<T>,
}

// SAFETY: we change neither table after it has been made.
unsafe impl<T: Table> Send for Replacement<T> {}
// SAFETY: the same reason holds.
unsafe impl<T: Table> Sync for Replacement<T> {}

const RECEIVE: Option<fi_addr_t> = None;

type In = *const c_void;
type Any = *mut c_void;
type List = *mut Descriptor;

fn one(descriptor: &Descriptor) -> &[Descriptor] {
    slice::from_ref(descriptor)
}

/// # Safety
/// `descriptors` is null or has `count` entries.
unsafe fn many<'a>(descriptors: List, count: usize) -> &'a [Descriptor] {
    // SAFETY: the pointer is not null, so the caller guarantees the entries.
    if descriptors.is_null() { &[] } else { unsafe { slice::from_raw_parts(descriptors, count) } }
}

/// The descriptors in any kind of message.
macro_rules! within {
    ($msg:ident) => {
        many((*$msg).desc, (*$msg).iov_count)
    };
}

/// Takes each table with its calls. For each call it takes the arguments after the endpoint, and
/// then where the destination and the descriptors are among them.
macro_rules! checked_tables {
    ($($table:ident: $table_type:ident {
        $($name:ident($($argument:ident: $type:ty),*) => $destination:expr $(, $descriptors:expr)*;)*
    })*) => {
        /// The checking tables of one endpoint.
        pub struct CheckedTables {
            check: Arc<dyn DataCheck>,
            $($table: Replacement<sys::$table_type>,)*
        }

        impl CheckedTables {
            /// The tables in `slot`, which are made on first use.
            ///
            /// # Safety
            /// `endpoint` is open.
            unsafe fn of<'a>(
                slot: &'a OnceLock<Box<Self>>,
                endpoint: *mut sys::fid_ep,
                check: &Arc<impl DataCheck + 'static>,
            ) -> &'a Self {
                slot.get_or_init(|| Box::new(Self {
                    check: check.clone(),
                    // SAFETY: the endpoint is open, and still has its own tables.
                    $($table: unsafe {
                        let lower = (*endpoint).$table;
                        let mut ours = table::copy(lower);
                        $(ours.$name = Some($table::$name);)*
                        Replacement { lower, ours: UnsafeCell::new(ours) }
                    },)*
                }))
            }

            /// # Safety
            /// `endpoint` is open, and these tables were made from its own.
            unsafe fn install(&self, endpoint: *mut sys::fid_ep, checked: bool) {$(
                let Replacement { lower, ours } = &self.$table;
                if !lower.is_null() {
                    let table = if checked { ours.get() } else { *lower };
                    // SAFETY: the endpoint is open, and both tables last as long as it does.
                    unsafe { table::install(&raw mut (*endpoint).$table, table) };
                }
            )*}
        }

        $(mod $table {
            use crate::ep::checked::*;

            entry_points! {$(
                pub fn $name(endpoint: *mut sys::fid_ep, $($argument: $type),*) -> isize {
                    let tables = fid::patched(endpoint)?.extra.checked.get().ok_or(Errno::BADSTATE)?;
                    tables.check.check($destination.into(), &[$($descriptors),*])?;
                    call!(tables.$table.lower, $name(endpoint, $($argument),*))
                }
            )*}
        })*
    };
}

#[rustfmt::skip]
checked_tables! {
    msg: fi_ops_msg {
        recv(buf: Any, len: usize, desc: Any, from: fi_addr_t, context: Any)
            => RECEIVE, one(&desc);
        recvv(iov: *const iovec, desc: List, count: usize, from: fi_addr_t, context: Any)
            => RECEIVE, many(desc, count);
        recvmsg(msg: *const fi_msg, flags: u64) => RECEIVE, within!(msg);
        send(buf: In, len: usize, desc: Any, to: fi_addr_t, context: Any) => to, one(&desc);
        sendv(iov: *const iovec, desc: List, count: usize, to: fi_addr_t, context: Any)
            => to, many(desc, count);
        sendmsg(msg: *const fi_msg, flags: u64) => (*msg).addr, within!(msg);
        inject(buf: In, len: usize, to: fi_addr_t) => to;
        senddata(buf: In, len: usize, desc: Any, data: u64, to: fi_addr_t, context: Any)
            => to, one(&desc);
        injectdata(buf: In, len: usize, data: u64, to: fi_addr_t) => to;
    }
    tagged: fi_ops_tagged {
        recv(buf: Any, len: usize, desc: Any, from: fi_addr_t, tag: u64, ignore: u64, context: Any)
            => RECEIVE, one(&desc);
        recvv(iov: *const iovec, desc: List, count: usize, from: fi_addr_t, tag: u64, ignore: u64,
            context: Any) => RECEIVE, many(desc, count);
        recvmsg(msg: *const fi_msg_tagged, flags: u64) => RECEIVE, received(msg, flags);
        send(buf: In, len: usize, desc: Any, to: fi_addr_t, tag: u64, context: Any)
            => to, one(&desc);
        sendv(iov: *const iovec, desc: List, count: usize, to: fi_addr_t, tag: u64, context: Any)
            => to, many(desc, count);
        sendmsg(msg: *const fi_msg_tagged, flags: u64) => (*msg).addr, within!(msg);
        inject(buf: In, len: usize, to: fi_addr_t, tag: u64) => to;
        senddata(buf: In, len: usize, desc: Any, data: u64, to: fi_addr_t, tag: u64, context: Any)
            => to, one(&desc);
        injectdata(buf: In, len: usize, data: u64, to: fi_addr_t, tag: u64) => to;
    }
    rma: fi_ops_rma {
        read(buf: Any, len: usize, desc: Any, to: fi_addr_t, at: u64, key: u64, context: Any)
            => to, one(&desc);
        readv(iov: *const iovec, desc: List, count: usize, to: fi_addr_t, at: u64, key: u64,
            context: Any) => to, many(desc, count);
        readmsg(msg: *const fi_msg_rma, flags: u64) => (*msg).addr, within!(msg);
        write(buf: In, len: usize, desc: Any, to: fi_addr_t, at: u64, key: u64, context: Any)
            => to, one(&desc);
        writev(iov: *const iovec, desc: List, count: usize, to: fi_addr_t, at: u64, key: u64,
            context: Any) => to, many(desc, count);
        writemsg(msg: *const fi_msg_rma, flags: u64) => (*msg).addr, within!(msg);
        inject(buf: In, len: usize, to: fi_addr_t, at: u64, key: u64) => to;
        writedata(buf: In, len: usize, desc: Any, data: u64, to: fi_addr_t, at: u64, key: u64,
            context: Any) => to, one(&desc);
        injectdata(buf: In, len: usize, data: u64, to: fi_addr_t, at: u64, key: u64) => to;
    }
    atomic: fi_ops_atomic {
        write(buf: In, count: usize, desc: Any, to: fi_addr_t, at: u64, key: u64,
            datatype: fi_datatype, op: fi_op, context: Any) => to, one(&desc);
        writev(iov: *const fi_ioc, desc: List, count: usize, to: fi_addr_t, at: u64, key: u64,
            datatype: fi_datatype, op: fi_op, context: Any) => to, many(desc, count);
        writemsg(msg: *const fi_msg_atomic, flags: u64) => (*msg).addr, within!(msg);
        inject(buf: In, count: usize, to: fi_addr_t, at: u64, key: u64,
            datatype: fi_datatype, op: fi_op) => to;
        readwrite(buf: In, count: usize, desc: Any, result: Any, result_desc: Any,
            to: fi_addr_t, at: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Any)
            => to, one(&desc), one(&result_desc);
        readwritev(iov: *const fi_ioc, desc: List, count: usize,
            results: *mut fi_ioc, result_desc: List, result_count: usize,
            to: fi_addr_t, at: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Any)
            => to, many(desc, count), many(result_desc, result_count);
        readwritemsg(msg: *const fi_msg_atomic,
            results: *mut fi_ioc, result_desc: List, result_count: usize, flags: u64)
            => (*msg).addr, within!(msg), many(result_desc, result_count);
        compwrite(buf: In, count: usize, desc: Any, compare: In, compare_desc: Any,
            result: Any, result_desc: Any,
            to: fi_addr_t, at: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Any)
            => to, one(&desc), one(&compare_desc), one(&result_desc);
        compwritev(iov: *const fi_ioc, desc: List, count: usize,
            compares: *const fi_ioc, compare_desc: List, compare_count: usize,
            results: *mut fi_ioc, result_desc: List, result_count: usize,
            to: fi_addr_t, at: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Any)
            => to, many(desc, count), many(compare_desc, compare_count),
                many(result_desc, result_count);
        compwritemsg(msg: *const fi_msg_atomic,
            compares: *const fi_ioc, compare_desc: List, compare_count: usize,
            results: *mut fi_ioc, result_desc: List, result_count: usize, flags: u64)
            => (*msg).addr, within!(msg), many(compare_desc, compare_count),
                many(result_desc, result_count);
    }
}

/// The descriptors of a tagged receive. One that only peeks or discards takes no buffer, and its
/// caller need not have set them.
///
/// # Safety
/// The arguments are those of `fi_trecvmsg`.
unsafe fn received<'a>(msg: *const fi_msg_tagged, flags: u64) -> &'a [Descriptor] {
    if flags & (u64::from(sys::FI_PEEK) | sys::FI_DISCARD) != 0 {
        return &[];
    }
    // SAFETY: the caller guarantees the message.
    unsafe { within!(msg) }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Unchecked;

    impl DataCheck for Unchecked {
        fn check(&self, _: Option<fi_addr_t>, _: &[&[Descriptor]]) -> Result<()> {
            Ok(())
        }
    }

    #[test]
    fn a_providers_edit_of_one_endpoints_table_reaches_no_other() {
        let mut lower = sys::fi_ops_msg::default();
        let mut both = [sys::fid_ep { msg: &raw mut lower, ..Default::default() }; 2];
        let endpoints = both.each_mut().map(std::ptr::from_mut);
        let slots = [OnceLock::new(), OnceLock::new()];
        // SAFETY: the endpoints and their tables outlive this block, and no entry is called.
        unsafe {
            for (slot, endpoint) in slots.iter().zip(endpoints) {
                CheckedTables::of(slot, endpoint, &Arc::new(Unchecked)).install(endpoint, true);
            }
            (*(*endpoints[0]).msg).recv = None;
            assert_eq!(endpoints.map(|endpoint| (*(*endpoint).msg).recv.is_some()), [false, true]);
        }
    }
}
