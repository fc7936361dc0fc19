//! The audit file.

use std::fmt::Debug;
use std::fs::{DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Mutex;
use std::time::Instant;

use authkey_proto::audit::{Event, Folder, Record};
use rustix::fs::OFlags;

use crate::lock;

/// Where records go.
pub trait AuditSink: Debug + Send + Sync {
    /// Takes `record`. After an error, whatever it would have permitted must not happen.
    fn write(&self, record: Record) -> io::Result<()>;
}

impl AuditSink for AuditLog {
    fn write(&self, record: Record) -> io::Result<()> {
        self.write(record)
    }
}

/// Appends records to a file that other processes of this host may be appending to as well.
#[derive(Debug)]
pub struct AuditLog(Mutex<Inner>);

#[derive(Debug)]
struct Inner {
    file: File,
    folder: Folder,
    /// The last write may have left half a line.
    torn: bool,
}

impl AuditLog {
    /// Opens the regular file at `path`, creating it and its folder for this user alone.
    pub fn open(path: &Path) -> io::Result<Self> {
        if let Some(folder) = path.parent() {
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        }
        let file = OpenOptions::new()
            .append(true)
            .create(true)
            .mode(0o600)
            // Without it, opening a FIFO would wait for a reader.
            .custom_flags(OFlags::NONBLOCK.bits() as i32)
            .open(path)?;
        if !file.metadata()?.is_file() {
            return Err(io::Error::other("not a regular file"));
        }
        Ok(Self(Mutex::new(Inner { file, folder: Folder::default(), torn: false })))
    }

    /// Appends `record`. A denial in a flood is only counted, until the [deadline](Self::deadline).
    pub fn write(&self, record: Record) -> io::Result<()> {
        let mut inner = lock(&self.0);
        let records = match record.event {
            Event::Deny => inner.folder.admit(record, Instant::now()),
            _ => vec![record],
        };
        inner.append(&records)
    }

    /// When to call [`flush_due`](Self::flush_due), if any denials are waiting.
    pub fn deadline(&self) -> Option<Instant> {
        lock(&self.0).folder.deadline()
    }

    /// Appends the counts whose deadline has passed.
    pub fn flush_due(&self) -> io::Result<()> {
        let mut inner = lock(&self.0);
        let records = inner.folder.take_due(Instant::now());
        inner.append(&records)
    }

    /// Appends all counts now.
    pub fn flush(&self) -> io::Result<()> {
        let mut inner = lock(&self.0);
        let records = inner.folder.take_all();
        inner.append(&records)
    }
}

impl Inner {
    /// One `write` with `O_APPEND` keeps lines whole among processes.
    fn append(&mut self, records: &[Record]) -> io::Result<()> {
        if records.is_empty() {
            return Ok(());
        }
        let mut lines = String::from(if self.torn { "\n" } else { "" });
        lines.extend(records.iter().map(Record::to_line));
        let written = self.file.write(lines.as_bytes())?;
        self.torn = written < lines.len();
        if self.torn {
            return Err(io::ErrorKind::StorageFull.into());
        }
        Ok(())
    }
}

impl Drop for AuditLog {
    fn drop(&mut self) {
        // Nobody is left to tell.
        let _ = self.flush();
    }
}
