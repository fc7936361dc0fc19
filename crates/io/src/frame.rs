//! Messages on a stream: a 32-bit big-endian length, then postcard.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use authkey_proto::rpc;
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use rustix::io::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recv, recvmsg};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The longest message from a service, a scheduler or an administrator.
pub const MAX_LEN: usize = 64 << 20;
const HEADER_LEN: usize = size_of::<u32>();

/// A message, with its length in front.
pub fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    encode_within(message, MAX_LEN)
}

fn encode_within(message: &impl Serialize, limit: usize) -> io::Result<Vec<u8>> {
    let mut frame = postcard::to_extend(message, vec![0; HEADER_LEN]).map_err(io::Error::other)?;
    let len = u32::try_from(frame.len() - HEADER_LEN).unwrap_or(u32::MAX);
    length(len, limit)?;
    frame[..HEADER_LEN].copy_from_slice(&len.to_be_bytes());
    Ok(frame)
}

/// The length that a frame declares, unless it is above `limit`.
pub fn length(declared: u32, limit: usize) -> io::Result<usize> {
    let too_long = || io::Error::new(ErrorKind::InvalidData, "oversize message");
    usize::try_from(declared).ok().filter(|len| *len <= limit).ok_or_else(too_long)
}

/// The message that fills `body`.
pub fn decode<T: DeserializeOwned>(body: &[u8]) -> io::Result<T> {
    rpc::decode(body).ok_or_else(|| io::Error::new(ErrorKind::InvalidData, "malformed message"))
}

pub fn write(mut stream: impl Write, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(&encode(message)?)?;
    stream.flush()
}

/// Reads one message of at most `limit` bytes.
pub fn read<T: DeserializeOwned>(mut stream: impl Read, limit: usize) -> io::Result<T> {
    let mut declared = [0; HEADER_LEN];
    stream.read_exact(&mut declared)?;
    let mut body = vec![0; length(u32::from_be_bytes(declared), limit)?];
    stream.read_exact(&mut body)?;
    decode(&body)
}

/// Sends one message of [`rpc`] on the agent's socket. A closed socket is an error, never a `SIGPIPE`.
pub fn send(stream: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    send_with_descriptor(stream, message, None)
}

/// As [`send`], and the receiver gets a duplicate of `descriptor`.
pub fn send_with_descriptor(
    stream: &UnixStream,
    message: &impl Serialize,
    mut descriptor: Option<RawFd>,
) -> io::Result<()> {
    let frame = encode_within(message, rpc::MAX_LEN)?;
    let mut rest = &frame[..];
    while !rest.is_empty() {
        let control =
            descriptor.is_some().then_some(ControlMessage::ScmRights(descriptor.as_slice()));
        let (bytes, flags) = ([IoSlice::new(rest)], MsgFlags::MSG_NOSIGNAL);
        match sendmsg::<()>(stream.as_raw_fd(), &bytes, control.as_slice(), flags, None) {
            Ok(sent) => {
                rest = &rest[sent..];
                descriptor = None;
            }
            Err(nix::Error::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

/// Receives one message of [`rpc`] from the agent's socket.
pub fn receive<T: DeserializeOwned>(stream: &UnixStream) -> io::Result<T> {
    read(stream, rpc::MAX_LEN)
}

/// As [`receive`], and gives the descriptor that came with the message. Any others are closed.
pub fn receive_with_descriptor<T: DeserializeOwned>(
    stream: &UnixStream,
) -> io::Result<(T, Option<OwnedFd>)> {
    let mut reader = DescriptorReader { stream, descriptor: None };
    Ok((read(&mut reader, rpc::MAX_LEN)?, reader.descriptor))
}

/// Whether a message has begun to arrive, or the stream has ended.
pub fn is_readable(stream: &UnixStream) -> bool {
    recv(stream, &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT).err() != Some(Errno::AGAIN)
}

struct DescriptorReader<'a> {
    stream: &'a UnixStream,
    descriptor: Option<OwnedFd>,
}

impl Read for DescriptorReader<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::CMSG_CLOEXEC;
        let received = recvmsg(self.stream, &mut [IoSliceMut::new(bytes)], &mut control, flags)?;
        if let Some(RecvAncillaryMessage::ScmRights(mut descriptors)) = control.drain().next() {
            self.descriptor = descriptors.next();
        }
        Ok(received.bytes)
    }
}
