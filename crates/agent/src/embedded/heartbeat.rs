//! Keeps a run's record in the ledger, by which other jobs know that it is live.

use std::sync::Arc;
use std::time::Duration;

use authkey_io::{Waker, Worker, WorkerContext, host};
use authkey_policy::RunId;
use authkey_proto::Clock;
use authkey_trust::Grant;

use super::store::{LOCK_TIMEOUT, Urgency};
use super::{Error, PolicyStore};
use crate::{GrantSource, PolicyCache};

/// At the start of a large job, every node of it waits for the ledger's lock at once.
const FIRST_LOCK_TIMEOUT: Duration = Duration::from_secs(300);
/// The least time between two checks of the record, unless grants are very short.
const MIN_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The first record is on disk when this returns, and dropping the result records the run's end.
/// `on_read` is woken after each read of the ledger, which may have lost the record.
pub(super) fn start(
    store: PolicyStore,
    grants: Arc<dyn GrantSource>,
    policy_cache: Arc<PolicyCache>,
    clock: Arc<dyn Clock>,
    on_read: Waker,
) -> Result<Worker, Error> {
    let first = grants.current(clock.now());
    let run = RunId::from_ne_bytes(host::random().map_err(Error::System)?);
    let renew = move |store: &PolicyStore, grant: &Grant, now, lock_timeout| {
        store.update(Urgency::Routine(lock_timeout), now, |policy| {
            Ok(policy.renew_run(grant.identity(), run, grant.expires(), now)?)
        })
    };
    renew(&store, &first, clock.now(), FIRST_LOCK_TIMEOUT)?;
    let interval = first.lifetime() / 8;
    let min_interval = interval.min(MIN_CHECK_INTERVAL);
    let keep_record = move |context: &WorkerContext| {
        loop {
            context.sleep(min_interval);
            if context.is_stopping() {
                break;
            }
            let grant = grants.current(clock.now());
            let (_, policy) = policy_cache.read();
            if policy.is_some_and(|policy| !policy.has_run(grant.identity(), run, grant.expires()))
            {
                // If this keeps failing, the record runs out and other jobs cut their connections.
                let _ = renew(&store, &grant, clock.now(), LOCK_TIMEOUT);
            } else {
                context.wait(&[], Some(interval - min_interval));
            }
        }
        // If this fails, peers give `grant_expired` as their reason in place of `job_ended`.
        let _ = store.update(Urgency::Routine(LOCK_TIMEOUT), clock.now(), |policy| {
            policy.end_run(first.identity(), run);
            Ok(())
        });
    };
    Worker::spawn_with("authkey-run", on_read, keep_record).map_err(Error::System)
}
