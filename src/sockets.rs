//! Looks at the TCP sockets that the core has opened in this process.

#![expect(unsafe_code, reason = "the core gives out no descriptor, so they are found by number")]

use std::ffi::c_int;
use std::fs;
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd, RawFd};

use libfabric::address::canonical;
use rustix::net::{getpeername, getsockname};

/// A connected IP socket, as it was when it was found.
#[derive(Clone, Copy, PartialEq)]
pub struct Socket {
    pub fd: RawFd,
    pub local: SocketAddr,
    pub peer: SocketAddr,
}

impl Socket {
    /// The socket with this number, if there is one. One that was reset has no peer, and so is none.
    pub fn with_number(fd: RawFd) -> Option<Self> {
        // SAFETY: these queries disturb no descriptor, and fail on one that is closed.
        let socket = (fd >= 0).then(|| unsafe { BorrowedFd::borrow_raw(fd) })?;
        let peer = getpeername(socket).ok()??.try_into().ok()?;
        let local = getsockname(socket).ok()?.try_into().ok()?;
        Some(Self { fd, local: canonical(local), peer: canonical(peer) })
    }

    /// Every one of this process.
    pub fn all() -> impl Iterator<Item = Self> {
        let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
        entries.filter_map(|entry| Self::with_number(entry.file_name().to_str()?.parse().ok()?))
    }

    pub fn is_connected(self) -> bool {
        Self::with_number(self.fd) == Some(self)
    }

    /// How many bytes the peer has acknowledged, or `None` while the kernel holds more.
    pub fn bytes_delivered(self) -> Option<u64> {
        // The place of `tcpi_bytes_acked` in the kernel's `struct tcp_info`, which libc's copy lacks.
        const BYTES_ACKED: usize = 15;
        let mut unsent: c_int = 0;
        let mut info = [0u64; BYTES_ACKED + 1];
        let mut len = size_of_val(&info) as libc::socklen_t;
        // SAFETY: the queries store one `int` and at most `len` bytes, and disturb no descriptor.
        unsafe {
            libc::ioctl(self.fd, libc::TIOCOUTQ, &raw mut unsent);
            libc::getsockopt(
                self.fd,
                libc::SOL_TCP,
                libc::TCP_INFO,
                (&raw mut info).cast(),
                &mut len,
            );
        }
        (unsent == 0).then_some(info[BYTES_ACKED])
    }
}

/// A descriptor of our own for whatever `fd` is now.
pub fn duplicate(fd: RawFd) -> Option<OwnedFd> {
    // SAFETY: the call gives a new descriptor or fails, and leaves `fd` as it is.
    unsafe {
        let copy = libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 0);
        (copy >= 0).then(|| OwnedFd::from_raw_fd(copy))
    }
}
