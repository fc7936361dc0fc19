//! Appends to the chain on disk. The files are all its state, and it can be killed at any step.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use authkey_io::file::{self, Access};
use authkey_io::file_lock::FileLock;

use crate::Record;
use crate::chain::{ChainHead, ChainedLine};
use crate::files::{self, CURRENT, FileId};
use crate::lines::{Line, Lines, MAX_LINE};

/// How much a trail keeps, and where it is copied.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TrailSettings {
    /// The size, in bytes, at which a file is finished and the next begun.
    pub file_size: u64,
    /// How many files are kept, with the current one. Fewer than 2 count as 2.
    pub files: u32,
    /// A datagram socket, such as `/dev/log`, that gets a copy of each record.
    pub syslog: Option<PathBuf>,
}

impl Default for TrailSettings {
    fn default() -> Self {
        Self { file_size: 64 << 20, files: 16, syslog: None }
    }
}

#[derive(Debug)]
pub struct Store {
    pub folder: PathBuf,
    file_size: u64,
    /// This is at least 2, so that the last line outlives a rotation.
    files: u32,
    lock: Option<Lock>,
    current: Option<Current>,
    /// The last line written.
    head: ChainHead,
    /// Half a line was found and removed.
    pub torn: bool,
}

#[derive(Debug)]
struct Current {
    file: Arc<File>,
    path: PathBuf,
    id: FileId,
    /// Where its last whole line ends.
    len: u64,
    /// A failed write may have left bytes beyond that.
    has_partial_line: bool,
}

/// The lock is on the folder itself, because a lock file could not be made on a full disk.
#[derive(Debug)]
struct Lock {
    folder: Arc<File>,
    _held: FileLock,
}

impl Store {
    pub fn new(folder: &Path, settings: &TrailSettings) -> io::Result<Self> {
        Ok(Self {
            folder: folder.into(),
            file_size: settings.file_size,
            files: settings.files.max(2),
            lock: None,
            current: None,
            head: ChainHead::of_new_chain()?,
            torn: false,
        })
    }

    /// How many bytes it keeps.
    pub fn capacity(&self) -> u64 {
        self.file_size.saturating_mul(self.files.into())
    }

    /// The last line, and the files to sync to make it durable. Finished files are synced already.
    pub fn written(&self) -> Option<(ChainHead, Vec<Arc<File>>)> {
        let current = self.current.iter().map(|current| &current.file);
        let files = current.chain([&self.lock.as_ref()?.folder]).cloned().collect();
        (self.head.seq > 0).then(|| (self.head.clone(), files))
    }

    /// Makes sure of a current file that has room, and ends with a whole line.
    pub fn prepare(&mut self) -> io::Result<()> {
        if let Some(current) = &mut self.current {
            current.trim()?;
        }
        // If the file was moved or emptied, the chain continues in a new one, where `verify` sees
        // that records are missing.
        if !self.current.as_ref().is_some_and(Current::is_unchanged) {
            self.reopen()?;
        }
        if self.current.as_ref().is_some_and(|current| current.len >= self.file_size.max(1)) {
            self.rotate()?;
        }
        Ok(())
    }

    /// Writes all of `records` or none, after [`prepare`](Self::prepare). Gives their lines.
    pub fn append<'a>(&mut self, records: impl Iterator<Item = &'a Record>) -> io::Result<String> {
        let current = self.current.as_mut().ok_or(io::ErrorKind::NotFound)?;
        let mut head = self.head.clone();
        let lines: String = records.map(|record| head.extend(record)).collect();
        if let Err(error) = (&*current.file).write_all(lines.as_bytes()) {
            current.has_partial_line = true;
            let _ = current.trim();
            return Err(error);
        }
        current.len += lines.len() as u64;
        self.head = head;
        Ok(lines)
    }

    fn reopen(&mut self) -> io::Result<()> {
        if !self.lock.as_ref().is_some_and(|lock| files::is_at(&lock.folder, &self.folder)) {
            self.lock = Some(Lock::take(&self.folder)?);
        }
        let path = self.folder.join(CURRENT);
        let mut options = OpenOptions::new();
        let file = file::open(&path, options.read(true).append(true).create(true), Access::Any)?;
        let metadata = file.metadata()?;
        let (mut last, len) = last_line(&file)?;
        if self.head.seq == 0 {
            let mut finished = files::finished(&self.folder)?;
            while let (None, Some((_, path))) = (&last, finished.pop()) {
                last = files::open(&path)?
                    .as_ref()
                    .map(last_line)
                    .transpose()?
                    .and_then(|(head, _)| head);
            }
            self.head = last.unwrap_or_else(|| self.head.clone());
        }
        let id = files::id(&metadata);
        let has_partial_line = len < metadata.len();
        self.torn |= has_partial_line;
        self.current
            .insert(Current { file: Arc::new(file), path, id, len, has_partial_line })
            .trim()
    }

    fn rotate(&mut self) -> io::Result<()> {
        let Some(current) = &self.current else { return Ok(()) };
        // Without this, a loss of power could keep the next file's lines and not this one's last.
        current.file.sync_all()?;
        let finished = files::finished(&self.folder)?;
        let unused = finished.last().map_or(1, |(number, _)| number.saturating_add(1));
        let number = first_seq(&current.file)?.unwrap_or(0).max(unused);
        fs::rename(&current.path, self.folder.join(files::numbered(number)))?;
        self.current = None;
        let excess = (finished.len() + 2).saturating_sub(self.files as usize);
        for (_, path) in &finished[..excess] {
            // Removing a later file would leave a hole in the chain. The next rotation tries again.
            if fs::remove_file(path).is_err() {
                break;
            }
        }
        self.reopen()
    }
}

impl Current {
    fn trim(&mut self) -> io::Result<()> {
        if self.has_partial_line {
            self.file.set_len(self.len)?;
            self.has_partial_line = false;
        }
        Ok(())
    }

    fn is_unchanged(&self) -> bool {
        fs::metadata(&self.path)
            .is_ok_and(|now| (files::id(&now), now.len()) == (self.id, self.len))
    }
}

impl Lock {
    fn take(folder: &Path) -> io::Result<Self> {
        file::create_folder(folder, Access::Any)?;
        let folder = File::open(folder)?;
        match FileLock::exclusive(folder.try_clone()?, Duration::ZERO)? {
            Some(_held) => Ok(Self { folder: folder.into(), _held }),
            None => Err(io::Error::new(
                io::ErrorKind::ResourceBusy,
                "another process is writing this trail; stop it, or use another folder",
            )),
        }
    }
}

fn first_seq(file: &File) -> io::Result<Option<u64>> {
    let mut lines = Lines::new(file.try_clone()?);
    lines.seek(0)?;
    Ok(match lines.next()? {
        Some(Line::Whole(line)) => ChainedLine::of(line).map(|chained| chained.head.seq),
        _ => None,
    })
}

/// The last line that is part of a chain, and where the last whole line ends.
fn last_line(file: &File) -> io::Result<(Option<ChainHead>, u64)> {
    let mut lines = Lines::new(file.try_clone()?);
    let mut last = None;
    // Only a damaged file is read from its start.
    for start in [file.metadata()?.len().saturating_sub(2 * MAX_LINE), 0] {
        lines.seek(start)?;
        while let Some(line) = lines.next()? {
            if let Line::Whole(line) = line {
                last = ChainedLine::of(line).map(|chained| chained.head).or(last);
            }
        }
        if last.is_some() {
            break;
        }
    }
    Ok((last, lines.offset()))
}
