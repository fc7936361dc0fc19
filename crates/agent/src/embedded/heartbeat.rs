//! Keeps a run's record in the ledger, by which other jobs know that it is live.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use authkey_io::host;
use authkey_trust::ledger::RunId;
use authkey_trust::{Clock, Grant};

use super::store::LOCK_PATIENCE;
use super::{Error, Store};
use crate::{Bulletin, GrantSource};

/// Enough for every node of a large job to take its turn.
const FIRST_PATIENCE: Duration = Duration::from_secs(300);
const LONGEST_INTERVAL: Duration = Duration::from_secs(1);

/// The thread that does it. When dropped, it records that the run has ended.
#[derive(Debug)]
pub(super) struct Heartbeat(Option<(Sender<()>, JoinHandle<()>)>);

impl Heartbeat {
    /// The first record is on disk when this returns.
    pub(super) fn start(
        store: Store,
        grants: Arc<dyn GrantSource>,
        bulletin: Arc<Bulletin>,
        clock: Arc<dyn Clock>,
    ) -> Result<Self, Error> {
        let first = grants.current(clock.now());
        let id = RunId::from_ne_bytes(host::random().map_err(Error::System)?);
        record(&store, id, &first, &*clock, FIRST_PATIENCE)?;
        let interval = (first.lifetime() / 8).min(LONGEST_INTERVAL);
        let (stop, stopped) = mpsc::channel();
        let beat = move || {
            while stopped.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
                let (grant, (_, ledger)) = (grants.current(clock.now()), bulletin.read());
                if ledger.is_some_and(|it| !it.knows_run(grant.identity(), id, grant.expires())) {
                    // If this keeps failing the record runs out, and other jobs cut us off.
                    let _ = record(&store, id, &grant, &*clock, LOCK_PATIENCE);
                }
            }
            // Without this, peers give `grant_expired` in place of `job_ended`.
            let _ = store.update(LOCK_PATIENCE, clock.now(), |ledger| {
                ledger.end_run(first.identity(), id);
                Ok(())
            });
        };
        let thread = thread::Builder::new().name("authkey-beat".into()).spawn(beat);
        Ok(Self(Some((stop, thread.map_err(Error::System)?))))
    }
}

impl Drop for Heartbeat {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

fn record(
    store: &Store,
    id: RunId,
    grant: &Grant,
    clock: &dyn Clock,
    wait: Duration,
) -> Result<(), Error> {
    let now = clock.now();
    store.update(wait, now, |ledger| {
        Ok(ledger.renew_run(grant.identity(), id, grant.expires(), now)?)
    })
}
