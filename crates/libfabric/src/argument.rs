//! The pointers that C passes as arguments.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::os::fd::RawFd;
use std::slice;

use libfabric_sys as sys;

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

/// Checks a buffer for a result. It may be null if its length is zero, which asks for the size.
///
/// # Safety
/// `len` is null or readable.
pub(crate) unsafe fn check_buffer<T>(buffer: *mut T, len: *mut usize) -> Result<()> {
    // SAFETY: the caller guarantees the pointer.
    match unsafe { len.as_ref() } {
        Some(&len) if len == 0 || !buffer.is_null() => Ok(()),
        _ => Err(Errno::INVAL),
    }
}

/// Answers `FI_GETWAITOBJ` or `FI_GETWAIT` for a wait object of `FI_WAIT_POLLFD` that has only `fd`.
///
/// # Safety
/// `out` is what `command` takes.
pub(crate) unsafe fn describe_poll_list(command: u32, out: *mut c_void, fd: RawFd) -> Result<()> {
    // SAFETY: the caller guarantees the argument, and a list has the room that it states.
    unsafe {
        if command == sys::FI_GETWAITOBJ {
            return output(out.cast(), || Ok(sys::FI_WAIT_POLLFD));
        }
        let list = out.cast::<sys::fi_wait_pollfd>().as_mut().ok_or(Errno::INVAL)?;
        let has_room = list.nfds > 0;
        (list.change_index, list.nfds) = (1, 1);
        if !has_room {
            return Err(Errno::TOOSMALL);
        }
        output(list.fd, || Ok(sys::pollfd { fd, events: libc::POLLIN, revents: 0 }))
    }
}

/// Checks the arguments of `fi_getopt`.
///
/// # Safety
/// `len` is null or writable.
pub(crate) unsafe fn check_option_buffer(
    option: (c_int, c_int),
    value: *mut c_void,
    len: *mut usize,
) -> Result<()> {
    // SAFETY: the caller guarantees the length, which is used only once it is known not to be null.
    unsafe {
        check_buffer(value, len)?;
        if *len < min_size_of(option) {
            *len = min_size_of(option);
            return Err(Errno::TOOSMALL);
        }
    }
    Ok(())
}

/// Checks the arguments of `fi_setopt`.
pub(crate) fn check_option(option: (c_int, c_int), value: *const c_void, len: usize) -> Result<()> {
    if value.is_null() || len < min_size_of(option) { Err(Errno::INVAL) } else { Ok(()) }
}

/// rxm reads and writes these options' values whatever their length (`rxm_ep_getopt` in rxm_ep.c).
fn min_size_of((level, option): (c_int, c_int)) -> usize {
    let sizes = [sys::FI_OPT_MIN_MULTI_RECV, sys::FI_OPT_BUFFERED_MIN, sys::FI_OPT_BUFFERED_LIMIT];
    let is_size = level as u32 == sys::FI_OPT_ENDPOINT && sizes.contains(&(option as u32));
    if is_size { size_of::<usize>() } else { 0 }
}
