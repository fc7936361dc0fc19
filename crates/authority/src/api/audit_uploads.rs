//! Collects the cluster's audit: what agents send, and each instance's own trail.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use authkey_audit::Batch;
use authkey_cluster::wire::Response;
use authkey_io::file::FileError;
use authkey_io::{WorkerContext, lock};
use authkey_proto::{Clock, NodeName, RateLimiter};

use super::Api;
use crate::error::{Result, ensure};
use crate::store::Source;

const COPY_INTERVAL: Duration = Duration::from_secs(1);
/// How often old records are removed, and the times of contact are stored.
const HOUSEKEEPING_INTERVAL: Duration = Duration::from_secs(15);
/// In a day, a node may fill this fraction of the store, so it needs months to push out the others' records.
const SHARES: u32 = 64;
const MIN_SHARE_KIB: u32 = 4096;
const DAY: Duration = Duration::from_secs(24 * 60 * 60);

impl Api {
    pub(super) fn store_upload(&self, node: &NodeName, batch: &Batch) -> Result<Response> {
        let audit = &self.cluster_audit;
        let share = (self.config.authority.audit_size_mib.0)
            .saturating_mul(1024 / SHARES)
            .max(MIN_SHARE_KIB);
        let mut is_within_share = true;
        let admit = |bytes: u64| {
            let mut shares = lock(&audit.shares);
            let limiter =
                shares.entry(node.clone()).or_insert(RateLimiter::new(share, DAY / share));
            is_within_share = limiter.try_take(bytes.div_ceil(1024) as u32, Instant::now());
            is_within_share
        };
        let stored =
            audit.note(audit.store.add(Source::Node(node), batch, self.clock.wall(), admit))?;
        ensure!(
            is_within_share,
            "this node has sent more audit records than its share of a day, so the rest wait here; \
             raise `audit_size_mib` under [authority]"
        );
        Ok(Response::Stored(stored))
    }

    /// Copies a batch of this instance's own trail, and gives whether there may be more.
    pub(super) fn copy_own_trail(&self) -> Result<bool> {
        let audit = &self.cluster_audit;
        let (batches, stored) = &mut *lock(&audit.own_trail);
        let Some(head) = self.trail.head() else { return Ok(false) };
        let batch = batches
            .after(stored.as_ref(), &head)
            .map_err(FileError::at(&self.config.authority.audit))?;
        if batch.lines.is_empty() {
            return Ok(false);
        }
        let source = Source::Instance(&audit.instance);
        *stored = audit.note(audit.store.add(source, &batch, self.clock.wall(), |_| true))?;
        Ok(stored
            .as_ref()
            .is_none_or(|stored| (&stored.chain, stored.seq) != (&head.chain, head.seq)))
    }

    /// The thread that keeps the cluster's audit up to date.
    pub fn keep_cluster_audit(&self, context: &WorkerContext) {
        let audit = &self.cluster_audit;
        let (mut next_housekeeping, mut stored_until) = (Instant::now(), UNIX_EPOCH);
        while !context.is_stopping() {
            let mut has_more = false;
            if self.availability.check().is_ok() {
                has_more = self.copy_own_trail().unwrap_or_default();
                if next_housekeeping <= Instant::now() || lock(&audit.failure).is_some() {
                    let now = self.clock.wall();
                    let stored =
                        audit.store.set_contacts(self.contacts_since(stored_until.min(now)));
                    if stored.is_ok() {
                        stored_until = now;
                    }
                    if audit.note(stored.and_then(|()| audit.store.prune(now))).unwrap_or_default()
                    {
                        has_more = true;
                    } else {
                        next_housekeeping = Instant::now() + HOUSEKEEPING_INTERVAL;
                    }
                }
            }
            context.sleep(if has_more { Duration::from_millis(1) } else { COPY_INTERVAL });
        }
    }

    fn contacts_since(&self, since: SystemTime) -> Vec<(NodeName, SystemTime)> {
        let mut contacts = Vec::from_iter(lock(&self.cluster_audit.contacts).clone());
        contacts.retain(|(_, time)| since <= *time);
        contacts.sort();
        contacts
    }
}
