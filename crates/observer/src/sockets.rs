//! The host's TCP sockets, from the kernel's sock_diag. See `man 7 sock_diag`.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::netlink::{self, SocketAddrNetlink};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const NLMSG_ERROR: u16 = 2;
const NLMSG_DONE: u16 = 3;
/// `NLM_F_REQUEST | NLM_F_DUMP`.
const DUMP: u16 = 0x301;
const IPPROTO_TCP: u8 = 6;
pub const LISTEN: u32 = 1 << 10;
/// From `TCP_ESTABLISHED` to `TCP_CLOSING`, without those of a socket that is not yet connected.
pub const CONNECTED: u32 = 1 << 1 | 1 << 4 | 1 << 5 | 1 << 6 | 1 << 8 | 1 << 9 | 1 << 11;
/// `SKNLGRP_INET_TCP_DESTROY` and `SKNLGRP_INET6_TCP_DESTROY`.
const DESTROY_GROUPS: u32 = 1 << 0 | 1 << 2;
/// The sizes of `nlmsghdr` and `inet_diag_req_v2`.
const HEADER_LEN: usize = 16;
const REQUEST_LEN: usize = 56;
/// The size of `inet_diag_msg`, and the attribute after it that holds a `tcp_info`.
const MESSAGE_LEN: usize = 72;
const INET_DIAG_INFO: u16 = 2;
/// The offsets of `tcpi_bytes_received`, `tcpi_bytes_sent` and `tcpi_bytes_retrans`.
const BYTES_RECEIVED: usize = 128;
const BYTES_SENT: usize = 200;
const BYTES_RESENT: usize = 208;
/// The most announcements that are read at a time.
const MAX_DESTROYED: usize = 1 << 16;

pub struct Socket {
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub uid: u32,
    pub inode: u32,
    /// A connection has these, unless all that is left of it is its wait for stray packets.
    pub bytes: Option<Bytes>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Bytes {
    pub sent: u64,
    /// The kernel counts the peer's close as one.
    pub received: u64,
}

impl Bytes {
    /// Finds them in a message's attributes.
    fn parse(mut attributes: &[u8]) -> Option<Self> {
        loop {
            let len = usize::from(u16::from_ne_bytes(field(attributes, 0)?));
            let value = attributes.get(4..len)?;
            if u16::from_ne_bytes(field(attributes, 2)?) == INET_DIAG_INFO {
                let count = |offset| field(value, offset).map(u64::from_ne_bytes);
                let sent = count(BYTES_SENT)?.saturating_sub(count(BYTES_RESENT)?);
                return Some(Self { sent, received: count(BYTES_RECEIVED)? });
            }
            attributes = attributes.get(len.next_multiple_of(4)..)?;
        }
    }
}

impl Socket {
    /// Reads an `inet_diag_msg`.
    fn parse(message: &[u8]) -> Option<Self> {
        let is_ipv4 = u16::from(*message.first()?) == AddressFamily::INET.as_raw();
        let address = |port: usize, ip: usize| {
            let ip = if is_ipv4 {
                IpAddr::from(field::<4>(message, ip)?)
            } else {
                IpAddr::from(field::<16>(message, ip)?).to_canonical()
            };
            Some(SocketAddr::new(ip, u16::from_be_bytes(field(message, port)?)))
        };
        Some(Self {
            local: address(4, 8)?,
            peer: address(6, 24)?,
            uid: u32::from_ne_bytes(field(message, 64)?),
            inode: u32::from_ne_bytes(field(message, 68)?),
            bytes: message.get(MESSAGE_LEN..).and_then(Bytes::parse),
        })
    }

    /// Whether it has moved data to or from another host's address.
    pub fn has_remote_data(&self) -> bool {
        let peer = self.peer.ip();
        !peer.is_loopback()
            && peer != self.local.ip()
            && self.bytes.is_some_and(|bytes| bytes.sent > 0 || bytes.received > 1)
    }

    pub fn was_accepted_at(&self, listener: SocketAddr) -> bool {
        self.local.port() == listener.port()
            && (listener.ip().is_unspecified() || listener.ip() == self.local.ip())
            && !self.peer.ip().is_unspecified()
    }
}

/// The sockets in `states`, which is [`LISTEN`] or [`CONNECTED`].
pub fn dump(states: u32) -> io::Result<Vec<Socket>> {
    let diag = open()?;
    let mut sockets = Vec::new();
    let mut buffer = vec![0; 1 << 15];
    for family in [AddressFamily::INET, AddressFamily::INET6] {
        let mut request = [0; HEADER_LEN + REQUEST_LEN];
        request[..4].copy_from_slice(&((HEADER_LEN + REQUEST_LEN) as u32).to_ne_bytes());
        request[4..6].copy_from_slice(&SOCK_DIAG_BY_FAMILY.to_ne_bytes());
        request[6..8].copy_from_slice(&DUMP.to_ne_bytes());
        request[16..18].copy_from_slice(&[family.as_raw() as u8, IPPROTO_TCP]);
        request[18] = u8::from(states != LISTEN) << (INET_DIAG_INFO - 1);
        request[20..24].copy_from_slice(&states.to_ne_bytes());
        net::send(&diag, &request, SendFlags::empty())?;
        while receive(&diag, &mut buffer, RecvFlags::empty(), &mut sockets)? {}
    }
    Ok(sockets)
}

/// The kernel's announcements of each TCP socket that it destroys.
#[derive(Debug)]
pub struct DestroyedSockets(OwnedFd);

impl AsFd for DestroyedSockets {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl DestroyedSockets {
    pub fn subscribe() -> io::Result<Self> {
        let diag = open()?;
        // The kernel limits this to what the system allows.
        sockopt::set_socket_recv_buffer_size(&diag, 8 << 20)?;
        net::bind(&diag, &SocketAddrNetlink::new(0, DESTROY_GROUPS))?;
        Ok(Self(diag))
    }

    /// The sockets since the last call. If there were too many, the kernel has dropped the later ones.
    pub fn take(&self) -> Vec<Socket> {
        let mut sockets = Vec::new();
        let mut buffer = [0; 4096];
        for _ in 0..MAX_DESTROYED {
            let outcome = receive(&self.0, &mut buffer, RecvFlags::DONTWAIT, &mut sockets);
            if outcome.is_err_and(|errno| errno != Errno::NOBUFS) {
                break;
            }
        }
        sockets
    }
}

fn open() -> io::Result<OwnedFd> {
    let protocol = Some(netlink::SOCK_DIAG);
    Ok(net::socket_with(AddressFamily::NETLINK, SocketType::DGRAM, SocketFlags::CLOEXEC, protocol)?)
}

/// Adds the sockets of one datagram, and tells whether more will follow.
fn receive(
    diag: &OwnedFd,
    buffer: &mut [u8],
    flags: RecvFlags,
    sockets: &mut Vec<Socket>,
) -> Result<bool, Errno> {
    let (len, _) = rustix::io::retry_on_intr(|| net::recv(diag, &mut *buffer, flags))?;
    let mut rest = &buffer[..len];
    while let (Some(len), Some(kind)) = (field(rest, 0), field(rest, 4)) {
        let len = u32::from_ne_bytes(len) as usize;
        let message = rest.get(HEADER_LEN..len).ok_or(Errno::BADMSG)?;
        if matches!(u16::from_ne_bytes(kind), NLMSG_DONE | NLMSG_ERROR) {
            return match field(message, 0).map(i32::from_ne_bytes) {
                Some(status @ -4095..0) => Err(Errno::from_raw_os_error(-status)),
                _ => Ok(false),
            };
        }
        sockets.extend(Socket::parse(message));
        rest = rest.get(len.next_multiple_of(4)..).unwrap_or_default();
    }
    Ok(true)
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};
    use std::time::{Duration, Instant};

    use super::*;

    #[test]
    fn a_connections_bytes_are_shown_while_it_lives_and_as_it_ends() {
        let destroyed = DestroyedSockets::subscribe().unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut caller = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (mut accepted, from) = listener.accept().unwrap();
        caller.write_all(&[1; 1000]).unwrap();
        accepted.write_all(&[2; 30]).unwrap();
        accepted.read_exact(&mut [0; 1000]).unwrap();
        caller.read_exact(&mut [0; 30]).unwrap();
        let find = |all: Vec<Socket>| all.into_iter().find(|socket| socket.local == from)?.bytes;
        assert_eq!(find(dump(CONNECTED).unwrap()), Some(Bytes { sent: 1000, received: 30 }));

        drop((accepted, caller));
        let deadline = Instant::now() + Duration::from_secs(20);
        let last = loop {
            if let Some(bytes) = find(destroyed.take()) {
                break bytes;
            }
            assert!(Instant::now() < deadline);
            std::thread::sleep(Duration::from_millis(5));
        };
        assert!(last.sent == 1000 && (30..=31).contains(&last.received), "{last:?}");
    }
}
