//! Opening a path that someone named, which may lead to anything.

use std::fs::{self, File, Metadata, OpenOptions};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rustix::fs::OFlags;

/// Opens `path` for reading, unless it is not a regular file.
pub fn open(path: &Path) -> io::Result<Option<(File, Metadata)>> {
    // Merely opening a device may act on it.
    if !fs::metadata(path)?.is_file() {
        return Ok(None);
    }
    // It may have been replaced since: don't wait for a FIFO's writer, or adopt a terminal.
    let flags = OFlags::NONBLOCK | OFlags::NOCTTY;
    let file = OpenOptions::new().read(true).custom_flags(flags.bits() as i32).open(path)?;
    let metadata = file.metadata()?;
    Ok(metadata.is_file().then_some((file, metadata)))
}
