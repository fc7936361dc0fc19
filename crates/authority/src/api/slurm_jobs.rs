//! Slurm's requests. It announces each job's start, and regularly lists its jobs.
//!
//! A job ends only on evidence: the scheduler shows it as not running, or says that it has no such
//! job, or each of its nodes has run its epilog. A job that is merely missing is no longer renewed.

use std::collections::BTreeSet;
use std::time::Duration;

use authkey_cluster::NodeList;
use authkey_cluster::wire::{JobComponent, JobListing, JobState, Response, Revision};
use authkey_proto::{Clock, JobId};

use super::access::SchedulerHandler;
use super::connection::Exchange;
use super::jobs::{Placement, Round};
use super::status::bounded_line;
use crate::error::Result;
use crate::model::{Change, JobChange, JobRecord, SchedulerStatus};
use crate::state::State;
use crate::state::jobs::Job;

/// A finishing job is kept alive for its last messages, but one host must not stall its end for ever.
const FINISH_TIMEOUT: Duration = Duration::from_secs(600);
/// The scheduler is overdue when it has missed this many listings, and a little more time has passed.
const MAX_MISSED_LISTINGS: u32 = 2;
const LISTING_TIMEOUT: Duration = Duration::from_secs(5);

impl SchedulerHandler<'_> {
    pub fn begin_reconcile(&self, exchange: &mut Exchange) -> Response {
        let (state, prefix) = (self.api.state(), self.prefix.as_ref());
        exchange.reconcile_began = Some(state.stamp.revision);
        let running = self.running_jobs(&state);
        let mut numbers: BTreeSet<_> =
            running.flat_map(|(_, job)| job.record.runs.keys().copied()).collect();
        numbers.extend(
            state.records.shared_keys.mentioned_jobs().filter_map(|name| name.number(prefix)),
        );
        Response::Followed {
            lease: self.api.lease(),
            prefix: prefix.cloned(),
            numbers: numbers.into_iter().collect(),
        }
    }

    pub fn report_failure(&self, why: &str) -> Result<Response> {
        let mut state = self.api.state_for_change()?;
        let old = state.records.schedulers.get(&self.prefix).cloned().unwrap_or_default();
        let status = SchedulerStatus { failure: Some(bounded_line(why)), ..old.clone() };
        if status != old {
            state.commit(vec![Change::Scheduler(self.prefix.clone(), status)])?;
        }
        Ok(Response::Done)
    }

    fn job_name(&self, number: u32) -> JobId {
        JobId::numbered(self.prefix.as_ref(), number)
    }

    fn running_jobs<'a>(&self, state: &'a State) -> impl Iterator<Item = (&'a JobId, &'a Job)> {
        state.records.jobs.running().filter(|(name, _)| name.number(self.prefix.as_ref()).is_some())
    }

    pub fn start_job(&self, component: &JobComponent) -> Result<Response> {
        let mut state = self.api.state_for_change()?;
        let mut round = Round::default();
        self.place_component(&state, &mut round, component, true)?;
        for change in round.jobs.values_mut() {
            change.record.started_at = state.next_stamp().revision.serial;
        }
        let changes = round.into_changes(&state);
        state.commit(changes).map(|()| Response::Done)
    }

    /// A job that was started after the listing `began` is left alone.
    pub fn reconcile(
        &self,
        listing: &JobListing,
        interval: Duration,
        began: Revision,
    ) -> Result<Response> {
        let mut state = self.api.state_for_change()?;
        let (jobs, now) = (&state.records.jobs, self.api.clock.now());
        let is_newer = |job: &Job| began.serial < job.record.started_at;
        let mut round = Round::default();
        let mut outcome = Ok(());
        for component in &listing.components {
            // One job that cannot start must not keep the others from being renewed or ended.
            if !jobs.all.get(&self.job_name(component.job)).is_some_and(is_newer) {
                outcome = outcome.and(self.place_component(&state, &mut round, component, false));
            }
        }
        self.bound_finishing_jobs(&mut round, listing);
        for &number in &listing.forgotten {
            match jobs.with_component(&self.job_name(number)) {
                Some((_, job)) if is_newer(job) => continue,
                Some((name, job)) if job.is_running() => {
                    job.release(round.change_of(name, job), number, job.allocations.keys(), now);
                }
                _ => {}
            }
            // The other components of a heterogeneous job still go by the first one's number.
            let name = self.job_name(number);
            if round.jobs.get(&name).is_none_or(|job| job.record.ended.is_some()) {
                round.gone.insert(name);
            }
        }

        let is_missing =
            |(name, job): &(&JobId, &Job)| !is_newer(job) && !round.jobs.contains_key(*name);
        let failure = self.running_jobs(&state).find(is_missing).map(|(name, _)| {
            format!("the scheduler neither lists job {name} nor says that it has ended; look it up with squeue, as root")
        });
        let failure = failure.or(listing.problem.as_deref().map(bounded_line));
        let due =
            now + interval.min(self.api.lease()) * (1 + MAX_MISSED_LISTINGS) + LISTING_TIMEOUT;
        let mut changes = round.into_changes(&state);
        changes.push(Change::Scheduler(
            self.prefix.clone(),
            SchedulerStatus { heard: Some((now, due)), failure },
        ));
        state.commit(changes).and(outcome).map(|()| Response::Done)
    }

    fn place_component(
        &self,
        state: &State,
        round: &mut Round,
        component: &JobComponent,
        is_start: bool,
    ) -> Result<()> {
        let JobComponent { uid, attempt, .. } = *component;
        let (name, now) = (self.job_name(component.job), self.api.clock.now());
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
                self.api.start_or_renew_job(state, &mut round.jobs, placement)?;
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
                change.record.renew(now + self.api.lease())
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
            .map(|component| self.job_name(component.job))
            .collect();
        for (name, JobChange { record, .. }) in &mut round.jobs {
            record.finishing =
                (!running.contains(name)).then(|| record.finishing.unwrap_or(self.api.clock.now()));
            if let Some(since) = record.finishing {
                record.until = record.until.min(since + FINISH_TIMEOUT);
            }
        }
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
