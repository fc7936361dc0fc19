//! What the enforcer keeps on disk. Paths are not among it: the kernel keeps those.

use std::path::Path;

use authkey_authority_client::StateCache;
use authkey_cluster::wire::Bindings;
use authkey_proto::Format;
use authkey_trust::Roots;
use serde::{Deserialize, Serialize};

const FORMAT: Format =
    Format { name: "enforcer's memory", tag: *b"AKEM", version: 1, max_len: 1 << 20 };

/// None of it is secret, and the authority can give all of it again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Memory {
    /// The configured roots, from which the rest was learned.
    pub(crate) anchors: Roots,
    pub(crate) roots: Roots,
    pub(crate) bindings: Bindings,
}

impl Memory {
    pub(crate) fn load(state: &Path, anchors: Roots) -> Self {
        // Roots that the administrator has replaced outrank any that were learned.
        let stored = cache(state).load::<Self>().filter(|it| it.anchors == anchors);
        stored.unwrap_or_else(|| Self { roots: anchors.clone(), anchors, bindings: [].into() })
    }
}

pub(crate) fn cache(state: &Path) -> StateCache {
    StateCache::new(FORMAT, state.join("bindings"))
}
