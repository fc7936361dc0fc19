//! A plain file of records, with no chain and no rotation.

use std::fmt::Debug;
use std::fs::{File, OpenOptions};
use std::io::{self, Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant, SystemTime};

use authkey_io::file::{self, Access};
use authkey_io::lock;

use crate::{Coalescer, Event, Origin, Record};

/// How often a failing disk is tried while no record comes.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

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
///
/// While the file can't be written, denials and cuts are counted in memory, and other records are
/// lost. When it can be again, it gets those counts and an `audit_gap` for the rest.
#[derive(Debug)]
pub struct AuditFile(Mutex<Inner>);

#[derive(Debug)]
struct Inner {
    file: File,
    coalescer: Coalescer,
    /// The denials and cuts that could not be written.
    unwritten: Coalescer,
    /// The `audit_gap` record that is still to be written.
    gap: Option<Record>,
    /// When to try again, if the last write failed.
    retry: Option<Instant>,
    /// A write has left half a line, which could not be blanked.
    torn: bool,
}

impl AuditFile {
    /// Opens the regular file at `path`, creating it and its folder for this user alone.
    pub fn open(path: &Path) -> io::Result<Self> {
        if let Some(folder) = path.parent() {
            file::create_folder(folder, Access::Any)?;
        }
        let file = file::open(path, OpenOptions::new().append(true).create(true), Access::Any)?;
        Ok(Self(Mutex::new(Inner {
            file,
            coalescer: Coalescer::default(),
            unwritten: Coalescer::default(),
            gap: None,
            retry: None,
            torn: false,
        })))
    }

    /// Appends `record`. A denial in a flood is only counted, until the [deadline](Self::deadline).
    pub fn write(&self, record: Record) -> io::Result<()> {
        let mut inner = lock(&self.0);
        let records = match record.event {
            Event::Deny => inner.coalescer.admit(record, Instant::now()),
            _ => vec![record],
        };
        if records.is_empty() { Ok(()) } else { inner.append(records) }
    }

    /// When to call [`flush_due`](Self::flush_due), if any counts are waiting.
    pub fn deadline(&self) -> Option<Instant> {
        let inner = lock(&self.0);
        inner.coalescer.deadline().into_iter().chain(inner.retry).min()
    }

    /// Appends the counts whose deadline has passed.
    pub fn flush_due(&self) -> io::Result<()> {
        let (mut inner, now) = (lock(&self.0), Instant::now());
        let records = inner.coalescer.take_due(now);
        if records.is_empty() && inner.retry.is_none_or(|retry| now < retry) {
            return Ok(());
        }
        inner.append(records)
    }

    /// Appends all counts now. After an error, the file lacks some of what it was given.
    pub fn flush(&self) -> io::Result<()> {
        let mut inner = lock(&self.0);
        let records = inner.coalescer.take_all();
        inner.append(records)
    }
}

impl Inner {
    /// Appends what earlier failures have left, and then `new`.
    fn append(&mut self, new: Vec<Record>) -> io::Result<()> {
        let mut records = Vec::from_iter(self.gap.take());
        records.extend(self.unwritten.take_all());
        records.extend(new);
        self.retry = None;
        if records.is_empty() {
            return Ok(());
        }
        let (written, error) = match self.write_lines(&records) {
            Ok(written) if written == records.len() => return Ok(()),
            Ok(written) => (written, io::ErrorKind::StorageFull.into()),
            Err(error) => (0, error),
        };
        let now = Instant::now();
        for record in records.into_iter().skip(written) {
            match record.event {
                Event::Deny | Event::Cut => self.unwritten.coalesce(record, now),
                _ => self.lose(record, &error),
            }
        }
        self.retry = Some(now + RETRY_INTERVAL);
        Err(error)
    }

    /// Says how many of `records` were written whole. One `write` with `O_APPEND` keeps lines whole
    /// among processes.
    fn write_lines(&mut self, records: &[Record]) -> io::Result<usize> {
        let start = if self.torn { "\n" } else { "" };
        let mut text = String::from(start);
        text.extend(records.iter().map(Record::to_line));
        let len = self.file.write(text.as_bytes())?;
        let Some(written) = text.as_bytes().get(start.len()..len) else { return Ok(0) };
        let rest = written.rsplit(|byte| *byte == b'\n').next().unwrap_or_default();
        self.torn = !rest.is_empty() && self.blank(rest).is_err();
        Ok(written.iter().filter(|byte| **byte == b'\n').count())
    }

    /// Overwrites the half line that was just written with spaces, which JSON allows before a
    /// record. Otherwise it would spoil the next line, which may be another process's. Truncating
    /// the file could remove such a line.
    fn blank(&mut self, half_line: &[u8]) -> io::Result<()> {
        let start = self.file.stream_position()?.saturating_sub(half_line.len() as u64);
        // On Linux, every write through a descriptor with `O_APPEND` goes to the end.
        let path = format!("/proc/self/fd/{}", self.file.as_raw_fd());
        let file = OpenOptions::new().read(true).write(true).open(path)?;
        // A forked child shares the position, and may have moved it.
        let mut found = vec![0; half_line.len()];
        file.read_exact_at(&mut found, start)?;
        if found != half_line {
            return Err(io::ErrorKind::InvalidData.into());
        }
        found.fill(b' ');
        file.write_all_at(&found, start)
    }

    /// The gap has the time, the origin and the cause of its first loss.
    fn lose(&mut self, record: Record, cause: &io::Error) {
        if let Some(gap) = &mut self.gap {
            gap.count = gap.count.saturating_add(record.count);
        } else if record.event == Event::AuditGap {
            self.gap = Some(record);
        } else {
            let Record { job, uid, node, count, .. } = record;
            let gap = Record::new(SystemTime::now(), Event::AuditGap, &Origin { job, uid, node });
            self.gap = Some(Record { count, ..gap.detailed(cause) });
        }
    }
}

impl Drop for AuditFile {
    fn drop(&mut self) {
        // A failure cannot be reported from here.
        let _ = self.flush();
    }
}
