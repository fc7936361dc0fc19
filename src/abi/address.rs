//! Socket addresses, between C's form and Rust's.

use std::ffi::{c_int, c_void};
use std::fs;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::RawFd;

use libc::{sockaddr_in, sockaddr_in6};

use super::{Errno, Result, Status};

/// Reads an IP socket address. An IPv4 address in IPv6 clothing comes back as IPv4, so that both
/// ends of a connection see the same one.
///
/// # Safety
/// `address` is null, or points to `len` bytes or to a whole socket address.
pub unsafe fn read(address: *const c_void, len: usize) -> Option<SocketAddr> {
    if address.is_null() || len < size_of::<sockaddr_in>() {
        return None;
    }
    // SAFETY: the caller's promise; the family, which comes first, tells the size.
    unsafe {
        match i32::from(address.cast::<libc::sa_family_t>().read_unaligned()) {
            libc::AF_INET => {
                let v4 = address.cast::<sockaddr_in>().read_unaligned();
                let ip = Ipv4Addr::from(u32::from_be(v4.sin_addr.s_addr));
                Some((ip, u16::from_be(v4.sin_port)).into())
            }
            libc::AF_INET6 if len >= size_of::<sockaddr_in6>() => {
                let v6 = address.cast::<sockaddr_in6>().read_unaligned();
                let (ip, port) = (Ipv6Addr::from(v6.sin6_addr.s6_addr), u16::from_be(v6.sin6_port));
                Some(match ip.to_ipv4_mapped() {
                    Some(ip) => (ip, port).into(),
                    None => SocketAddrV6::new(ip, port, 0, v6.sin6_scope_id).into(),
                })
            }
            _ => None,
        }
    }
}

/// Gets an address from a call shaped like `fi_getname`.
pub fn fetch(call: impl FnOnce(*mut c_void, &mut usize) -> Result<usize>) -> Result<SocketAddr> {
    let mut storage = [0u64; 16];
    let mut len = size_of_val(&storage);
    call(storage.as_mut_ptr().cast(), &mut len)?;
    // SAFETY: the length is held to the storage's.
    unsafe { read(storage.as_ptr().cast(), len.min(size_of_val(&storage))) }.ok_or(Errno::INVAL)
}

/// Each connected IP socket of this process, with our address and the peer's.
pub fn connected_sockets() -> impl Iterator<Item = (RawFd, SocketAddr, SocketAddr)> {
    type Call = unsafe extern "C" fn(RawFd, *mut libc::sockaddr, *mut libc::socklen_t) -> c_int;
    let name = |socket: RawFd, call: Call| {
        // SAFETY: `fetch` gives a buffer with its length. Asking disturbs no descriptor.
        fetch(|out, len| unsafe { call(socket, out.cast(), &mut (*len as _)) }.into_result()).ok()
    };
    fs::read_dir("/proc/self/fd").into_iter().flatten().filter_map(move |entry| {
        let socket = entry.ok()?.file_name().to_str()?.parse().ok()?;
        let peer = name(socket, libc::getpeername)?;
        Some((socket, name(socket, libc::getsockname)?, peer))
    })
}

/// An address in C's form.
#[derive(Clone, Copy)]
pub struct Raw {
    storage: [u64; 4],
    len: usize,
}

impl Raw {
    /// Gets one, just as it is, from a call shaped like `fi_getname`.
    pub fn fetch(call: impl FnOnce(*mut c_void, &mut usize) -> Result<usize>) -> Result<Self> {
        let mut raw = Self { storage: [0; 4], len: 32 };
        call(raw.storage.as_mut_ptr().cast(), &mut raw.len)?;
        if raw.len <= size_of_val(&raw.storage) { Ok(raw) } else { Err(Errno::TOOSMALL) }
    }

    pub fn as_bytes(&self) -> &[u8] {
        // SAFETY: `len` is within `storage`, and socket addresses have no padding.
        unsafe { std::slice::from_raw_parts(self.storage.as_ptr().cast(), self.len) }
    }

    fn new<T>(address: T) -> Self {
        const { assert!(size_of::<T>() <= 32 && align_of::<T>() <= 8) };
        let mut storage = [0; 4];
        // SAFETY: it fits, as asserted.
        unsafe { storage.as_mut_ptr().cast::<T>().write(address) };
        Self { storage, len: size_of::<T>() }
    }
}

impl From<SocketAddr> for Raw {
    fn from(address: SocketAddr) -> Self {
        match address {
            SocketAddr::V4(v4) => Self::new(sockaddr_in {
                sin_family: libc::AF_INET as _,
                sin_port: v4.port().to_be(),
                sin_addr: libc::in_addr { s_addr: v4.ip().to_bits().to_be() },
                sin_zero: [0; 8],
            }),
            SocketAddr::V6(v6) => Self::new(sockaddr_in6 {
                sin6_family: libc::AF_INET6 as _,
                sin6_port: v6.port().to_be(),
                sin6_flowinfo: 0,
                sin6_addr: libc::in6_addr { s6_addr: v6.ip().octets() },
                sin6_scope_id: v6.scope_id(),
            }),
        }
    }
}

/// The wildcard address of `other`'s family, with no port.
pub fn unspecified_like(other: SocketAddr) -> SocketAddr {
    match other {
        SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, 0).into(),
        SocketAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, 0).into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn round_trip(text: &str) -> String {
        let raw = Raw::from(text.parse::<SocketAddr>().unwrap());
        // SAFETY: the pointer and length are a slice's.
        unsafe { read(raw.as_bytes().as_ptr().cast(), raw.as_bytes().len()) }.unwrap().to_string()
    }

    #[test]
    fn addresses_survive_and_mapped_ones_become_ipv4() {
        assert_eq!(round_trip("192.0.2.7:4660"), "192.0.2.7:4660");
        assert_eq!(round_trip("[fe80::1%3]:9"), "[fe80::1%3]:9");
        assert_eq!(round_trip("[::ffff:192.0.2.7]:9"), "192.0.2.7:9");
    }
}
