//! libfabric's error numbers.

use std::ffi::c_int;

use libfabric_sys as sys;

/// A libfabric error number, positive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub c_int);

pub type Result<T> = std::result::Result<T, Errno>;

impl Errno {
    pub const ACCES: Self = Self(libc::EACCES);
    pub const ADDRINUSE: Self = Self(libc::EADDRINUSE);
    pub const ADDRNOTAVAIL: Self = Self(libc::EADDRNOTAVAIL);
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
    pub const MFILE: Self = Self(libc::EMFILE);
    pub const NFILE: Self = Self(libc::ENFILE);
    pub const NOCQ: Self = Self(sys::FI_ENOCQ as c_int);
    pub const NODATA: Self = Self(libc::ENODATA);
    pub const NOENT: Self = Self(libc::ENOENT);
    pub const NOEQ: Self = Self(sys::FI_ENOEQ as c_int);
    pub const NOKEY: Self = Self(sys::FI_ENOKEY as c_int);
    pub const NOMEM: Self = Self(libc::ENOMEM);
    pub const NOSPC: Self = Self(libc::ENOSPC);
    pub const NOSYS: Self = Self(libc::ENOSYS);
    /// A lower provider reported success, but opened no object. C sees `FI_EOTHER`.
    pub const NO_OBJECT: Self = Self(0);
    pub const NOTCONN: Self = Self(libc::ENOTCONN);
    pub const OPNOTSUPP: Self = Self(libc::EOPNOTSUPP);
    pub const OTHER: Self = Self(sys::FI_EOTHER as c_int);
    pub const PIPE: Self = Self(libc::EPIPE);
    pub const TIMEDOUT: Self = Self(libc::ETIMEDOUT);
    pub const TOOSMALL: Self = Self(sys::FI_ETOOSMALL as c_int);
    pub const TRUNC: Self = Self(sys::FI_ETRUNC as c_int);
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
pub(crate) trait Status {
    fn into_result(self) -> Result<usize>;
}

impl Status for c_int {
    fn into_result(self) -> Result<usize> {
        (self as isize).into_result()
    }
}

impl Status for isize {
    #[inline]
    fn into_result(self) -> Result<usize> {
        usize::try_from(self).map_err(|_| Errno(-self as c_int))
    }
}
