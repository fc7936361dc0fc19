//! The state folder's ledger, as one job's agent sees it.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use authkey_io::AuditLog;
use authkey_proto::shared::{KeyError, KeyRequest, KeyResponse};
use authkey_trust::Clock;

use super::follower::Follower;
use super::heartbeat::{Cues, Heartbeat};
use super::{Desk, Error, Home, Store};
use crate::pace::take_turn;
use crate::{Bulletin, GrantSource, LedgerSource, auditor, lock};

/// The least time between the starts of one job's changes.
const PACE: Duration = Duration::from_millis(10);

/// Follows the ledger, and keeps the job's own record in it until dropped.
#[derive(Debug)]
pub struct HomeLedger {
    desk: Desk,
    clock: Arc<dyn Clock>,
    next_change: Mutex<Instant>,
    _heartbeat: Heartbeat,
    follower: Follower,
}

impl HomeLedger {
    /// Starts to do so for the job that `grants` name.
    pub fn start(
        home: &Home,
        grants: Arc<dyn GrantSource>,
        clock: Arc<dyn Clock>,
        audit: Arc<AuditLog>,
    ) -> Result<Self, Error> {
        let (store, grant) = (Store::new(home), grants.current(clock.now()));
        let cues = Cues::new();
        let follower = Follower::start(store.clone(), &grant, clock.clone(), cues.nudge())?;
        let _heartbeat = Heartbeat::start(
            store.clone(),
            grants,
            follower.bulletin.clone(),
            clock.clone(),
            cues,
        )?;
        let desk = Desk { store, origin: auditor::origin(grant.identity()), audit: Some(audit) };
        Ok(Self { desk, clock, next_change: Instant::now().into(), _heartbeat, follower })
    }
}

impl LedgerSource for HomeLedger {
    fn bulletin(&self) -> &Bulletin {
        &self.follower.bulletin
    }

    fn catch_up(&self) {
        self.follower.catch_up();
    }

    fn manage(&self, request: KeyRequest) -> Result<KeyResponse, KeyError> {
        if matches!(request, KeyRequest::Next(_)) {
            return self.desk.ask_at(request, self.clock.now());
        }
        let wait = take_turn(&mut lock(&self.next_change), PACE, Instant::now());
        thread::sleep(wait);
        self.desk.ask_at(request, self.clock.now()).inspect(|_| self.catch_up())
    }
}
