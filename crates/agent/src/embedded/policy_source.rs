//! The state folder's ledger, as the source of one job's policy.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use authkey_audit::AuditFile;
use authkey_io::{Waker, Worker, lock};
use authkey_proto::shared::{KeyError, KeyRequest, KeyResponse};
use authkey_proto::{Clock, RateLimiter};

use super::ledger_watcher::LedgerWatcher;
use super::{Error, Home, KeyManager, PolicyStore, heartbeat};
use crate::{GrantSource, PolicyCache, PolicySource, auditor};

/// The least time between the starts of one job's changes to the ledger.
const CHANGE_INTERVAL: Duration = Duration::from_millis(10);
const REFRESH_TIMEOUT: Duration = Duration::from_secs(1);

/// Watches the ledger, and keeps the job's own record in it until it is dropped.
#[derive(Debug)]
pub struct HomePolicySource {
    keys: KeyManager,
    clock: Arc<dyn Clock>,
    changes: Mutex<RateLimiter>,
    _heartbeat: Worker,
    watcher: LedgerWatcher,
}

impl HomePolicySource {
    pub fn start(
        home: &Home,
        grants: Arc<dyn GrantSource>,
        clock: Arc<dyn Clock>,
        audit: Arc<AuditFile>,
    ) -> Result<Self, Error> {
        let store = PolicyStore::new(home);
        let grant = grants.current(clock.now());
        let on_read = Waker::new().map_err(Error::System)?;
        let watcher = LedgerWatcher::start(home.clone(), &grant, clock.clone(), on_read.clone())?;
        let policy_cache = watcher.policy_cache.clone();
        let _heartbeat =
            heartbeat::start(store.clone(), grants, policy_cache, clock.clone(), on_read)?;
        let keys =
            KeyManager { store, origin: auditor::origin(grant.identity()), audit: Some(audit) };
        let changes = RateLimiter::new(1, CHANGE_INTERVAL).into();
        Ok(Self { keys, clock, changes, _heartbeat, watcher })
    }
}

impl PolicySource for HomePolicySource {
    fn policy_cache(&self) -> &PolicyCache {
        &self.watcher.policy_cache
    }

    fn refresh(&self) {
        self.watcher.refresh(REFRESH_TIMEOUT);
    }

    fn manage(&self, request: KeyRequest) -> Result<KeyResponse, KeyError> {
        if matches!(request, KeyRequest::Next(_)) {
            return Ok(self.keys.apply(request, self.clock.now())?);
        }
        let delay = lock(&self.changes).reserve(Instant::now());
        thread::sleep(delay);
        Ok(self.keys.apply(request, self.clock.now()).inspect(|_| self.refresh())?)
    }
}
