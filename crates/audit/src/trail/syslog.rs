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
    /// The socket is never connected, so that the daemon may start late or restart.
    socket: UnixDatagram,
    path: PathBuf,
}

impl Syslog {
    pub fn new(path: &Path) -> io::Result<Self> {
        let socket = UnixDatagram::unbound()?;
        socket.set_nonblocking(true)?;
        Ok(Self { socket, path: path.into() })
    }

    /// Sends `line` if the daemon can take it at once, and says whether it did.
    pub fn send(&self, event: Event, line: &str) -> bool {
        use Event::{AuditGap, Cut, Deny, Drop, Unprotected};
        let severity = match event {
            Deny | Cut | Drop | Unprotected | AuditGap => WARNING,
            _ => INFO,
        };
        let message = format!("<{}>authkey[{}]: {line}", AUTHPRIV | severity, process::id());
        self.socket.send_to(message.as_bytes(), &self.path).is_ok()
    }
}
