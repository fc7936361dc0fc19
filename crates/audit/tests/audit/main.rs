//! The trail, on real files and sockets.

mod common;
mod floods;
mod full_disk;
mod reading;
mod restarts;
mod stored;
mod syslog;
mod tampering;
