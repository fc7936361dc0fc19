//! What the agent keeps on disk, so that it can be restarted while the authority is away.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::SystemTime;

use authkey_authority_client::StateCache;
use authkey_cluster::wire::{NodeReport, NodeSnapshot};
use authkey_io::frame;
use authkey_proto::{Format, JobId};
use authkey_trust::{Grant, Roots};
use serde::{Deserialize, Serialize};

const FORMAT: Format =
    Format { name: "agent's memory", tag: *b"AKAM", version: 1, max_len: frame::MAX_LEN };

/// None of it is secret, and the authority can give all of it again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Memory {
    /// The configured roots, from which the rest was learned.
    pub(super) anchors: Roots,
    pub(super) news: Option<NodeSnapshot>,
    /// The node's certificate, and the tag of the news that it was made for.
    pub(super) certificate: Option<(Vec<u8>, u64)>,
    /// Each with the start of the run that it is for.
    pub(super) grants: BTreeMap<JobId, (SystemTime, Grant)>,
    /// What the authority has yet to hear.
    pub(super) outbox: NodeReport,
}

impl Memory {
    pub(super) fn blank(anchors: Roots) -> Self {
        Self {
            anchors,
            news: None,
            certificate: None,
            grants: BTreeMap::new(),
            outbox: NodeReport::default(),
        }
    }

    pub(super) fn load(state: &Path, anchors: Roots) -> Self {
        // Roots that the administrator has replaced outrank any that were learned.
        let stored = cache(state).load::<Self>().filter(|it| it.anchors == anchors);
        stored.unwrap_or_else(|| Self::blank(anchors))
    }

    pub(super) fn roots(&self) -> &Roots {
        self.news.as_ref().map_or(&self.anchors, |news| &news.roots)
    }
}

pub(super) fn cache(state: &Path) -> StateCache {
    StateCache::new(FORMAT, state.join("memory"))
}
