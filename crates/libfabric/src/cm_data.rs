//! The room for connection data, of which the provider takes some for itself.

use std::ffi::{c_int, c_void};

use libfabric_sys as sys;

use crate::argument;
use crate::eq::MAX_CM_DATA;
use crate::error::{Errno, Result};
use crate::table::call;

const CM_DATA_SIZE: (c_int, c_int) =
    (sys::FI_OPT_ENDPOINT as c_int, sys::FI_OPT_CM_DATA_SIZE as c_int);

/// An active or passive endpoint of the core, and how many bytes of its connection data are ours.
pub(crate) struct CmEndpoint {
    pub ops: *mut sys::fi_ops_ep,
    pub fid: *mut sys::fid,
    pub reserved: usize,
}

impl CmEndpoint {
    /// `fi_getopt`, which leaves our bytes out of `FI_OPT_CM_DATA_SIZE`.
    ///
    /// # Safety
    /// The endpoint is open, and the arguments are those of `fi_getopt`.
    pub unsafe fn get_option(
        &self,
        (level, option): (c_int, c_int),
        value: *mut c_void,
        len: *mut usize,
    ) -> Result<()> {
        // SAFETY: the caller guarantees the arguments, and this option is a `size_t`.
        unsafe {
            argument::check_option_buffer((level, option), value, len)?;
            call!(self.ops, getopt(self.fid, level, option, value, len))?;
            if (level, option) == CM_DATA_SIZE {
                let size = value.cast::<usize>();
                let room = size.read_unaligned().min(MAX_CM_DATA);
                size.write_unaligned(room.saturating_sub(self.reserved));
            }
        }
        Ok(())
    }

    /// The application's connection data, unless it is longer than `FI_OPT_CM_DATA_SIZE` allows.
    ///
    /// # Safety
    /// The endpoint is open, and `data` is null or has `len` bytes.
    pub unsafe fn checked<'a>(&self, data: *const c_void, len: usize) -> Result<&'a [u8]> {
        let mut room = 0usize;
        // SAFETY: the option gets a `size_t`, and the caller guarantees the rest.
        unsafe {
            self.get_option(CM_DATA_SIZE, (&raw mut room).cast(), &mut size_of::<usize>())?;
            if len > room { Err(Errno::INVAL) } else { argument::bytes(data, len) }
        }
    }
}
