//! Keeps a run's record in the ledger, by which other jobs know that it is live.

use std::sync::Arc;
use std::time::Duration;

use authkey_io::{Waker, Worker, WorkerContext, host};
use authkey_policy::RunId;
use authkey_proto::Clock;
use authkey_trust::Grant;

use super::store::LOCK_PATIENCE;
use super::{Error, PolicyStore};
use crate::{GrantSource, PolicyCache};

/// Enough for every node of a large job to take its turn.
const FIRST_PATIENCE: Duration = Duration::from_secs(300);
/// The least time between two looks at the record, unless grants are very short.
const PAUSE: Duration = Duration::from_secs(1);

/// The thread that does it. When dropped, it records that the run has ended.
#[derive(Debug)]
pub(super) struct Heartbeat {
    _worker: Worker,
}

impl Heartbeat {
    /// The first record is on disk when this returns. `waker` says that the ledger may have lost it.
    pub(super) fn start(
        store: PolicyStore,
        grants: Arc<dyn GrantSource>,
        policy_cache: Arc<PolicyCache>,
        clock: Arc<dyn Clock>,
        waker: Waker,
    ) -> Result<Self, Error> {
        let first = grants.current(clock.now());
        let id = RunId::from_ne_bytes(host::random().map_err(Error::System)?);
        record(&store, id, &first, &*clock, FIRST_PATIENCE)?;
        let interval = first.lifetime() / 8;
        let pause = interval.min(PAUSE);
        let beat = move |context: &WorkerContext| {
            loop {
                context.sleep(pause);
                if context.is_stopping() {
                    break;
                }
                let (grant, (_, policy)) = (grants.current(clock.now()), policy_cache.read());
                if policy.is_some_and(|it| !it.has_run(grant.identity(), id, grant.expires())) {
                    // If this keeps failing the record runs out, and other jobs cut us off.
                    let _ = record(&store, id, &grant, &*clock, LOCK_PATIENCE);
                } else {
                    context.wait(&[], Some(interval - pause));
                }
            }
            // Without this, peers give `grant_expired` in place of `job_ended`.
            let _ = store.update(LOCK_PATIENCE, clock.now(), |policy| {
                policy.end_run(first.identity(), id);
                Ok(())
            });
        };
        Ok(Self {
            _worker: Worker::spawn_with("authkey-beat", waker, beat).map_err(Error::System)?,
        })
    }
}

fn record(
    store: &PolicyStore,
    id: RunId,
    grant: &Grant,
    clock: &dyn Clock,
    wait: Duration,
) -> Result<(), Error> {
    let now = clock.now();
    store.update(wait, now, |policy| {
        Ok(policy.renew_run(grant.identity(), id, grant.expires(), now)?)
    })
}
