//! The copy for syslog or the journal.

use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::{io, process};

use crate::Event;

const AUTHPRIV: u8 = 10 << 3;
const WARNING: u8 = 4;
const INFO: u8 = 6;

#[derive(Debug)]
pub struct Syslog {
    /// Never connected, so the daemon may start late, or restart.
    socket: UnixDatagram,
    path: PathBuf,
    dropped: u64,
}

impl Syslog {
    pub fn new(path: &Path) -> io::Result<Self> {
        let socket = UnixDatagram::unbound()?;
        socket.set_nonblocking(true)?;
        Ok(Self { socket, path: path.into(), dropped: 0 })
    }

    /// Sends `line` if the daemon can take it at once.
    pub fn send(&mut self, event: Event, line: &str) {
        let severity = match event {
            Event::Deny | Event::Cut | Event::Drop | Event::Unprotected | Event::AuditGap => {
                WARNING
            }
            _ => INFO,
        };
        let message = format!("<{}>authkey[{}]: {line}", AUTHPRIV | severity, process::id());
        if self.socket.send_to(message.as_bytes(), &self.path).is_err() {
            self.dropped += 1;
        }
    }

    pub fn dropped(&self) -> u64 {
        self.dropped
    }
}
