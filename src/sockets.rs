//! Looks at the TCP sockets that the core has opened in this process.

#![expect(unsafe_code, reason = "the core gives out no descriptor, so they are found by number")]

use std::ffi::c_int;
use std::fs::{self, File};
use std::io::{self, Seek};
use std::mem;
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::Mutex;
use std::time::Duration;

use authkey_io::lock;
use libfabric::Result;
use libfabric::address::canonical;
use libfabric::ep::Ep;
use rustix::event::{EventfdFlags, eventfd};
use rustix::net::{Shutdown, connect_unspec, getpeername, getsockname, shutdown, sockopt};

/// How far from an earlier socket's descriptor the next one's is looked for first.
const NEARBY_DESCRIPTORS: RawFd = 32;

/// The start of the kernel's `struct tcp_info`, of which libc's copy is too short.
#[repr(C)]
struct TcpInfo {
    _before_last_data_recv: [u32; 13],
    last_data_recv_ms: u32,
    _before_bytes_acked: [u32; 16],
    bytes_acked: u64,
    bytes_received: u64,
}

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
        let socket = (fd >= 0).then(|| borrow(fd))?;
        let peer = getpeername(socket).ok()??.try_into().ok()?;
        let local = getsockname(socket).ok()?.try_into().ok()?;
        Some(Self { fd, local: canonical(local), peer: canonical(peer) })
    }

    /// Every one of this process.
    pub fn all() -> impl Iterator<Item = Self> {
        let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
        entries.filter_map(|entry| Self::with_number(entry.file_name().to_str()?.parse().ok()?))
    }

    /// The one that `matches`. `near` is the number of an earlier find, and becomes this one's.
    ///
    /// The kernel gives out the lowest free number, and a knock's socket closes at once. Looking
    /// nearby first therefore spares a flood of knocks from listing every descriptor for each.
    pub fn find(near: &mut RawFd, matches: impl Fn(&Self) -> bool) -> Option<Self> {
        let last = *near;
        let nearby =
            (0..NEARBY_DESCRIPTORS).flat_map(|distance| [last + distance, last - 1 - distance]);
        let found = nearby.filter_map(Self::with_number).find(&matches);
        found.or_else(|| Self::all().find(matches)).inspect(|socket| *near = socket.fd)
    }

    /// The one that carries the connection of `endpoint`, if that is still up.
    pub fn of_endpoint(endpoint: &Ep) -> Option<Self> {
        static LAST_FOUND: Mutex<RawFd> = Mutex::new(0);
        let addresses = (endpoint.name().ok()?, endpoint.peer_name().ok()?);
        Self::find(&mut lock(&LAST_FOUND), |socket| (socket.local, socket.peer) == addresses)
    }

    pub fn is_connected(self) -> bool {
        Self::with_number(self.fd) == Some(self)
    }

    /// How many bytes the peer has acknowledged, or `None` while the kernel holds more.
    pub fn bytes_delivered(self) -> Option<u64> {
        let mut unsent: c_int = 0;
        // SAFETY: the query stores one `int`, and disturbs no descriptor.
        unsafe { libc::ioctl(self.fd, libc::TIOCOUTQ, &raw mut unsent) };
        (unsent == 0).then(|| self.tcp_info().bytes_acked)
    }

    /// For how long it has been connected, unless the peer has sent anything.
    pub fn silence(self) -> Option<Duration> {
        let info = self.tcp_info();
        (info.bytes_received == 0).then(|| Duration::from_millis(info.last_data_recv_ms.into()))
    }

    /// Hangs up. The caller must know that nobody has closed the socket since it was found.
    pub fn shut_down(self) {
        // This fails only if the connection is down already.
        let _ = shutdown(borrow(self.fd), Shutdown::Both);
    }

    /// Hangs up, and discards what the socket has received. The caller must know that nobody has
    /// closed it since it was found.
    pub fn reset(self) {
        // This fails only for a descriptor that is no socket.
        let _ = connect_unspec(borrow(self.fd));
        // The core reads a socket only once that polls as readable, which a reset alone doesn't do.
        self.shut_down();
    }

    /// Makes the socket's close free its addresses at once, without a word from the peer. The caller
    /// must know that nobody has closed it since it was found.
    pub fn reset_at_close(self) {
        // This fails only for a descriptor that is no socket.
        let _ = sockopt::set_socket_linger(borrow(self.fd), Some(Duration::ZERO));
    }

    /// What the kernel doesn't tell is zero.
    fn tcp_info(self) -> TcpInfo {
        let mut len = size_of::<TcpInfo>() as libc::socklen_t;
        // SAFETY: the fields are integers. The query stores at most `len` bytes, and disturbs nothing.
        unsafe {
            let mut info: TcpInfo = mem::zeroed();
            let out = (&raw mut info).cast();
            libc::getsockopt(self.fd, libc::SOL_TCP, libc::TCP_INFO, out, &mut len);
            info
        }
    }
}

/// The kernel's list of what an epoll set watches. Reading it takes no further descriptor.
pub struct EpollSet(File);

impl EpollSet {
    /// The set that watches a listening socket. That is `epoll`, or else a set within it.
    pub fn with_listener(epoll: RawFd) -> io::Result<Option<Self>> {
        let set = Self(File::open(format!("/proc/self/fdinfo/{epoll}"))?);
        for fd in set.descriptors() {
            if sockopt::socket_acceptconn(borrow(fd)) == Ok(true) {
                return Ok(Some(set));
            }
            if let Some(inner) = Self::with_listener(fd)? {
                return Ok(Some(inner));
            }
        }
        Ok(None)
    }

    pub fn sockets(&self) -> Vec<Socket> {
        self.descriptors().into_iter().filter_map(Socket::with_number).collect()
    }

    /// Shuts down the listening socket and the connected ones, and tells how many those were. The
    /// caller must know that nobody closes one meanwhile.
    pub fn shut_down(&self) -> usize {
        let mut count = 0;
        for socket in self.descriptors().into_iter().map(borrow) {
            if getsockname(socket).is_ok_and(|name| SocketAddr::try_from(name).is_ok()) {
                // This fails only if the connection is down already.
                let _ = shutdown(socket, Shutdown::Both);
                count += 1;
            }
        }
        count
    }

    fn descriptors(&self) -> Vec<RawFd> {
        let text = (&self.0).rewind().and_then(|()| io::read_to_string(&self.0));
        let number =
            |line: &str| line.strip_prefix("tfd:")?.split_whitespace().next()?.parse().ok();
        text.unwrap_or_default().lines().filter_map(number).collect()
    }
}

/// A descriptor that only takes up a number. The error tells why the process can open no other.
pub fn spare_descriptor() -> Result<OwnedFd> {
    Ok(eventfd(0, EventfdFlags::CLOEXEC)?)
}

/// A descriptor of our own for whatever `fd` is now.
pub fn duplicate(fd: RawFd) -> Option<OwnedFd> {
    // SAFETY: the call gives a new descriptor or fails, and leaves `fd` as it is.
    unsafe {
        let copy = libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 0);
        (copy >= 0).then(|| OwnedFd::from_raw_fd(copy))
    }
}

fn borrow<'a>(fd: RawFd) -> BorrowedFd<'a> {
    // SAFETY: no number here is negative. A query disturbs no descriptor and fails on one that is
    // closed, and each function that changes a socket says why that is still the one it means.
    unsafe { BorrowedFd::borrow_raw(fd) }
}
