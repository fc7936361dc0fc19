//! One job on this node.

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use authkey_audit::{AuditSink, Event, Record};
use authkey_authority_client::{Backoff, Client};
use authkey_cluster::wire::{JobAssignment, Refusal};
use authkey_io::lock;
use authkey_policy::JobPolicy;
use authkey_proto::shared::SharedKey;
use authkey_proto::{Clock, DenyReason, Identity};
use authkey_trust::{Grace, Grant};

use super::cache::CachedState;
use super::summaries::Summaries;
use crate::service::JobService;
use crate::{GrantSource, PolicyCache};

/// The first and the longest pause after the authority has refused a grant.
const FIRST_GRANT_BACKOFF: Duration = Duration::from_millis(250);
const MAX_GRANT_BACKOFF: Duration = Duration::from_secs(60);
/// A cluster's policy never goes stale. Without the authority, it is the grant and its grace that
/// run out.
const POLICY_LIFETIME: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

#[derive(Debug)]
pub(super) struct Job {
    pub(super) assignment: JobAssignment,
    pub(super) shared: Arc<JobShared>,
    /// The service and the grant that it reads. They exist once the TPM has signed the job's key.
    pub(super) service: Option<(Arc<JobService>, Arc<HeldGrant>)>,
    /// Why the last request for a grant was refused.
    pub(super) grant_refusal: Option<Refusal>,
    pub(super) grant_due: Instant,
    pub(super) grant_backoff: Backoff,
    /// What the job's processes are told if it leaves the node.
    pub(super) end_reason: DenyReason,
}

/// The part of a job that its service reaches without the node's lock.
#[derive(Debug)]
pub(super) struct JobShared {
    pub(super) identity: Identity,
    pub(super) policy_cache: PolicyCache,
    /// Whether any process of the job has opened the provider.
    pub(super) is_used: AtomicBool,
    /// The shared keys that the job has used, and whether each has been reported to the authority.
    pub(super) used_keys: Mutex<BTreeMap<SharedKey, bool>>,
}

/// The job's newest grant, with its grace.
pub(super) type HeldGrant = Mutex<(Grant, Grace)>;

impl GrantSource for HeldGrant {
    fn current(&self, _: SystemTime) -> Grant {
        lock(self).0.clone()
    }

    fn grace(&self) -> Grace {
        lock(self).1
    }
}

impl Job {
    pub(super) fn new(
        client: &Client,
        assignment: &JobAssignment,
        agent_started: Instant,
    ) -> io::Result<Self> {
        let identity = Identity {
            job: assignment.job.clone(),
            uid: assignment.uid,
            node: client.name.clone(),
        };
        let shared = JobShared {
            policy_cache: PolicyCache::new(identity.clone())?,
            identity,
            is_used: false.into(),
            used_keys: Mutex::default(),
        };
        shared.set_policy(client, assignment.job_policy.clone());
        if assignment.since + agent_started.elapsed() < client.clock.now() {
            let why =
                "the agent started after the job, so its summaries may lack connections and bytes";
            client.audit_for_cluster(shared.record(client, Event::AuditGap).detailed(why));
        }
        Ok(Self {
            assignment: assignment.clone(),
            shared: shared.into(),
            service: None,
            grant_refusal: None,
            grant_due: Instant::now(),
            grant_backoff: Backoff::new(FIRST_GRANT_BACKOFF, MAX_GRANT_BACKOFF),
            end_reason: DenyReason::JobEnded,
        })
    }

    /// A restored authority may date a run anew, until a node has told it the true start.
    pub(super) fn is_run_of(&self, assignment: &JobAssignment) -> bool {
        let ours = &self.assignment;
        let has_same_attempts = assignment.attempts == ours.attempts;
        assignment.uid == ours.uid
            && (assignment.since == ours.since
                || (assignment.since < ours.since && has_same_attempts))
    }

    /// A refusal of the node's boot state is no outage, and gets none.
    pub(super) fn grace(&self, cache: &CachedState) -> Grace {
        let is_refused =
            self.grant_refusal.as_ref().is_some_and(|why| why.reason == DenyReason::PcrMismatch);
        if is_refused { Grace::NONE } else { cache.grace(&self.assignment) }
    }

    /// A job that a user has registered by hand has no attempt of the scheduler's.
    pub(super) fn is_user_job(&self) -> bool {
        self.assignment.attempts.is_empty()
    }

    /// The job's processes stay connected, and learn of its end when they renew their leases.
    pub(super) fn end(self, client: &Client, summaries: &Summaries) {
        self.shared.set_policy(client, JobPolicy::without(&self.shared.identity, self.end_reason));
        let record = self.shared.record(client, Event::JobEnd);
        if self.service.is_some() {
            // The trail's health shows a failure.
            let _ = client.trail.write(record.clone());
        }
        summaries.end_job(record);
    }
}

impl JobShared {
    pub(super) fn record(&self, client: &Client, event: Event) -> Record {
        Record {
            job: Some(self.identity.job.clone()),
            uid: self.identity.uid,
            ..client.record(event)
        }
    }

    pub(super) fn set_policy(&self, client: &Client, policy: JobPolicy) {
        self.policy_cache.update(Arc::new(policy.into()), POLICY_LIFETIME, client.clock.now());
    }
}
