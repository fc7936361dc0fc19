//! All that the authority knows, in memory.
//!
//! `transactions` stores each change and learns of other instances' changes, and `updates` applies
//! them. `snapshot` and `filter_policy` work out what agents and enforcers are told. The other modules
//! each hold one kind of data.

mod availability;
pub mod enforcers;
mod filter_policy;
mod job_hosts;
pub mod jobs;
mod key_uses;
mod multi_map;
pub mod nodes;
mod pending_nodes;
mod presence;
pub mod revocations;
mod shared_keys;
mod snapshot;
mod transactions;
mod updates;
mod users;
mod watchers;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::{Instant, SystemTime};

use authkey_cluster::SteadyClock;
use authkey_cluster::config::Config;
use authkey_cluster::wire::{BootState, IdentityInfo, JobNodes, Revision};
use authkey_proto::{Clock, JobId, JobPrefix, Label, NodeName};
use authkey_trust::Fingerprint;
use tokio_rustls::rustls::ServerConfig;

pub use self::availability::Availability;
use crate::error::{Error, Result};
use crate::keyring::Keyring;
use crate::model::{
    BootCheck, Change, Contents, QuoteRequest, RecentRevocations, Recovery, Revocation,
    SchedulerStatus, Stamp,
};
use crate::store::{Instances, Store};

pub struct State {
    pub store: Store,
    /// The last change that memory holds.
    pub stamp: Stamp,
    pub keyring: Arc<Keyring>,
    pub records: Records,
    pub pending_nodes: pending_nodes::PendingNodes,
    pub users: users::Users,
    pub watchers: watchers::Watchers,
    /// Why enforcers cannot apply their policies, by their own account.
    pub enforcer_errors: BTreeMap<NodeName, String>,
    pub instances: Instances,
    pub availability: Arc<Availability>,
    /// This is a copy of the keyring's, so that accepting a connection never waits for the state.
    pub tls_config: Arc<Mutex<Arc<ServerConfig>>>,
    /// Why the last change could not be stored.
    pub write_failure: Option<String>,
    /// Why no disk space could be set aside for revocations.
    pub reserve_failure: Option<String>,
    /// Since when changes could be stored without a break.
    pub writable_since: SystemTime,
    /// When a node last handed back its receipt.
    pub last_recovered: Option<Instant>,
    /// The nodes that have handed back an enrolment to this instance since the last restore.
    pub recovered_enrolments: BTreeSet<NodeName>,
    /// Two earlier stamps, the older first, each with the time at which it was the latest.
    earlier_stamps: [(SystemTime, Stamp); 2],
    /// Revocations that are in force, although they could not be stored yet.
    unstored: Vec<Change>,
    /// Whether memory may lack part of a change, and must be read again.
    is_incomplete: bool,
    clock: Arc<SteadyClock>,
}

/// What memory holds of the database, apart from the signing keys.
#[derive(Default)]
pub struct Records {
    pub nodes: nodes::Nodes,
    pub boot_checks: HashMap<NodeName, BootCheck>,
    pub quotes: HashMap<NodeName, QuoteRequest>,
    pub jobs: jobs::Jobs,
    pub shared_keys: shared_keys::SharedKeys,
    pub key_uses: key_uses::KeyUses,
    pub enforcers: enforcers::Enforcers,
    pub boot_states: BTreeMap<Label, BootState>,
    /// A digest of those, or 0 if there is none.
    pub boot_policy: u64,
    pub identities: HashMap<Fingerprint, IdentityInfo>,
    pub recent_revocations: Arc<RecentRevocations>,
    pub schedulers: BTreeMap<Option<JobPrefix>, SchedulerStatus>,
    pub recovery: Option<Recovery>,
    pub recovered: BTreeSet<NodeName>,
    pub recovered_revocations: BTreeSet<Revocation>,
    /// All the enforcers of a job ask for its hosts' addresses, so those are worked out once.
    job_hosts: HashMap<JobId, JobHosts>,
    /// When this instance saw the first boot state being allowed, unless that was so at its start.
    boot_policy_began: Option<SystemTime>,
}

/// Each part is made when it is first asked for.
#[derive(Default)]
struct JobHosts {
    addresses: Option<Arc<[IpAddr]>>,
    nodes: Option<Arc<JobNodes>>,
}

impl State {
    /// `last_known` is the latest revision that this host has seen.
    pub fn load(
        mut store: Store,
        config: &Config,
        clock: Arc<SteadyClock>,
        last_known: Revision,
    ) -> Result<Self> {
        let contents = load_contents(&mut store)?;
        let keyring = Keyring::load(contents.signing_keys.clone(), clock.now())?;
        let name = config.agent.node_name();
        let name =
            name.map_err(|why| Error::Invalid(format!("{why}; set `name` under [agent]")))?;
        let mut state = Self {
            availability: Availability::new(store.is_shared()).into(),
            store,
            stamp: Stamp { revision: last_known, ..contents.stamp },
            earlier_stamps: [(clock.now(), contents.stamp); 2],
            tls_config: Mutex::new(keyring.tls_config.clone()).into(),
            keyring: keyring.into(),
            records: Records::default(),
            pending_nodes: Default::default(),
            users: users::Users::new(config),
            watchers: Default::default(),
            enforcer_errors: BTreeMap::new(),
            instances: Instances::new(name),
            write_failure: None,
            reserve_failure: None,
            writable_since: clock.now(),
            last_recovered: None,
            recovered_enrolments: BTreeSet::new(),
            unstored: Vec::new(),
            is_incomplete: true,
            clock,
        };
        state.join_instances(contents.stamp)?;
        state.take_contents(contents, false)?;
        state.store.unlock();
        Ok(state)
    }
}

fn load_contents(store: &mut Store) -> Result<Contents> {
    let name = store.name();
    store.load()?.ok_or_else(|| {
        Error::Unavailable(format!("{name} holds no authority any more; restore a backup"))
    })
}
