//! Messages on a stream: a 32-bit big-endian length, then postcard.

use std::io::{self, ErrorKind, Read, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

/// The longest message from a service, a scheduler or an administrator.
pub const MAX_LEN: usize = 64 << 20;

/// A message, with its length in front.
pub fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut frame = postcard::to_extend(message, vec![0; 4]).map_err(io::Error::other)?;
    let len = length(u32::try_from(frame.len() - 4).unwrap_or(u32::MAX), MAX_LEN)?;
    frame[..4].copy_from_slice(&(len as u32).to_be_bytes());
    Ok(frame)
}

/// The length that a frame declares, unless it is above `limit`.
pub fn length(declared: u32, limit: usize) -> io::Result<usize> {
    let too_long = || io::Error::new(ErrorKind::InvalidData, "oversize message");
    usize::try_from(declared).ok().filter(|len| *len <= limit).ok_or_else(too_long)
}

/// The message that fills `body`.
pub fn decode<T: DeserializeOwned>(body: &[u8]) -> io::Result<T> {
    authkey_proto::rpc::decode(body)
        .ok_or_else(|| io::Error::new(ErrorKind::InvalidData, "malformed message"))
}

/// Sends one message.
pub fn send(mut stream: impl Write, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(&encode(message)?)?;
    stream.flush()
}

/// Receives one message of at most `limit` bytes.
pub fn receive<T: DeserializeOwned>(mut stream: impl Read, limit: usize) -> io::Result<T> {
    let mut declared = [0; 4];
    stream.read_exact(&mut declared)?;
    let mut body = vec![0; length(u32::from_be_bytes(declared), limit)?];
    stream.read_exact(&mut body)?;
    decode(&body)
}
