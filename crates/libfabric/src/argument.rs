//! The pointers that C passes as arguments.

use std::ffi::{CStr, c_char};
use std::slice;

use crate::error::{Errno, Result};

/// The bytes that C passes as a pointer and a length.
///
/// # Safety
/// `data` is null or points to `len` readable bytes.
pub(crate) unsafe fn bytes<'a, T>(data: *const T, len: usize) -> Result<&'a [u8]> {
    if len == 0 {
        return Ok(&[]);
    }
    if data.is_null() {
        return Err(Errno::INVAL);
    }
    // SAFETY: the pointer is not null, so the caller guarantees the bytes.
    Ok(unsafe { slice::from_raw_parts(data.cast(), len) })
}

/// The string that C passes, unless the pointer is null.
///
/// # Safety
/// `text` is null or terminated.
pub unsafe fn string<'a>(text: *const c_char) -> Option<&'a CStr> {
    // SAFETY: the pointer is not null, so the caller guarantees the terminator.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) })
}

/// Stores a result through an out-pointer, which is checked before `make` runs.
///
/// # Safety
/// `out` is null or writable.
pub unsafe fn output<T>(out: *mut T, make: impl FnOnce() -> Result<T>) -> Result<()> {
    if out.is_null() {
        return Err(Errno::INVAL);
    }
    let value = make()?;
    // SAFETY: the pointer is not null, so the caller guarantees the room.
    unsafe { out.write_unaligned(value) };
    Ok(())
}
