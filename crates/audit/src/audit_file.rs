//! A plain file of records, with no chain and no rotation.

use std::fmt::Debug;
use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::path::Path;
use std::sync::Mutex;
use std::time::Instant;

use authkey_io::file::{self, Access};
use authkey_io::lock;

use crate::{Coalescer, Event, Record};

/// Where records go.
pub trait AuditSink: Debug + Send + Sync {
    /// Takes `record`. After an error, whatever it would have permitted must not happen.
    fn write(&self, record: Record) -> io::Result<()>;
}

impl AuditSink for AuditFile {
    fn write(&self, record: Record) -> io::Result<()> {
        self.write(record)
    }
}

/// Appends records to a file that other processes of this host may be appending to as well.
#[derive(Debug)]
pub struct AuditFile(Mutex<Inner>);

#[derive(Debug)]
struct Inner {
    file: File,
    coalescer: Coalescer,
    /// The last write may have left half a line.
    torn: bool,
}

impl AuditFile {
    /// Opens the regular file at `path`, creating it and its folder for this user alone.
    pub fn open(path: &Path) -> io::Result<Self> {
        if let Some(folder) = path.parent() {
            file::create_folder(folder, Access::Any)?;
        }
        let file = file::open(path, OpenOptions::new().append(true).create(true), Access::Any)?;
        Ok(Self(Mutex::new(Inner { file, coalescer: Coalescer::default(), torn: false })))
    }

    /// Appends `record`. A denial in a flood is only counted, until the [deadline](Self::deadline).
    pub fn write(&self, record: Record) -> io::Result<()> {
        let mut inner = lock(&self.0);
        let records = match record.event {
            Event::Deny => inner.coalescer.admit(record, Instant::now()),
            _ => vec![record],
        };
        inner.append(&records)
    }

    /// When to call [`flush_due`](Self::flush_due), if any denials are waiting.
    pub fn deadline(&self) -> Option<Instant> {
        lock(&self.0).coalescer.deadline()
    }

    /// Appends the counts whose deadline has passed.
    pub fn flush_due(&self) -> io::Result<()> {
        let mut inner = lock(&self.0);
        let records = inner.coalescer.take_due(Instant::now());
        inner.append(&records)
    }

    /// Appends all counts now.
    pub fn flush(&self) -> io::Result<()> {
        let mut inner = lock(&self.0);
        let records = inner.coalescer.take_all();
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

impl Drop for AuditFile {
    fn drop(&mut self) {
        // A failure cannot be reported from here.
        let _ = self.flush();
    }
}
