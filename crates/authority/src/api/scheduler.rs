//! The scheduler's requests. It announces each job's start, and regularly lists its jobs.
//!
//! A job ends only on evidence: the scheduler shows it as not running, or says that it has no such
//! job, or each of its nodes has run its epilog. A job that is merely missing is no longer renewed.

use std::collections::BTreeSet;
use std::time::Duration;

use authkey_cluster::NodeList;
use authkey_cluster::wire::{
    JobComponent, JobListing, JobState, Response, Revision, SchedulerRequest,
};
use authkey_proto::DenyReason::Malformed;
use authkey_proto::{Clock, JobId};

use super::Api;
use super::connection::Exchange;
use super::jobs::Placement;
use super::status::bounded_line;
use crate::error::Result;
use crate::model::{Change, JobChange, JobRecord, Revocation, SchedulerStatus};
use crate::state::State;
use crate::state::jobs::{Job, JobChanges};

/// A finishing job is kept alive for its last messages, but one host must not stall its end for ever.
const FINISH_TIMEOUT: Duration = Duration::from_secs(600);
/// The scheduler is overdue when it has missed this many listings, and a little more time has passed.
const MAX_MISSED_LISTINGS: u32 = 2;
const LISTING_TIMEOUT: Duration = Duration::from_secs(5);

impl Api {
    pub(super) fn handle_scheduler(
        &self,
        exchange: &mut Exchange,
        request: SchedulerRequest,
    ) -> Result<Response> {
        match request {
            SchedulerRequest::Start(component) => self.start_job(&component)?,
            SchedulerRequest::BeginReconcile => {
                let state = self.state();
                exchange.reconcile_began = Some(state.stamp.revision);
                return Ok(Response::Followed(self.lease(), followed_numbers(&state)));
            }
            SchedulerRequest::Reconcile(listing, interval) => {
                self.reconcile(
                    &listing,
                    interval,
                    exchange.reconcile_began.take().ok_or(Malformed)?,
                )?;
            }
            SchedulerRequest::ReportFailure(why) => {
                let mut state = self.state_for_change()?;
                let status = SchedulerStatus {
                    failure: Some(bounded_line(&why)),
                    ..state.records.scheduler.clone()
                };
                if status != state.records.scheduler {
                    state.commit(vec![Change::Scheduler(status)])?;
                }
            }
        }
        Ok(Response::Done)
    }

    fn start_job(&self, component: &JobComponent) -> Result<()> {
        let mut state = self.state_for_change()?;
        let mut round = Round::default();
        self.place_component(&state, &mut round, component, true)?;
        for change in round.jobs.values_mut() {
            change.record.started_at = state.next_stamp().revision.serial;
        }
        let changes = round.into_changes(&state);
        state.commit(changes)
    }

    /// A job that was started after the listing `began` is left alone.
    fn reconcile(&self, listing: &JobListing, interval: Duration, began: Revision) -> Result<()> {
        let mut state = self.state_for_change()?;
        let (jobs, now) = (&state.records.jobs, self.clock.now());
        let is_newer = |job: &Job| began.serial < job.record.started_at;
        let mut round = Round::default();
        let mut outcome = Ok(());
        for component in &listing.components {
            // One job that cannot start must not keep the others from being renewed or ended.
            if !jobs.all.get(&job_name(component.job)).is_some_and(is_newer) {
                outcome = outcome.and(self.place_component(&state, &mut round, component, false));
            }
        }
        self.bound_finishing_jobs(&mut round, listing);
        for &number in &listing.forgotten {
            match jobs.with_number(number) {
                Some((_, job)) if is_newer(job) => continue,
                Some((name, job)) if job.is_running() => {
                    job.release(round.change_of(name, job), number, job.allocations.keys(), now);
                }
                _ => {}
            }
            // The other components of a heterogeneous job still go by the first one's number.
            let name = job_name(number);
            if round.jobs.get(&name).is_none_or(|job| job.record.ended.is_some()) {
                round.gone.insert(name);
            }
        }

        let is_missing = |(name, job): &(&JobId, &Job)| {
            !job.record.is_user_job && !is_newer(job) && !round.jobs.contains_key(*name)
        };
        let failure = jobs.running().find(is_missing).map(|(name, _)| {
            format!("the scheduler neither lists job {name} nor says that it has ended; run `squeue --jobs {name}` as the user slurm")
        });
        let failure = failure.or(listing.problem.as_deref().map(bounded_line));
        let due = now + interval.min(self.lease()) * (1 + MAX_MISSED_LISTINGS) + LISTING_TIMEOUT;
        let mut changes = round.into_changes(&state);
        changes.push(Change::Scheduler(SchedulerStatus { heard: Some((now, due)), failure }));
        state.commit(changes).and(outcome)
    }

    fn place_component(
        &self,
        state: &State,
        round: &mut Round,
        component: &JobComponent,
        is_start: bool,
    ) -> Result<()> {
        let JobComponent { uid, attempt, .. } = *component;
        let (name, now) = (job_name(component.job), self.clock.now());
        let job = state.records.jobs.all.get(&name);
        if let JobState::Running(nodes) = &component.state {
            let list: NodeList = nodes.parse()?;
            let old =
                round.jobs.get(&name).map(|change| &change.record).or(job.map(|job| &job.record));
            let is_later_job = old.is_some_and(|old| is_later_job(old, component, is_start));
            let placement = Placement {
                job: name.clone(),
                uid,
                is_user_job: false,
                attempt,
                nodes: list.names(),
                is_new_run: is_later_job,
            };
            if component.wants_grants || old.is_some_and(|old| placement.continues(old)) {
                self.start_or_renew_job(state, &mut round.jobs, placement)?;
                round.gone.extend(is_later_job.then_some(name));
                return Ok(());
            }
        }
        let Some(job) = job.filter(|job| job.is_running()) else { return Ok(()) };
        let change = round.change_of(&name, job);
        match component.state {
            // A job that runs here has left its protected run behind.
            JobState::NotRunning | JobState::Running(_) => {
                job.release(change, attempt.id, job.allocations.keys(), now)
            }
            JobState::Finishing | JobState::Unknown if change.record.ended.is_none() => {
                change.record.renew(now + self.lease())
            }
            JobState::Finishing | JobState::Unknown => {}
        }
        Ok(())
    }

    /// Limits the renewal of the jobs of which nothing runs any more.
    fn bound_finishing_jobs(&self, round: &mut Round, listing: &JobListing) {
        let may_run = |component: &&JobComponent| {
            matches!(component.state, JobState::Running(_) | JobState::Unknown)
        };
        let running: BTreeSet<_> = listing
            .components
            .iter()
            .filter(may_run)
            .map(|component| job_name(component.job))
            .collect();
        for (name, JobChange { record, .. }) in &mut round.jobs {
            record.finishing =
                (!running.contains(name)).then(|| record.finishing.unwrap_or(self.clock.now()));
            if let Some(since) = record.finishing {
                record.until = record.until.min(since + FINISH_TIMEOUT);
            }
        }
    }
}

/// The changes that one request of the scheduler's makes.
#[derive(Default)]
struct Round {
    jobs: JobChanges,
    /// The names that no longer mean the job that they did.
    gone: BTreeSet<JobId>,
}

impl Round {
    fn change_of(&mut self, name: &JobId, job: &Job) -> &mut JobChange {
        self.jobs.entry(name.clone()).or_insert_with(|| JobChange::new(&job.record))
    }

    fn into_changes(self, state: &State) -> Vec<Change> {
        let mut changes = state.records.shared_keys.changes_to_forget(&self.gone);
        changes.extend(state.edit_recent(
            [],
            |old| matches!(old, Revocation::Job(name, ..) if self.gone.contains(name)),
        ));
        changes.extend(state.records.jobs.changes(self.jobs));
        changes
    }
}

/// Whether the scheduler has given the number of the job `old` to another. A requeue raises a job's
/// restart count, and the same run is announced again only before its processes have started.
fn is_later_job(old: &JobRecord, new: &JobComponent, is_start: bool) -> bool {
    let Some(&run) = old.runs.get(&new.attempt.id) else { return old.uid != new.uid };
    let is_announced_again = is_start && new.attempt.run == run;
    old.uid != new.uid
        || new.attempt.run < run
        || (is_announced_again && (old.ended.is_some() || old.used))
}

/// The running jobs' numbers, and those that a key or a revocation names.
fn followed_numbers(state: &State) -> Vec<u32> {
    let running = state.records.jobs.running().filter(|(_, job)| !job.record.is_user_job);
    let mut numbers: BTreeSet<_> =
        running.flat_map(|(_, job)| job.record.runs.keys().copied()).collect();
    numbers.extend(state.records.shared_keys.mentioned_jobs().filter_map(job_number));
    numbers.into_iter().collect()
}

fn job_name(number: u32) -> JobId {
    number.to_string().parse().expect("digits name a job")
}

/// The scheduler's number for a job, if that is what `name` is.
pub(super) fn job_number(name: &JobId) -> Option<u32> {
    name.as_str().parse().ok().filter(|number| job_name(*number) == *name)
}
