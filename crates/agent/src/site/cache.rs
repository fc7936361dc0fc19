//! What the agent keeps on disk, so that it can be restarted while the authority is away.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use authkey_authority_client::StateCache;
use authkey_cluster::config::Config;
use authkey_cluster::pem;
use authkey_cluster::wire::{JobAssignment, NodeReport, NodeSnapshot, NodeUpdate, Revision};
use authkey_io::file::FileError;
use authkey_io::frame;
use authkey_proto::{Format, JobId};
use authkey_trust::{Grace, Grant, NodeCertificate, Roots};
use serde::{Deserialize, Serialize};

const FORMAT: Format =
    Format { name: "agent's memory", tag: *b"AKAM", version: 2, max_len: frame::MAX_LEN };

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct CachedState {
    /// The roots in the configuration when the rest was learned.
    configured_roots: Roots,
    /// The last update's snapshot, less the jobs that have ended here since.
    pub(super) snapshot: Option<NodeSnapshot>,
    /// The node's certificate, with the `certificate` tag of the snapshot that it was made for.
    pub(super) certificate: Option<(Vec<u8>, u64)>,
    /// Each grant comes with the start of the run that it is for.
    pub(super) grants: BTreeMap<JobId, (SystemTime, Grant)>,
    /// What the agent has yet to tell the authority.
    pub(super) unreported: NodeReport,
    /// The last update as it came, which a restored authority may ask for. Version 1 lacks this.
    pub(super) update: Option<NodeUpdate>,
}

impl CachedState {
    pub(super) fn file(config: &Config) -> StateCache {
        StateCache::new(FORMAT, config.agent.state.join("memory"))
    }

    /// If the administrator has replaced the roots with any but those that the authority had last
    /// sent, what was learned under the old ones is void.
    pub(super) fn load(config: &Config) -> Result<Self, FileError> {
        let configured_roots = pem::read_roots(&config.cluster.root)?;
        // postcard encodes `None` as a zero.
        Ok(match Self::file(config).load_extended::<Self>(1, &[0]) {
            Some(stored)
                if stored.configured_roots == configured_roots
                    || stored.roots().contains(&configured_roots) =>
            {
                Self { configured_roots, ..stored }
            }
            _ => Self {
                configured_roots,
                snapshot: None,
                certificate: None,
                grants: BTreeMap::new(),
                unreported: NodeReport::default(),
                update: None,
            },
        })
    }

    pub(super) fn roots(&self) -> &Roots {
        self.snapshot.as_ref().map_or(&self.configured_roots, |snapshot| &snapshot.roots)
    }

    pub(super) fn revision(&self) -> Revision {
        self.update.as_ref().map(|update| update.receipt.revision).unwrap_or_default()
    }

    pub(super) fn grace(&self, job: &JobAssignment) -> Grace {
        let length = self.update.as_ref().map_or(Duration::ZERO, |update| update.grace);
        Grace { length, since: job.since }
    }

    pub(super) fn certificate(&self) -> Option<NodeCertificate> {
        NodeCertificate::from_der(&self.certificate.as_ref()?.0).ok()
    }

    /// Those in the node's certificate: none if it has no certificate yet.
    pub(super) fn addresses(&self) -> Vec<IpAddr> {
        self.certificate().map(|node| node.addresses().to_vec()).unwrap_or_default()
    }

    pub(super) fn grant(&self, job: &JobId) -> Option<&Grant> {
        self.grants.get(job).map(|(_, grant)| grant)
    }
}
