//! An endpoint's control calls whose pointers and lengths the lower providers use unchecked.

use std::ffi::{c_int, c_void};

use libfabric_sys as sys;

use super::lower::EpTables;
use crate::table::{self, call};
use crate::{argument, entry_points, fid};

/// Gives tables like `tables`, in which those calls check their arguments first.
///
/// # Safety
/// The tables are an open endpoint's own.
pub(super) unsafe fn checked(tables: &EpTables) -> (sys::fi_ops_ep, sys::fi_ops_cm) {
    // SAFETY: the caller guarantees the tables.
    let (ops, cm) = unsafe { (table::copy(tables.ops), table::copy(tables.cm)) };
    (
        sys::fi_ops_ep { getopt: Some(getopt), setopt: Some(setopt), ..ops },
        sys::fi_ops_cm {
            setname: Some(setname),
            getname: Some(getname),
            getpeer: Some(getpeer),
            ..cm
        },
    )
}

entry_points! {
    fn getopt(
        fid: *mut sys::fid, level: c_int, option: c_int, value: *mut c_void, len: *mut usize,
    ) -> c_int {
        argument::check_option_buffer((level, option), value, len)?;
        let lower = fid::patched::<sys::fid_ep>(fid.cast())?;
        call!(lower.tables.ops, getopt(fid, level, option, value, len))
    }

    fn setopt(
        fid: *mut sys::fid, level: c_int, option: c_int, value: *const c_void, len: usize,
    ) -> c_int {
        argument::check_option((level, option), value, len)?;
        let lower = fid::patched::<sys::fid_ep>(fid.cast())?;
        call!(lower.tables.ops, setopt(fid, level, option, value, len))
    }

    fn setname(fid: *mut sys::fid, address: *mut c_void, len: usize) -> c_int {
        argument::bytes(address, len)?;
        call!(fid::patched::<sys::fid_ep>(fid.cast())?.tables.cm, setname(fid, address, len))
    }

    fn getname(fid: *mut sys::fid, address: *mut c_void, len: *mut usize) -> c_int {
        argument::check_buffer(address, len)?;
        call!(fid::patched::<sys::fid_ep>(fid.cast())?.tables.cm, getname(fid, address, len))
    }

    fn getpeer(endpoint: *mut sys::fid_ep, address: *mut c_void, len: *mut usize) -> c_int {
        argument::check_buffer(address, len)?;
        call!(fid::patched(endpoint)?.tables.cm, getpeer(endpoint, address, len))
    }
}
