//! Converts socket addresses between C's form and Rust's.

use std::ffi::c_void;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::slice;

use libc::{sockaddr_in, sockaddr_in6};

use crate::error::{Errno, Result};

/// Reads an IP socket address, and makes it [`canonical`].
///
/// # Safety
/// `address` is null, or points to `len` bytes or to a whole socket address.
pub(crate) unsafe fn read(address: *const c_void, len: usize) -> Option<SocketAddr> {
    if address.is_null() || len < size_of::<sockaddr_in>() {
        return None;
    }
    // SAFETY: the family comes first and tells the size, which is checked against `len`.
    unsafe {
        match i32::from(address.cast::<libc::sa_family_t>().read_unaligned()) {
            libc::AF_INET => {
                let v4 = address.cast::<sockaddr_in>().read_unaligned();
                let ip = Ipv4Addr::from(u32::from_be(v4.sin_addr.s_addr));
                Some((ip, u16::from_be(v4.sin_port)).into())
            }
            libc::AF_INET6 if len >= size_of::<sockaddr_in6>() => {
                let v6 = address.cast::<sockaddr_in6>().read_unaligned();
                let ip = Ipv6Addr::from(v6.sin6_addr.s6_addr);
                let port = u16::from_be(v6.sin6_port);
                Some(canonical(SocketAddrV6::new(ip, port, 0, v6.sin6_scope_id).into()))
            }
            _ => None,
        }
    }
}

/// The size of a socket address, if it is an IP one.
///
/// # Safety
/// `address` points to a socket address.
pub(crate) unsafe fn size_of_ip(address: *const c_void) -> Option<usize> {
    // SAFETY: the family comes first.
    match i32::from(unsafe { address.cast::<libc::sa_family_t>().read_unaligned() }) {
        libc::AF_INET => Some(size_of::<sockaddr_in>()),
        libc::AF_INET6 => Some(size_of::<sockaddr_in6>()),
        _ => None,
    }
}

/// Turns an IPv4-mapped address into IPv4, so that both ends of a connection see the same one.
pub fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

/// Gets an address from a call that is shaped like `fi_getname`.
pub(crate) fn fetch(
    call: impl FnOnce(*mut c_void, &mut usize) -> Result<usize>,
) -> Result<SocketAddr> {
    let mut storage = [0u64; 16];
    let mut len = size_of_val(&storage);
    call(storage.as_mut_ptr().cast(), &mut len)?;
    // SAFETY: the length is held to the storage's.
    unsafe { read(storage.as_ptr().cast(), len.min(size_of_val(&storage))) }.ok_or(Errno::INVAL)
}

/// A `sockaddr_in` or `sockaddr_in6`.
#[derive(Clone, Copy)]
pub struct RawAddress {
    storage: [u64; 4],
    len: usize,
}

impl RawAddress {
    /// Gets one, unchanged, from a call that is shaped like `fi_getname`.
    pub(crate) fn fetch(
        call: impl FnOnce(*mut c_void, &mut usize) -> Result<usize>,
    ) -> Result<Self> {
        let mut raw = Self { storage: [0; 4], len: 32 };
        call(raw.storage.as_mut_ptr().cast(), &mut raw.len)?;
        if raw.len <= size_of_val(&raw.storage) { Ok(raw) } else { Err(Errno::TOOSMALL) }
    }

    pub fn as_bytes(&self) -> &[u8] {
        // SAFETY: `len` is within `storage`, which is initialized.
        unsafe { slice::from_raw_parts(self.storage.as_ptr().cast(), self.len) }
    }

    pub fn is_ipv4(&self) -> bool {
        self.len == size_of::<sockaddr_in>()
    }
}

impl From<SocketAddr> for RawAddress {
    fn from(address: SocketAddr) -> Self {
        let address = socket2::SockAddr::from(address);
        let mut raw = Self { storage: [0; 4], len: address.len() as usize };
        // SAFETY: an IP socket address has at most 28 bytes.
        unsafe { address.as_ptr().cast::<u8>().copy_to(raw.storage.as_mut_ptr().cast(), raw.len) };
        raw
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn round_trip(text: &str) -> String {
        let raw = RawAddress::from(text.parse::<SocketAddr>().unwrap());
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
