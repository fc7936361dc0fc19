//! Messages on a stream: a 32-bit big-endian length, then postcard.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;

use authkey_proto::rpc;
use rustix::net::SendFlags;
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
    let frame = encode_within(message, rpc::MAX_LEN)?;
    let mut rest = &frame[..];
    while !rest.is_empty() {
        let sent =
            rustix::io::retry_on_intr(|| rustix::net::send(stream, rest, SendFlags::NOSIGNAL))?;
        rest = &rest[sent..];
    }
    Ok(())
}

/// Receives one message of [`rpc`] from the agent's socket.
pub fn receive<T: DeserializeOwned>(stream: &UnixStream) -> io::Result<T> {
    read(stream, rpc::MAX_LEN)
}
