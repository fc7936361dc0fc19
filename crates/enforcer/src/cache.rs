//! What the enforcer keeps on disk. It stores no paths, because the kernel keeps those.

use authkey_authority_client::{Error, StateCache};
use authkey_cluster::config::Config;
use authkey_cluster::pem;
use authkey_cluster::wire::Bindings;
use authkey_proto::Format;
use authkey_trust::Roots;
use serde::{Deserialize, Serialize};

const FORMAT: Format =
    Format { name: "enforcer's memory", tag: *b"AKEM", version: 1, max_len: 1 << 20 };

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct CachedState {
    /// The roots in the configuration when the rest was learned.
    configured_roots: Roots,
    pub(crate) roots: Roots,
    pub(crate) bindings: Bindings,
}

impl CachedState {
    pub(crate) fn file(config: &Config) -> StateCache {
        StateCache::new(FORMAT, config.agent.state.join("bindings"))
    }

    /// If the administrator has replaced the roots with any but those that the authority had last
    /// sent, what was learned under the old ones is void.
    pub(crate) fn load(config: &Config) -> Result<Self, Error> {
        let roots = pem::read_roots(&config.cluster.root)?;
        Ok(match Self::file(config).load::<Self>() {
            Some(stored) if stored.configured_roots == roots || stored.roots.contains(&roots) => {
                Self { configured_roots: roots, ..stored }
            }
            _ => Self { configured_roots: roots.clone(), roots, bindings: Bindings::new() },
        })
    }
}
