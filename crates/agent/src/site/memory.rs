//! What the agent keeps on disk, so that it can be restarted while the authority is away.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use authkey_cluster::files::{self, FileError};
use authkey_cluster::wire::{News, Report};
use authkey_cluster::{frame, log};
use authkey_proto::JobId;
use authkey_trust::{Format, Grant, Roots};
use serde::{Deserialize, Serialize};

const FORMAT: Format =
    Format { name: "agent's memory", tag: *b"AKAM", version: 1, max_len: frame::MAX_LEN };

/// None of it is secret, and the authority can give all of it again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Memory {
    /// The configured roots, from which the rest was learned.
    pub(super) anchors: Roots,
    pub(super) news: Option<News>,
    /// The node's certificate, and the tag of the news that it was made for.
    pub(super) certificate: Option<(Vec<u8>, u64)>,
    /// Each with the start of the run that it is for.
    pub(super) grants: BTreeMap<JobId, (SystemTime, Grant)>,
    /// What the authority has yet to hear.
    pub(super) outbox: Report,
}

impl Memory {
    pub(super) fn blank(anchors: Roots) -> Self {
        Self {
            anchors,
            news: None,
            certificate: None,
            grants: BTreeMap::new(),
            outbox: Report::default(),
        }
    }

    pub(super) fn load(state: &Path, anchors: Roots) -> Self {
        let path = path(state);
        let read = files::read(&path, FORMAT.max_len).and_then(|bytes| {
            let decoded = bytes.map(|bytes| FORMAT.decode::<Self>(&bytes)).transpose();
            decoded.map_err(|why| FileError::new(&path, why))
        });
        let stored = read.map_err(|why| log(format_args!("{why}; asking the authority afresh")));
        // Roots that the administrator has replaced outrank any that were learned.
        stored
            .ok()
            .flatten()
            .filter(|it| it.anchors == anchors)
            .unwrap_or_else(|| Self::blank(anchors))
    }

    /// If it can't be written it is removed, since an old one could bring back a revoked right.
    pub(super) fn store(&self, state: &Path) {
        let path = path(state);
        let bytes = FORMAT.encode(self).map_err(|why| FileError::new(&path, why));
        if let Err(why) = bytes.and_then(|bytes| files::replace(&path, &bytes))
            && fs::remove_file(&path).is_ok()
        {
            log(format_args!("{why}; until that is mended, a restart needs the authority"));
        }
    }

    pub(super) fn roots(&self) -> &Roots {
        self.news.as_ref().map_or(&self.anchors, |news| &news.roots)
    }
}

fn path(state: &Path) -> PathBuf {
    state.join("memory")
}
