//! The records of several paths, merged by time.

use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::Result;
use authkey_audit::{Entry, Reader};

use super::default_paths::{self, unreadable};
use crate::output::say;

/// How many paths are open, and merged, at once, unless they are followed.
const MAX_OPEN: usize = 256;

#[derive(clap::Args)]
pub struct Paths {
    /// Folders of trails, files of JSON lines, or - for stdin [default: the services' trails in
    /// /var/log, else audit/ in your state folder]
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
}

pub struct Sources {
    unopened: std::vec::IntoIter<PathBuf>,
    open: Vec<Source>,
    follow: bool,
}

struct Source {
    path: PathBuf,
    reader: Reader,
    next: Option<Entry>,
    /// The reader has nothing more for now.
    is_drained: bool,
}

impl Sources {
    pub fn new(Paths { paths }: Paths, follow: bool) -> Result<Self> {
        let paths = if paths.is_empty() { default_paths::to_read()? } else { paths };
        Ok(Self { unopened: paths.into_iter(), open: Vec::new(), follow })
    }

    /// The earliest record that has been written so far.
    pub fn next(&mut self) -> Result<Option<Entry>> {
        loop {
            for source in &mut self.open {
                source.fill()?;
            }
            let entries = self.open.iter_mut().map(|source| &mut source.next);
            // Times of one length and zone sort as text.
            let earliest =
                entries.filter(|next| next.is_some()).min_by(|a, b| time(a).cmp(&time(b)));
            if earliest.is_some() || self.unopened.len() == 0 {
                return Ok(earliest.and_then(Option::take));
            }
            let batch =
                self.unopened.by_ref().take(if self.follow { usize::MAX } else { MAX_OPEN });
            self.open = batch.map(|path| Source::open(path, self.follow)).collect::<Result<_>>()?;
        }
    }

    /// Whether more may come after the end.
    pub fn follows(&self) -> bool {
        self.open.iter().any(|source| source.reader.follows())
    }

    pub fn refresh(&mut self) -> Result<()> {
        for source in self.open.iter_mut().filter(|source| source.reader.follows()) {
            source.reader.refresh().map_err(|error| unreadable(&source.path, error))?;
            source.is_drained = false;
        }
        Ok(())
    }
}

impl Source {
    fn open(path: PathBuf, follow: bool) -> Result<Self> {
        let reader = if path == Path::new("-") {
            io::stdin().as_fd().try_clone_to_owned().map(|fd| Reader::of_stream(fd.into()))
        } else {
            Reader::open(&path, follow)
        };
        let reader = reader.map_err(|error| unreadable(&path, error))?;
        Ok(Self { path, reader, next: None, is_drained: false })
    }

    fn fill(&mut self) -> Result<()> {
        if self.next.is_some() || self.is_drained {
            return Ok(());
        }
        self.next = self.reader.read().map_err(|error| unreadable(&self.path, error))?;
        self.is_drained = self.next.is_none();
        let path = &self.path;
        let missed = self.reader.take_missed();
        if missed > 0 {
            say!(
                "warning: {path:?}: records whose files were removed before they could be read: \
                 {missed}; raise `files` or `file_size_mib` under [audit]"
            );
        }
        let skipped = if self.is_drained { self.reader.take_skipped() } else { 0 };
        if skipped > 0 {
            say!(
                "warning: {path:?}: lines skipped as damaged, or not records of this release: {skipped}"
            );
        }
        Ok(())
    }
}

fn time(entry: &Option<Entry>) -> Option<&str> {
    entry.as_ref().map(|entry| entry.record.time.as_str())
}
