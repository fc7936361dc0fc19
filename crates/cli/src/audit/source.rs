//! Where records come from: the cluster, or several paths merged by time.

use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::Result;
use authkey_audit::{Entry, Reader};
use authkey_cluster::wire::AuditQuery;

use super::cluster::ClusterSource;
use super::default_paths::{self, unreadable};
use crate::admin::Admin;
use crate::output::say;

/// How many paths are open, and merged, at once, unless they are followed.
const MAX_OPEN: usize = 256;
const INCOMPLETE: u8 = 3;

#[derive(clap::Args)]
pub struct Paths {
    /// Folders of trails, files of JSON lines, or - for stdin [default: the cluster's records for an
    /// administrator, your jobs' for a user of a cluster, and otherwise as --local]
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Read this host's service trails in /var/log, else audit/ in your state folder
    #[arg(long, conflicts_with = "identity")]
    local: bool,
    #[command(flatten)]
    admin: Admin,
}

pub struct Sources {
    cluster: Option<ClusterSource>,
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
    /// The cluster's records are narrowed down by `query`, and can't be followed.
    pub fn new(
        Paths { mut paths, local, admin }: Paths,
        query: AuditQuery,
        follow: bool,
    ) -> Result<Self> {
        let is_default = paths.is_empty() && !local;
        let cluster =
            if is_default && !follow { ClusterSource::open(&admin, query)? } else { None };
        if is_default && follow && admin.has_identity(&admin.config.load(&[]).unwrap_or_default()) {
            say!("following only this host's records; to follow the whole cluster's, use syslog");
        }
        if paths.is_empty() && cluster.is_none() {
            paths = default_paths::to_read()?;
        }
        Ok(Self { cluster, unopened: paths.into_iter(), open: Vec::new(), follow })
    }

    pub fn is_cluster(&self) -> bool {
        self.cluster.is_some()
    }

    /// The exit status, once all has been read.
    pub fn status(&self) -> u8 {
        if self.cluster.as_ref().is_some_and(|cluster| cluster.gaps > 0) { INCOMPLETE } else { 0 }
    }

    /// The earliest record that has been written so far.
    pub fn next(&mut self) -> Result<Option<Entry>> {
        if let Some(cluster) = &mut self.cluster {
            return cluster.next();
        }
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
