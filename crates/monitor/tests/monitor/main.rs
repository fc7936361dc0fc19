//! The trail and the exporter, on real files and sockets.

mod common;
mod exporter;
mod floods;
mod full_disk;
mod reading;
mod restarts;
mod syslog;
mod tampering;
