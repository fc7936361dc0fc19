//! The C boundary: error codes, the panic guard, and safe handles on libfabric's objects.

pub mod address;
mod deadline;
mod event;
mod info;
mod library;
pub mod lower;
pub mod object;
pub mod table;

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};

pub use authkey_io::lock;
pub use libfabric_sys as sys;

pub use self::deadline::{Deadline, as_timeout};
pub use self::event::{Event, Failure};
pub use self::info::{Info, InfoRef, KeyField};
pub use self::library::{CORE_ONLY, INCLUDE_HIDDEN};

/// The first API with `auth_key`, with bits for memory registration, and with buffers for error data.
pub const API_1_5: u32 = 1 << 16 | 5;

/// A libfabric error number, positive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub c_int);

pub type Result<T> = std::result::Result<T, Errno>;

impl Errno {
    pub const ACCES: Self = Self(libc::EACCES);
    pub const AGAIN: Self = Self(libc::EAGAIN);
    pub const ALREADY: Self = Self(libc::EALREADY);
    pub const AVAIL: Self = Self(sys::FI_EAVAIL as c_int);
    pub const BADSTATE: Self = Self(sys::FI_EOPBADSTATE as c_int);
    pub const BUSY: Self = Self(libc::EBUSY);
    pub const CANCELED: Self = Self(libc::ECANCELED);
    pub const CONNREFUSED: Self = Self(libc::ECONNREFUSED);
    pub const CONNRESET: Self = Self(libc::ECONNRESET);
    pub const INVAL: Self = Self(libc::EINVAL);
    pub const IO: Self = Self(libc::EIO);
    pub const KEYREJECTED: Self = Self(libc::EKEYREJECTED);
    pub const NODATA: Self = Self(libc::ENODATA);
    pub const NOENT: Self = Self(libc::ENOENT);
    pub const NOEQ: Self = Self(sys::FI_ENOEQ as c_int);
    pub const NOKEY: Self = Self(sys::FI_ENOKEY as c_int);
    pub const NOMEM: Self = Self(libc::ENOMEM);
    pub const NOSPC: Self = Self(libc::ENOSPC);
    pub const NOSYS: Self = Self(libc::ENOSYS);
    pub const NOTCONN: Self = Self(libc::ENOTCONN);
    pub const OPNOTSUPP: Self = Self(libc::EOPNOTSUPP);
    pub const OTHER: Self = Self(sys::FI_EOTHER as c_int);
    pub const TIMEDOUT: Self = Self(libc::ETIMEDOUT);
    pub const TOOSMALL: Self = Self(sys::FI_ETOOSMALL as c_int);
}

impl From<std::io::Error> for Errno {
    fn from(error: std::io::Error) -> Self {
        error.raw_os_error().map_or(Self::OTHER, Self)
    }
}

impl From<rustix::io::Errno> for Errno {
    fn from(error: rustix::io::Errno) -> Self {
        Self(error.raw_os_error())
    }
}

/// What a libfabric call returns: zero or a count, or a negated error number.
pub trait Status: Copy {
    fn from_errno(errno: Errno) -> Self;
    fn into_result(self) -> Result<usize>;
}

impl Status for c_int {
    fn from_errno(errno: Errno) -> Self {
        -errno.0
    }

    fn into_result(self) -> Result<usize> {
        (self as isize).into_result()
    }
}

impl Status for isize {
    fn from_errno(errno: Errno) -> Self {
        -errno.0 as isize
    }

    fn into_result(self) -> Result<usize> {
        usize::try_from(self).map_err(|_| Errno(-self as c_int))
    }
}

/// Runs the body of a function that C calls. A panic becomes an error, never an unwind or a zero.
pub fn guard(body: impl FnOnce() -> Result<()>) -> c_int {
    guard_count(|| body().map(|()| 0)) as c_int
}

/// [`guard`], for a function that returns a count.
pub fn guard_count(body: impl FnOnce() -> Result<usize>) -> isize {
    match catch_unwind(AssertUnwindSafe(body)).unwrap_or(Err(Errno::OTHER)) {
        Ok(count) => count as isize,
        Err(errno) if errno.0 > 0 => isize::from_errno(errno),
        // A failure whose number was lost must not pass for success or a count.
        Err(_) => isize::from_errno(Errno::OTHER),
    }
}

/// The bytes that C passes as a pointer and a length.
///
/// # Safety
/// `data` is null or points to `len` readable bytes.
pub unsafe fn bytes<'a, T>(data: *const T, len: usize) -> Result<&'a [u8]> {
    match (data.is_null(), len) {
        (_, 0) => Ok(&[]),
        (true, _) => Err(Errno::INVAL),
        // SAFETY: the caller's promise.
        (false, _) => Ok(unsafe { std::slice::from_raw_parts(data.cast(), len) }),
    }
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
    // SAFETY: the caller's promise.
    unsafe { out.write_unaligned(value) };
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_is_an_error_and_never_success() {
        assert_eq!(guard(|| Ok(())), 0);
        assert_eq!(guard(|| Err(Errno::ACCES)), -13);
        assert_eq!(guard(|| panic!("a bug")), -256);
        assert_eq!(guard_count(|| panic!("a bug")), -256);
        assert_eq!(guard(|| Err(Errno(0))), -256);
        assert_eq!(guard_count(|| Err(Errno(-5))), -256);
    }
}
