//! Reads lines of bounded length.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};

/// The longest line, with its newline. No record that a trail writes comes near it.
pub const MAX_LINE: u64 = 64 * 1024;

pub enum Line<'a> {
    /// With its newline.
    Whole(&'a [u8]),
    TooLong,
    /// What follows the last newline: a line being written, or one whose writer died.
    Unfinished(&'a [u8]),
}

pub struct Lines {
    input: BufReader<File>,
    line: Vec<u8>,
    /// Where the line after the last finished one starts.
    offset: u64,
}

impl Lines {
    pub fn new(file: File) -> Self {
        Self { input: BufReader::with_capacity(MAX_LINE as usize, file), line: vec![], offset: 0 }
    }

    pub fn file(&self) -> &File {
        self.input.get_ref()
    }

    pub fn offset(&self) -> u64 {
        self.offset
    }

    pub fn seek(&mut self, offset: u64) -> io::Result<()> {
        self.offset = self.input.seek(SeekFrom::Start(offset))?;
        Ok(())
    }

    pub fn next(&mut self) -> io::Result<Option<Line<'_>>> {
        let mut len = 0;
        loop {
            self.line.clear();
            let read = (&mut self.input).take(MAX_LINE).read_until(b'\n', &mut self.line)? as u64;
            len += read;
            if self.line.ends_with(b"\n") {
                self.offset += len;
                return Ok(Some(if len == read { Line::Whole(&self.line) } else { Line::TooLong }));
            }
            if read < MAX_LINE {
                let rest: &[u8] = if len == read { &self.line } else { &[] };
                return Ok((len > 0).then_some(Line::Unfinished(rest)));
            }
        }
    }
}
