//! The state folder's ledger, as one job's agent sees it.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use authkey_audit::AuditFile;
use authkey_io::Waker;
use authkey_proto::shared::{KeyError, KeyRequest, KeyResponse};
use authkey_proto::{Clock, RateLimiter};

use super::follower::Follower;
use super::heartbeat::Heartbeat;
use super::{Error, Home, KeyManager, PolicyStore};
use crate::{GrantSource, PolicyCache, PolicySource, auditor, lock};

/// The least time between the starts of one job's changes.
const PACE: Duration = Duration::from_millis(10);

/// Follows the ledger, and keeps the job's own record in it until dropped.
#[derive(Debug)]
pub struct HomePolicySource {
    desk: KeyManager,
    clock: Arc<dyn Clock>,
    changes: Mutex<RateLimiter>,
    _heartbeat: Heartbeat,
    follower: Follower,
}

impl HomePolicySource {
    /// Starts to do so for the job that `grants` name.
    pub fn start(
        home: &Home,
        grants: Arc<dyn GrantSource>,
        clock: Arc<dyn Clock>,
        audit: Arc<AuditFile>,
    ) -> Result<Self, Error> {
        let (store, grant) = (PolicyStore::new(home), grants.current(clock.now()));
        let heartbeat_waker = Waker::new().map_err(Error::System)?;
        let theirs = heartbeat_waker.clone();
        let follower =
            Follower::start(store.clone(), &grant, clock.clone(), move || theirs.wake())?;
        let _heartbeat = Heartbeat::start(
            store.clone(),
            grants,
            follower.policy_cache.clone(),
            clock.clone(),
            heartbeat_waker,
        )?;
        let desk =
            KeyManager { store, origin: auditor::origin(grant.identity()), audit: Some(audit) };
        Ok(Self { desk, clock, changes: RateLimiter::new(1, PACE).into(), _heartbeat, follower })
    }
}

impl PolicySource for HomePolicySource {
    fn policy_cache(&self) -> &PolicyCache {
        &self.follower.policy_cache
    }

    fn catch_up(&self) {
        self.follower.catch_up();
    }

    fn manage(&self, request: KeyRequest) -> Result<KeyResponse, KeyError> {
        if matches!(request, KeyRequest::Next(_)) {
            return self.desk.ask_at(request, self.clock.now());
        }
        let wait = lock(&self.changes).reserve(Instant::now());
        thread::sleep(wait);
        self.desk.ask_at(request, self.clock.now()).inspect(|_| self.catch_up())
    }
}
