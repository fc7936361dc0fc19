//! What the node's lock guards, and how the jobs follow the authority's snapshot.

use std::collections::BTreeMap;
use std::mem;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::SyncSender;
use std::time::Instant;

use authkey_authority_client::Client;
use authkey_cluster::ipsec::Report;
use authkey_cluster::wire::{JobRef, JoinToken, NodeUpdate, Refusal};
use authkey_io::lock;
use authkey_proto::{DenyReason, JobId, JobPrefix};
use authkey_trust::mtls::ClientCredential;
use authkey_trust::{Fingerprint, ike};
use tracing::error;

use super::cache::CachedState;
use super::job::Job;
use super::summaries::Summaries;

/// An administrator's request to enrol, and where to send its outcome.
pub(super) type EnrolRequest = (Option<JoinToken>, SyncSender<Result<Vec<IpAddr>, Refusal>>);

#[derive(Debug)]
pub(super) struct State {
    pub(super) cache: CachedState,
    /// The cache as it was at the last [commit](Self::commit).
    committed: Arc<CachedState>,
    pub(super) jobs: BTreeMap<JobId, Job>,
    /// What the node presents to the authority, once the TPM has made it.
    pub(super) credential: Option<ClientCredential>,
    pub(super) ike_credential: Option<ike::Credential>,
    /// The IPsec service's last report, while it is connected.
    pub(super) ipsec: Option<Report>,
    pub(super) ek: Option<Fingerprint>,
    pub(super) tpm_failure: Option<String>,
    pub(super) boot_failure: Option<String>,
    /// The authority's verdict on the skew that was last reported.
    pub(super) is_clock_wrong: bool,
    started: Instant,
    pub(super) enrol_request: Option<EnrolRequest>,
    pub(super) is_stopping: bool,
}

impl State {
    pub(super) fn new(cache: CachedState) -> Self {
        Self {
            committed: cache.clone().into(),
            cache,
            jobs: BTreeMap::new(),
            credential: None,
            ike_credential: None,
            ipsec: None,
            ek: None,
            tpm_failure: None,
            boot_failure: None,
            is_clock_wrong: false,
            started: Instant::now(),
            enrol_request: None,
            is_stopping: false,
        }
    }

    /// A number is one of the node's own Slurm, which has this `prefix`.
    pub(super) fn scheduler_job(&self, job: &JobRef, prefix: Option<&JobPrefix>) -> Option<&Job> {
        match job {
            JobRef::Name(name) => self.jobs.get(name).filter(|job| !job.is_user_job()),
            JobRef::Number(number) => self
                .jobs
                .values()
                .filter(|job| job.assignment.job.number(prefix).is_some())
                .find(|job| job.assignment.attempts.iter().any(|attempt| attempt.id == *number)),
        }
    }

    /// The agent never goes back to an older policy. One may come from a restored authority, or late
    /// over another connection.
    pub(super) fn accept_update(&mut self, update: NodeUpdate) {
        let (known, new) = (self.cache.revision(), update.receipt.revision);
        if self.credential.is_none() || new < known {
            return;
        }
        // A restored authority may have lost what was reported to it.
        if new.generation != known.generation {
            for job in self.jobs.values() {
                lock(&job.shared.used_keys)
                    .values_mut()
                    .for_each(|is_reported| *is_reported = false);
                if job.shared.is_used.load(Ordering::Relaxed) {
                    self.cache.unreported.used.insert(job.assignment.job.clone());
                }
            }
        }
        self.cache.snapshot = Some(update.snapshot.clone());
        self.cache.update = Some(update);
    }

    /// Gives up the node's credential and its jobs, which the authority no longer honours.
    pub(super) fn end_enrolment(&mut self, reason: DenyReason) {
        if let Some(snapshot) = &mut self.cache.snapshot {
            snapshot.jobs.clear();
        }
        for job in self.jobs.values_mut() {
            job.end_reason = reason;
        }
        self.credential = None;
        self.cache.certificate = None;
    }

    /// Makes the jobs act on the cache. Gives the cache if it has changed and must be stored.
    pub(super) fn commit(
        &mut self,
        client: &Client,
        summaries: &Summaries,
    ) -> Option<Arc<CachedState>> {
        self.remove_finished_jobs();
        let has_new_grace = self.update_jobs(client, summaries);
        if self.cache == *self.committed {
            return None;
        }
        if has_new_grace
            || self.cache.certificate != self.committed.certificate
            || self.cache.roots() != self.committed.roots()
        {
            self.update_tls();
        }
        self.committed = self.cache.clone().into();
        Some(self.committed.clone())
    }

    /// A job that the scheduler has ended here goes at once, whether or not the authority knows.
    fn remove_finished_jobs(&mut self) {
        let CachedState { snapshot: Some(snapshot), grants, unreported, .. } = &mut self.cache
        else {
            return;
        };
        snapshot.jobs.retain_mut(|job| {
            let is_user_job = job.attempts.is_empty();
            job.attempts.retain(|attempt| !unreported.finished.contains(attempt));
            is_user_job || !job.attempts.is_empty()
        });
        let runs: BTreeMap<_, _> = snapshot.jobs.iter().map(|job| (&job.job, job)).collect();
        grants.retain(|name, (since, _)| {
            let Some(run) = runs.get(name) else { return false };
            let is_same_run =
                run.since == *since || self.jobs.get(name).is_some_and(|job| job.is_run_of(run));
            *since = run.since;
            is_same_run
        });
    }

    /// Gives whether a job's grace has changed.
    fn update_jobs(&mut self, client: &Client, summaries: &Summaries) -> bool {
        let mut has_new_grace = false;
        let mut previous = mem::take(&mut self.jobs);
        for assignment in self.cache.snapshot.iter().flat_map(|snapshot| &snapshot.jobs) {
            let is_same_run =
                previous.get(&assignment.job).is_some_and(|job| job.is_run_of(assignment));
            let known = if is_same_run { previous.remove(&assignment.job) } else { None };
            let Some(mut job) = known.or_else(|| Job::new(client, assignment, self.started).ok())
            else {
                continue;
            };
            if job.assignment.job_policy != assignment.job_policy {
                job.shared.set_policy(client, assignment.job_policy.clone());
            }
            job.assignment = assignment.clone();
            if let (Some((_, held)), Some(grant)) =
                (&job.service, self.cache.grant(&assignment.job))
            {
                let grace = job.grace(&self.cache);
                let (_, old) = mem::replace(&mut *lock(held), (grant.clone(), grace));
                has_new_grace |= old != grace;
                if grace.length < old.length {
                    job.shared.policy_cache.end_epoch();
                }
            }
            self.jobs.insert(assignment.job.clone(), job);
        }
        for job in previous.into_values() {
            job.end(client, summaries);
        }
        has_new_grace
    }

    fn update_tls(&self) {
        let Some(certificate) = self.cache.certificate() else { return };
        for (service, _) in self.jobs.values().filter_map(|job| job.service.as_ref()) {
            if let Err(why) = service.update_tls(certificate.clone(), self.cache.roots().clone()) {
                error!("{why}");
            }
        }
    }
}
