//! All that the authority knows, in memory.
//!
//! `updates` makes every change. `snapshot` and `filter_policy` work out what agents and enforcers
//! are told. The other modules each hold one kind of data.

mod audit_heads;
pub mod enforcers;
mod filter_policy;
pub mod jobs;
mod key_uses;
mod multi_map;
pub mod nodes;
pub mod pending_nodes;
mod snapshot;
mod updates;
mod users;
mod watchers;

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::SystemTime;

use authkey_cluster::config::Config;
use authkey_cluster::wire::{BootState, IdentityInfo};
use authkey_policy::Policy;
use authkey_proto::{JobId, Label};
use authkey_trust::Fingerprint;
use serde::{Deserialize, Serialize};

pub use self::audit_heads::AuditHeads;
use crate::error::Result;
use crate::keyring::Keyring;
use crate::store::{Batch, Store, Stored};

/// The name of a record that is alone in its table.
const SINGLETON: &str = "";

pub struct State {
    pub store: Box<dyn Store>,
    pub keyring: Arc<Keyring>,
    pub nodes: nodes::Nodes,
    pub pending_nodes: pending_nodes::PendingNodes,
    pub jobs: jobs::Jobs,
    pub policy: Policy,
    pub key_uses: key_uses::KeyUses,
    pub users: users::Users,
    pub enforcers: enforcers::Enforcers,
    pub boot_states: BTreeMap<Label, BootState>,
    pub identities: HashMap<Fingerprint, IdentityInfo>,
    pub watchers: watchers::Watchers,
    /// When the scheduler last listed its jobs.
    pub reconciled: Option<SystemTime>,
    /// All the enforcers of a job ask for its hosts' addresses, so those are worked out once.
    job_address_cache: HashMap<JobId, Arc<[IpAddr]>>,
}

impl Stored for BootState {
    const TABLE: &str = "boot state";
}

impl Stored for IdentityInfo {
    const TABLE: &str = "identity";
}

#[derive(Serialize, Deserialize)]
struct StoredPolicy(Vec<u8>);

impl Stored for StoredPolicy {
    const TABLE: &str = "ledger";
}

impl State {
    pub fn load(mut store: Box<dyn Store>, config: &Config, now: SystemTime) -> Result<Self> {
        let keyring = match store.get(SINGLETON)? {
            Some(keys) => Keyring::load(keys, now)?,
            None => {
                let keyring = Keyring::generate(config.authority.tpm.as_deref(), now)?;
                store.commit(Batch::default().put(SINGLETON, &keyring.keys))?;
                keyring
            }
        };
        let policy = store.get(SINGLETON)?.map(|StoredPolicy(bytes)| Policy::from_bytes(&bytes));
        let jobs = jobs::Jobs::load(&*store)?;
        Ok(Self {
            keyring: keyring.into(),
            nodes: nodes::Nodes::load(&*store)?,
            pending_nodes: Default::default(),
            policy: policy.transpose()?.unwrap_or_default(),
            key_uses: key_uses::KeyUses::load(&*store, &jobs)?,
            jobs,
            users: users::Users::new(config),
            enforcers: enforcers::Enforcers::load(&*store)?,
            boot_states: store.all()?,
            identities: store.all()?,
            watchers: watchers::Watchers::new()?,
            reconciled: None,
            job_address_cache: HashMap::new(),
            store,
        })
    }
}
