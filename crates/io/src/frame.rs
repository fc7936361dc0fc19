//! Requests and responses on the agent's socket: a 32-bit big-endian length, then the message.

use std::io::{self, ErrorKind, Read};
use std::os::unix::net::UnixStream;

use authkey_proto::rpc;
use rustix::net::SendFlags;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Sends one message. A closed socket is an error, never a `SIGPIPE`.
pub fn send(stream: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let body = rpc::encode(message);
    let frame = [&(checked(body.len())? as u32).to_be_bytes()[..], &body].concat();
    let mut rest = &frame[..];
    while !rest.is_empty() {
        let sent =
            rustix::io::retry_on_intr(|| rustix::net::send(stream, rest, SendFlags::NOSIGNAL))?;
        rest = &rest[sent..];
    }
    Ok(())
}

/// Receives one message.
pub fn receive<T: DeserializeOwned>(mut stream: &UnixStream) -> io::Result<T> {
    let mut len = [0; 4];
    stream.read_exact(&mut len)?;
    let mut body = vec![0; checked(u32::from_be_bytes(len) as usize)?];
    stream.read_exact(&mut body)?;
    rpc::decode(&body).ok_or_else(|| io::Error::new(ErrorKind::InvalidData, "malformed message"))
}

fn checked(len: usize) -> io::Result<usize> {
    if len > rpc::MAX_LEN {
        return Err(io::Error::new(ErrorKind::InvalidData, "oversize message"));
    }
    Ok(len)
}
