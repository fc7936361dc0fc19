//! Reads records from trails and plain files, which may be growing.

use std::collections::{HashMap, VecDeque};
use std::fs::{self, File, Metadata};
use std::io;
use std::path::{Path, PathBuf};

use crate::chain::{ChainedLine, ascii};
use crate::files::{self, FileId, Snapshot};
use crate::lines::{Line, Lines};
use crate::record::{Record, VERSION};

#[derive(Clone, Debug)]
pub struct Entry {
    /// The fields that this release knows.
    pub record: Record,
    /// All its fields, as JSON in printable ASCII, with no newline.
    pub json: String,
}

/// Reads a file, or the `*.jsonl` files of a folder, oldest first.
#[derive(Default)]
pub struct Reader {
    path: PathBuf,
    is_folder: bool,
    follow: bool,
    queue: VecDeque<Source>,
    /// The file being read. The last one stays open, so that its end is read after a rotation.
    open: Option<OpenFile>,
    /// The number of the newest finished file that has been queued.
    queued: Option<u64>,
    /// How far each of a folder's other files has been read. There may be too many to keep open.
    offsets: HashMap<FileId, u64>,
    skipped: u64,
    /// The latest record from one of a trail's files.
    latest: String,
    /// How many of the trail's lines were skipped since then. They must not also count as missed.
    skipped_since: u64,
    missed: u64,
}

enum Source {
    Finished(PathBuf),
    Unchained(PathBuf),
    Live(File),
}

struct OpenFile {
    lines: Lines,
    kind: Kind,
    /// It has given no record yet.
    is_fresh: bool,
}

#[derive(PartialEq)]
enum Kind {
    Finished,
    Unchained(FileId),
    /// A trail's current file, or the file that was named.
    Live,
}

impl Reader {
    /// Reads what `path` holds now. With `follow`, [`refresh`](Self::refresh) finds more.
    pub fn open(path: &Path, follow: bool) -> io::Result<Self> {
        let mut reader = Self { path: path.into(), follow, ..Self::default() };
        if fs::metadata(path)?.is_dir() {
            reader.is_folder = true;
            reader.refresh()?;
        } else {
            let file = File::open(path)?;
            reader.follow &= file.metadata()?.is_file();
            reader.queue.push_back(Source::Live(file));
        }
        Ok(reader)
    }

    /// Reads `file`, which may be a pipe, to its end.
    pub fn of_stream(file: File) -> Self {
        Self { queue: [Source::Live(file)].into(), ..Self::default() }
    }

    /// Leaves out the finished files that end before the record `seq`. It must not have been read yet.
    pub(crate) fn skip_files_before(&mut self, seq: u64) {
        let starts_in_time = |source: &Source| match source {
            Source::Finished(path) => path
                .file_name()
                .and_then(|name| files::number_of(name.to_str()?))
                .is_some_and(|first| first <= seq),
            _ => false,
        };
        while self.queue.get(1).is_some_and(starts_in_time) {
            self.queue.pop_front();
        }
    }

    /// Whether more may come after its end.
    pub fn follows(&self) -> bool {
        self.follow
    }

    /// How many lines held no record that this release can read, since the last call.
    pub fn take_skipped(&mut self) -> u64 {
        std::mem::take(&mut self.skipped)
    }

    /// How many of a trail's records were in files that went before their turn, since the last call.
    pub fn take_missed(&mut self) -> u64 {
        std::mem::take(&mut self.missed)
    }

    /// The next record, unless there is none for now.
    pub fn read(&mut self) -> io::Result<Option<Entry>> {
        loop {
            if let Some(entry) = self.read_open()? {
                return Ok(Some(entry));
            }
            if let Some(OpenFile { lines, kind: Kind::Unchained(id), .. }) = &self.open {
                self.offsets.insert(*id, lines.offset());
            }
            self.open.take_if(|open| open.kind != Kind::Live);
            let Some(source) = self.queue.pop_front() else { return Ok(None) };
            self.open = self.begin(source)?;
        }
    }

    /// Looks for new and rotated files, once [`read`](Self::read) has found no more.
    pub fn refresh(&mut self) -> io::Result<()> {
        if !self.is_folder && !self.follow {
            return Ok(());
        }
        let Snapshot { finished, current } = if self.is_folder {
            Snapshot::of(&self.path)?
        } else {
            Snapshot { finished: Vec::new(), current: files::open(&self.path)? }
        };
        let unchained = if self.is_folder { self.unchained()? } else { Vec::new() };
        let held = self.open.as_ref().map(|open| open.lines.file());
        for (number, path) in finished {
            if Some(number) > self.queued && !held.is_some_and(|file| files::is_at(file, &path)) {
                self.queue.push_back(Source::Finished(path));
            }
            self.queued = self.queued.max(Some(number));
        }
        let id = |file: &File| file.metadata().map(|metadata| files::id(&metadata));
        let is_held = match (held, &current) {
            (Some(held), Some(current)) => id(held)? == id(current)?,
            _ => false,
        };
        if let Some(OpenFile { lines, .. }) = &mut self.open {
            if lines.file().metadata()?.len() < lines.offset() {
                lines.seek(0)?;
            }
            // The current file is closed while those are read, and resumes at this offset.
            if is_held && !unchained.is_empty() {
                self.offsets.insert(id(lines.file())?, lines.offset());
                self.open = None;
            }
        }
        self.queue.extend(unchained.into_iter().map(Source::Unchained));
        self.queue.extend(current.filter(|_| !is_held || self.open.is_none()).map(Source::Live));
        Ok(())
    }

    /// The folder's files that are no part of a trail and have unread bytes, oldest first.
    fn unchained(&mut self) -> io::Result<Vec<PathBuf>> {
        let mut unread = Vec::new();
        let mut offsets = HashMap::new();
        for entry in fs::read_dir(&self.path)? {
            let entry = entry?;
            let path = entry.path();
            if !files::is_unchained(&entry.file_name().to_string_lossy()) {
                continue;
            }
            let Some(file) = fs::metadata(&path).ok().filter(Metadata::is_file) else { continue };
            let known = self.offsets.get(&files::id(&file)).copied();
            let offset = known.filter(|offset| *offset <= file.len()).unwrap_or(0);
            offsets.insert(files::id(&file), offset);
            if offset < file.len() {
                unread.push((file.modified()?, path));
            }
        }
        self.offsets = offsets;
        unread.sort();
        Ok(unread.into_iter().map(|(_, path)| path).collect())
    }

    fn begin(&mut self, source: Source) -> io::Result<Option<OpenFile>> {
        let (file, kind) = match source {
            Source::Live(file) => (Some(file), Some(Kind::Live)),
            Source::Finished(path) => (files::open(&path)?, Some(Kind::Finished)),
            Source::Unchained(path) => (files::open(&path)?, None),
        };
        let Some(file) = file else { return Ok(None) };
        let id = files::id(&file.metadata()?);
        let mut lines = Lines::new(file);
        if let Some(offset) = self.offsets.remove(&id) {
            lines.seek(offset)?;
        }
        Ok(Some(OpenFile { lines, kind: kind.unwrap_or(Kind::Unchained(id)), is_fresh: true }))
    }

    fn read_open(&mut self) -> io::Result<Option<Entry>> {
        let Some(OpenFile { lines, kind, is_fresh }) = &mut self.open else { return Ok(None) };
        let is_chained = !matches!(kind, Kind::Unchained(_));
        while let Some(line) = lines.next()? {
            let entry = match line {
                Line::Unfinished(_) if self.follow && *kind != Kind::Finished => {
                    // The writer will either finish this line or remove it.
                    lines.seek(lines.offset())?;
                    break;
                }
                Line::Whole(line) if line.trim_ascii().is_empty() => continue,
                Line::Whole(line) | Line::Unfinished(line) => parse(line),
                Line::TooLong => None,
            };
            let Some(entry) = entry else {
                self.skipped += 1;
                self.skipped_since += u64::from(is_chained);
                continue;
            };
            if is_chained {
                let skipped = std::mem::take(&mut self.skipped_since);
                if std::mem::take(is_fresh) {
                    let unread = gap(&self.latest, &entry.json).unwrap_or(0);
                    self.missed = self.missed.saturating_add(unread.saturating_sub(skipped));
                }
                self.latest.clone_from(&entry.json);
            }
            return Ok(Some(entry));
        }
        Ok(None)
    }
}

/// How many records lie between two of one chain.
fn gap(earlier: &str, later: &str) -> Option<u64> {
    let earlier = ChainedLine::of(earlier.as_bytes())?.head;
    let later = ChainedLine::of(later.as_bytes())?.head;
    later.seq.checked_sub(earlier.seq + 1).filter(|_| earlier.chain == later.chain)
}

/// A log daemon puts its own words before the record.
fn parse(line: &[u8]) -> Option<Entry> {
    let line = String::from_utf8_lossy(line);
    let start = if line.starts_with('{') { 0 } else { line.find(r#"{"v":"#)? };
    let json = line[start..].trim_ascii_end();
    let record = Record::from_line(json.as_bytes()).filter(|record| record.v == VERSION)?;
    Some(Entry { record, json: ascii(json.into()) })
}
