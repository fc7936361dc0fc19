//! How a process shows which of its TCP ports are the provider's.
//!
//! For each one it holds an empty file in memory whose name has the port. `authkey run` reads those
//! names in `/proc/PID/fd`, beside the sockets themselves.

use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::{MemfdFlags, memfd_create};

const PREFIX: &str = "authkey-port-";

/// This is no port. Its label shows, until the process ends, that it has opened the provider.
pub const IN_USE: u16 = 0;

/// Labels `port` for as long as the result is open.
pub fn create(port: u16) -> io::Result<OwnedFd> {
    Ok(memfd_create(format!("{PREFIX}{port}"), MemfdFlags::CLOEXEC)?)
}

/// The port that a link in `/proc/PID/fd` labels, if it is a label.
pub fn port(link: &str) -> Option<u16> {
    link.strip_prefix("/memfd:")?.strip_prefix(PREFIX)?.strip_suffix(" (deleted)")?.parse().ok()
}
