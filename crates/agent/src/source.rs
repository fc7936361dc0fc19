//! Where an agent gets its job's grant and policy.

use std::fmt::Debug;
use std::time::SystemTime;

use authkey_proto::shared::{KeyError, KeyRequest, KeyResponse, SharedKey};
use authkey_trust::{Grace, Grant};

use crate::policy_cache::PolicyCache;

pub trait GrantSource: Debug + Send + Sync {
    /// The newest grant. Every request calls this, so it must not wait on a network.
    fn current(&self, now: SystemTime) -> Grant;

    /// How much longer the job's grants count between its own nodes.
    fn grace(&self) -> Grace {
        Grace::NONE
    }
}

/// A grant by itself is never renewed.
impl GrantSource for Grant {
    fn current(&self, _: SystemTime) -> Grant {
        self.clone()
    }
}

/// Where an agent learns of shared keys, revocations and other jobs.
pub trait PolicySource: Debug + Send + Sync {
    /// Every request reads this cache, and the source updates it from its own thread.
    fn policy_cache(&self) -> &PolicyCache;

    /// Brings the cache up to date, and waits at most a second for that. The agent may call this
    /// before it denies a connection, but never for one that the cache allows.
    fn refresh(&self);

    /// Has the authority carry out and audit a request of the job's user. A change is in the cache
    /// when this returns.
    fn manage(&self, request: KeyRequest) -> Result<KeyResponse, KeyError>;

    /// Called for each lease on a shared key. It must not wait on a network.
    fn on_key_use(&self, _key: SharedKey) {}
}
