//! The periodic work: following other instances and the wall clock, and ending and forgetting jobs.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use authkey_cluster::wire::Revision;
use authkey_io::WorkerContext;
use authkey_policy::ActiveJobs;
use authkey_proto::{CLOCK_JITTER, CLOCK_SKEW, Clock, JobId};
use authkey_trust::mtls::ClientIdentity;
use tracing::{error, warn};

use super::Api;
use crate::error::{Error, Result};
use crate::model::{Change, JobChange, JobRecord};
use crate::setup;
use crate::state::State;
use crate::state::jobs::Job;
use crate::store::CLOCK_FILE;

const SWEEP_INTERVAL: Duration = Duration::from_millis(500);
/// How often the space for revocations is checked, and this host's revision is stored.
const HOUSEKEEPING_INTERVAL: Duration = Duration::from_secs(2);
const PRUNE_INTERVAL: Duration = Duration::from_secs(60);
/// How long the nodes of a user's job that has ended may still report that it used the provider.
const FINAL_REPORT_TIMEOUT: Duration = Duration::from_secs(60);

/// The thread that does it.
pub struct Sweeper {
    api: Arc<Api>,
    next_housekeeping: Instant,
    next_prune: Instant,
    stored_revision: Option<Revision>,
    local_admin: Option<ClientIdentity>,
}

impl Sweeper {
    pub fn run(api: Arc<Api>, context: &WorkerContext) {
        let now = Instant::now();
        let mut sweeper = Self {
            api,
            next_housekeeping: now,
            next_prune: now,
            stored_revision: None,
            local_admin: None,
        };
        let (mut next_sweep, mut last_failure) = (now, None);
        while !context.is_stopping() {
            // The state logs the database's failures.
            let is_current = sweeper.api.state().catch_up().is_ok();
            if next_sweep <= Instant::now() {
                let failure = if is_current { sweeper.sweep().err() } else { None };
                let failure =
                    failure.filter(|error| !matches!(error, Error::Sqlite(_) | Error::Postgres(_)));
                let failure = failure.map(|error| error.to_string());
                if let Some(why) = failure.as_ref().filter(|_| failure != last_failure) {
                    error!("{why}");
                }
                (next_sweep, last_failure) = (Instant::now() + SWEEP_INTERVAL, failure);
            }
            if is_current {
                context.wait_until(&[], Some(next_sweep));
            } else {
                // Each lost connection wakes this thread, which must not make it try again at once.
                context.sleep(SWEEP_INTERVAL);
            }
        }
        sweeper.store_revision();
    }

    /// One step's failure does not keep the others from their turn.
    fn sweep(&mut self) -> Result<()> {
        let api = &*self.api.clone();
        api.recover_own_knowledge()?;
        api.follow_wall_clock();
        let mut outcome = api.state().retry_write();
        outcome = outcome.and(api.expire_jobs());
        outcome = outcome.and(api.advance_rotation());
        outcome = outcome.and(self.keep_local_admin());
        outcome = outcome.and(api.state().publish_report());
        outcome = outcome.and(api.state().read_reports());
        if self.next_prune <= Instant::now() {
            self.next_prune = Instant::now() + PRUNE_INTERVAL;
            outcome = outcome.and(api.commit_if_due(|state| prune_keys(state, api.clock.now())));
        }
        if self.next_housekeeping <= Instant::now() {
            self.next_housekeeping = Instant::now() + HOUSEKEEPING_INTERVAL;
            self.store_revision();
            let mut state = api.state();
            let failure = state.store.keep_reserve().err();
            state.reserve_failure = failure
                .map(|why| format!("no disk space could be set aside for revocations: {why}"));
        }
        outcome
    }

    /// Another instance may have rotated the key, or removed this one's identity.
    fn keep_local_admin(&mut self) -> Result<()> {
        let state = self.api.state();
        let is_good = |admin: &ClientIdentity| {
            *admin.roots() == state.keyring.roots
                && state.records.identities.contains_key(&admin.fingerprint())
        };
        if !self.local_admin.as_ref().is_some_and(is_good) {
            drop(state);
            self.local_admin = Some(self.api.provide_local_admin()?);
        }
        Ok(())
    }

    fn store_revision(&mut self) {
        let revision = self.api.recovered_revision();
        if let Some(new) = revision.filter(|_| revision != self.stored_revision)
            && setup::store_revision(&self.api.config, new).is_ok()
        {
            self.stored_revision = revision;
        }
    }
}

impl Api {
    /// A forward step of the wall clock may make up for time that the kernel did not count, as in a
    /// paused virtual machine. The steady clock follows once that can end no job, or at once if it
    /// started so far behind that a running job has yet to begin.
    fn follow_wall_clock(&self) {
        self.clock.checkpoint();
        let now = self.clock.now();
        let step = self.clock.wall().duration_since(now).unwrap_or_default();
        if step <= CLOCK_JITTER {
            return;
        }
        let state = self.state();
        let latest_start = state.records.jobs.running().map(|(_, job)| job.record.since).max();
        if latest_start.is_none_or(|start| start > now + CLOCK_SKEW) {
            self.clock.advance_to_wall();
            warn!(
                "the cluster's time moved {:.1} s forward, to this host's wall clock. If that \
                 clock is wrong: set it, stop the authority while no job runs, and remove {:?}",
                step.as_secs_f64(),
                self.config.authority.state.join(CLOCK_FILE),
            );
        }
    }

    /// Mostly nothing is due, and then other instances are not kept from writing.
    fn commit_if_due(&self, due: impl Fn(&State) -> Vec<Change>) -> Result<()> {
        let mut state = self.state();
        if due(&state).is_empty() {
            return Ok(());
        }
        state.begin()?;
        let changes = due(&state);
        for change in &changes {
            // This precedes the commit, because after a crash two records are better than none.
            if let Change::Job(name, Some(job)) = change
                && job.record.is_end_audited
                && state.write_failure.is_none()
            {
                self.audit_job_end(name, &state.records.jobs.all[name]);
            }
        }
        state.commit(changes)
    }

    fn expire_jobs(&self) -> Result<()> {
        let now = self.clock.now();
        let mut state = self.state();
        state.notify_postponed();
        let lapsed = state
            .records
            .jobs
            .running()
            .filter(|(_, job)| job.record.is_lapsed && job.record.is_user_job);
        let reachable: Vec<_> = lapsed
            .map(|(name, job)| (name.clone(), job.nodes().all(|node| state.is_online(node))))
            .collect();
        for (name, is_reachable) in reachable {
            if let Some(job) = state.records.jobs.all.get_mut(&name) {
                job.reachable_since = is_reachable.then(|| job.reachable_since.unwrap_or(now));
            }
        }
        drop(state);
        self.commit_if_due(|state| self.expired_jobs(state, now))
    }

    fn expired_jobs(&self, state: &State, now: SystemTime) -> Vec<Change> {
        let (jobs, keys) = (&state.records.jobs, &state.records.shared_keys);
        let report_timeout = FINAL_REPORT_TIMEOUT.min(self.lease() / 2);
        let mut changes = Vec::new();
        for (name, job) in &jobs.all {
            let record = &job.record;
            let new = match record.ended {
                None if self.is_given_up(state, job, now) => {
                    JobRecord { ended: Some(now), ..record.clone() }
                }
                None if record.until <= now && !record.is_lapsed => {
                    JobRecord { is_lapsed: true, ..record.clone() }
                }
                Some(ended) if record.is_end_audited => {
                    // Once the last grant has expired, no node needs to know of the old allocations.
                    // The record also tells a later job with this number from a requeue.
                    let is_needed = !record.is_user_job && keys.mentions(name);
                    if ended.max(record.until) + self.lease() <= now && !is_needed {
                        changes.push(Change::Job(name.clone(), None));
                    }
                    continue;
                }
                Some(ended)
                    if record.used || !record.is_user_job || ended + report_timeout <= now =>
                {
                    JobRecord { is_end_audited: true, ..record.clone() }
                }
                _ => continue,
            };
            changes.push(Change::Job(name.clone(), Some(JobChange::new(&new))));
        }
        // The revocation of a Slurm's job ends when that Slurm has forgotten the job.
        let is_slurms = |name: &JobId| {
            let prefix = name
                .prefix()
                .filter(|prefix| state.records.schedulers.contains_key(&Some(prefix.clone())));
            name.number(prefix.as_ref()).is_some()
        };
        for (name, revokers) in keys.revoked_jobs.iter().filter(|(name, _)| !is_slurms(name)) {
            if !jobs.all.get(name).is_some_and(Job::is_running) {
                let ended = revokers.iter().filter(|(_, until)| **until <= now);
                changes.extend(
                    ended.map(|(revoker, _)| Change::JobRevocation(name.clone(), *revoker, None)),
                );
            }
        }
        changes
    }

    /// Whether a job that has not been renewed is taken to have ended. Whoever renews it first gets
    /// time to reach an authority that has come back.
    fn is_given_up(&self, state: &State, job: &Job, now: SystemTime) -> bool {
        let JobRecord { until, finishing, .. } = job.record;
        let has_had_time =
            |since: SystemTime| since.max(state.writable_since) + self.lease() / 2 <= now;
        // `authkey run` could have renewed a job whose nodes are all online, so it has died.
        let is_abandoned = job.reachable_since.is_some_and(has_had_time);
        until <= now
            && has_had_time(job.record.since)
            && (finishing.is_some() || is_abandoned || until + self.grace() <= now)
    }
}

/// Forgets the keys and members that have long ended.
fn prune_keys(state: &State, now: SystemTime) -> Vec<Change> {
    let keys = &state.records.shared_keys;
    let mut changes = Vec::new();
    for &uid in keys.owners() {
        let mut policy = keys.policy_of(uid, ActiveJobs::default());
        policy.prune(now);
        changes.extend(keys.changes_to(uid, &policy));
    }
    changes
}
