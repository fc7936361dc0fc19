//! What the agent keeps on disk, so that it can be restarted while the authority is away.

use std::collections::BTreeMap;
use std::time::SystemTime;

use authkey_authority_client::StateCache;
use authkey_cluster::config::Config;
use authkey_cluster::pem;
use authkey_cluster::wire::{NodeReport, NodeSnapshot};
use authkey_io::file::FileError;
use authkey_io::frame;
use authkey_proto::{Format, JobId};
use authkey_trust::{Grant, NodeCertificate, Roots};
use serde::{Deserialize, Serialize};

const FORMAT: Format =
    Format { name: "agent's memory", tag: *b"AKAM", version: 1, max_len: frame::MAX_LEN };

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct CachedState {
    /// The roots in the configuration when the rest was learned.
    configured_roots: Roots,
    pub(super) snapshot: Option<NodeSnapshot>,
    /// The node's certificate, with the `certificate` tag of the snapshot that it was made for.
    pub(super) certificate: Option<(Vec<u8>, u64)>,
    /// Each grant comes with the start of the run that it is for.
    pub(super) grants: BTreeMap<JobId, (SystemTime, Grant)>,
    /// What the agent has yet to tell the authority.
    pub(super) unreported: NodeReport,
}

impl CachedState {
    pub(super) fn file(config: &Config) -> StateCache {
        StateCache::new(FORMAT, config.agent.state.join("memory"))
    }

    /// If the administrator has replaced the roots, what was learned under the old ones is void.
    pub(super) fn load(config: &Config) -> Result<Self, FileError> {
        let configured_roots = pem::read_roots(&config.cluster.root)?;
        Ok(match Self::file(config).load::<Self>() {
            Some(stored) if stored.configured_roots == configured_roots => stored,
            _ => Self {
                configured_roots,
                snapshot: None,
                certificate: None,
                grants: BTreeMap::new(),
                unreported: NodeReport::default(),
            },
        })
    }

    pub(super) fn roots(&self) -> &Roots {
        self.snapshot.as_ref().map_or(&self.configured_roots, |snapshot| &snapshot.roots)
    }

    pub(super) fn certificate(&self) -> Option<NodeCertificate> {
        NodeCertificate::from_der(&self.certificate.as_ref()?.0).ok()
    }

    pub(super) fn grant(&self, job: &JobId) -> Option<&Grant> {
        self.grants.get(job).map(|(_, grant)| grant)
    }
}
