//! All that the authority knows, in memory. Each change goes to the store first.

pub(crate) mod guards;
mod heads;
pub(crate) mod jobs;
pub(crate) mod news;
pub(crate) mod nodes;
pub(crate) mod orders;
pub(crate) mod pending_nodes;
mod users;
mod uses;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::SystemTime;

use authkey_cluster::config::Config;
use authkey_cluster::wire::{BootState, IdentityInfo};
use authkey_policy::Policy;
use authkey_proto::{JobId, Label, NodeName};
use authkey_trust::Fingerprint;
use serde::{Deserialize, Serialize};

use self::guards::Guards;
use self::jobs::Jobs;
use self::news::Newsroom;
use self::nodes::{Asset, Node};
use self::orders::Crew;
use self::pending_nodes::Applicants;
use self::users::Users;
use self::uses::Uses;
use crate::Error;
use crate::keyring::Keyring;
use crate::store::{Batch, Store, Stored};

/// The name of a record that is alone on its shelf.
const ONLY: &str = "";

pub(crate) struct Books {
    pub(crate) store: Box<dyn Store>,
    pub(crate) keyring: Arc<Keyring>,
    pub(crate) nodes: BTreeMap<NodeName, Node>,
    /// Which of those has each TPM and each address.
    owners: HashMap<Asset, NodeName>,
    pub(crate) pending_nodes: Applicants,
    pub(crate) jobs: Jobs,
    pub(crate) policy: Policy,
    pub(crate) uses: Uses,
    pub(crate) users: Users,
    pub(crate) guards: Guards,
    /// Those that have been asked for since they last changed.
    crews: HashMap<JobId, Crew>,
    pub(crate) boot: BTreeMap<Label, BootState>,
    pub(crate) identities: HashMap<Fingerprint, IdentityInfo>,
    pub(crate) newsroom: Newsroom,
    /// When the scheduler last listed its jobs.
    pub(crate) reconciled: Option<SystemTime>,
}

impl Stored for BootState {
    const SHELF: &str = "boot state";
}

impl Stored for IdentityInfo {
    const SHELF: &str = "identity";
}

#[derive(Serialize, Deserialize)]
struct StoredPolicy(Vec<u8>);

impl Stored for StoredPolicy {
    const SHELF: &str = "ledger";
}

impl Books {
    pub(crate) fn open(
        mut store: Box<dyn Store>,
        config: &Config,
        now: SystemTime,
    ) -> Result<Self, Error> {
        let keyring = match store.get(ONLY)? {
            Some(keys) => Keyring::load(keys, now)?,
            None => {
                let keyring = Keyring::generate(config.authority.tpm.as_deref(), now)?;
                store.commit(Batch::default().put(ONLY, &keyring.keys))?;
                keyring
            }
        };
        let policy = store.get(ONLY)?.map(|StoredPolicy(bytes)| Policy::from_bytes(&bytes));
        let nodes = store.all()?.into_iter().collect();
        let jobs = Jobs::load(&*store)?;
        Ok(Self {
            keyring: keyring.into(),
            owners: nodes::owners(&nodes),
            nodes,
            pending_nodes: Applicants::default(),
            policy: policy.transpose()?.unwrap_or_default(),
            uses: Uses::load(&*store, &jobs)?,
            users: Users::new(config),
            jobs,
            guards: Guards::load(&*store)?,
            crews: HashMap::new(),
            boot: store.all()?.into_iter().collect(),
            identities: store.all()?.into_iter().collect(),
            newsroom: Newsroom::new()?,
            reconciled: None,
            store,
        })
    }

    pub(crate) fn set_keyring(&mut self, keyring: Keyring) -> Result<(), Error> {
        self.store.commit(Batch::default().put(ONLY, &keyring.keys))?;
        self.keyring = keyring.into();
        self.newsroom.tell_all();
        Ok(())
    }

    pub(crate) fn set_ledger(&mut self, policy: Policy) -> Result<(), Error> {
        self.store.commit(Batch::default().put(ONLY, &StoredPolicy(policy.to_bytes()?)))?;
        let concerned = policy.affected_members(&self.policy);
        self.policy = policy;
        self.tell_members(&concerned);
        Ok(())
    }
}
