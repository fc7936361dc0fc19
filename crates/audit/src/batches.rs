//! Reads a trail in batches, for a copy that knows how far it has got.

use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::chain::ChainedLine;
use crate::{ChainHead, Reader};

/// A batch ends with the line that takes it beyond this many bytes.
const BATCH_LEN: usize = 512 << 10;

/// A record's place in a trail.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    pub chain: String,
    pub seq: u64,
}

impl Position {
    pub fn of_line(line: &str) -> Option<Self> {
        let ChainHead { chain, seq, .. } = ChainedLine::of(line.as_bytes())?.head;
        Some(Self { chain, seq })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Batch {
    /// The last record that the copy has. It takes the batch only if that is still so.
    pub after: Option<Position>,
    pub lines: Vec<String>,
    /// Whether the trail has further records.
    pub has_more: bool,
}

pub struct Batches {
    folder: PathBuf,
    /// The reader, and the last line that it has given out.
    open: Option<(Reader, Position)>,
    /// A line that the reader has read beyond that.
    unsynced: Option<String>,
}

impl Batches {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.into(), open: None, unsynced: None }
    }

    /// The records that follow `copied`, up to `head`. A later line might not survive a loss of power,
    /// and its number would then pass to another record.
    pub fn after(&mut self, copied: Option<&Position>, head: &ChainHead) -> io::Result<Batch> {
        // A copy of another trail, or of more than this one has, gets all of it.
        let known = copied.filter(|copied| copied.chain == head.chain && copied.seq <= head.seq);
        let mut last = known.map_or(0, |known| known.seq);
        let mut batch = Batch { after: copied.cloned(), ..Batch::default() };
        if last == head.seq {
            return Ok(batch);
        }
        let mut reader = match self.open.take() {
            Some((reader, position)) if Some(&position) == known => reader,
            _ => {
                self.unsynced = None;
                let mut reader = Reader::open(&self.folder, true)?;
                reader.skip_files_before(last + 1);
                reader
            }
        };
        let mut len = 0;
        while len < BATCH_LEN && last < head.seq {
            let Some(line) = self.next_line(&mut reader)? else { break };
            match Position::of_line(&line).filter(|position| position.chain == head.chain) {
                Some(Position { seq, .. }) if seq > head.seq => {
                    self.unsynced = Some(line);
                    break;
                }
                Some(Position { seq, .. }) if seq > last => {
                    (last, len) = (seq, len + line.len());
                    batch.lines.push(line);
                }
                _ => {}
            }
        }
        batch.has_more = len >= BATCH_LEN && last < head.seq;
        self.open = Some((reader, Position { chain: head.chain.clone(), seq: last }));
        Ok(batch)
    }

    fn next_line(&mut self, reader: &mut Reader) -> io::Result<Option<String>> {
        if let Some(line) = self.unsynced.take() {
            return Ok(Some(line));
        }
        if let Some(entry) = reader.read()? {
            return Ok(Some(entry.json));
        }
        reader.refresh()?;
        Ok(reader.read()?.map(|entry| entry.json))
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;
    use crate::{AuditSink, AuditTrail, Event, Origin, Record, TrailSettings};

    #[test]
    fn a_copy_gets_each_record_once_from_wherever_it_has_got() {
        let folder = tempfile::tempdir().unwrap();
        let origin = Origin { job: None, uid: 0, node: "n".into() };
        let settings = TrailSettings { file_size: 64 << 10, files: 1000, syslog: None };
        let trail = AuditTrail::open(folder.path(), origin.clone(), settings).unwrap();
        let write = |count| {
            for _ in 0..count {
                trail.write(Record::new(SystemTime::now(), Event::Open, &origin)).unwrap();
            }
            trail.head().unwrap()
        };
        let mut batches = Batches::new(folder.path());
        let mut copy = |mut copied: Option<Position>, head: &ChainHead| {
            let mut numbers = Vec::new();
            loop {
                let batch = batches.after(copied.as_ref(), head).unwrap();
                for line in &batch.lines {
                    numbers.push(copied.insert(Position::of_line(line).unwrap()).seq);
                }
                if !batch.has_more {
                    return numbers;
                }
            }
        };
        let (first, second) = (write(3000), write(500));
        let at = |seq| Some(Position { chain: first.chain.clone(), seq });
        assert_eq!(copy(None, &first), Vec::from_iter(1..=3000));
        assert_eq!(copy(at(3000), &second), Vec::from_iter(3001..=3500));
        assert!(copy(at(3500), &second).is_empty());
        assert_eq!(copy(at(3500), &write(1)), [3501]);
        assert_eq!(copy(at(1234), &second), Vec::from_iter(1235..=3500));
        for foreign in [at(9999), Some(Position { chain: "other".into(), seq: 7 })] {
            assert_eq!(copy(foreign, &second).len(), 3500);
        }
    }
}
