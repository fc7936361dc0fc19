//! The scheduler's requests. It announces each job's start, and regularly lists all its jobs.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use authkey_cluster::NodeList;
use authkey_cluster::wire::{JobComponent, Response, SchedulerRequest};
use authkey_proto::DenyReason::Malformed;
use authkey_proto::{Clock, JobId};

use super::Api;
use super::connection::Exchange;
use super::jobs::Placement;
use crate::error::Result;
use crate::state::State;
use crate::state::jobs::{Job, JobChange, JobChanges};
use crate::store::Batch;

/// A finishing job is kept alive for its last messages, but one host must not stall its end for ever.
const FINISH_TIMEOUT: Duration = Duration::from_secs(600);

impl Api {
    pub(super) fn handle_scheduler(
        &self,
        exchange: &mut Exchange,
        request: SchedulerRequest,
    ) -> Result<Response> {
        match request {
            SchedulerRequest::BeginReconcile => {
                exchange.reconcile_began = Some(Instant::now());
                return Ok(Response::Lease(self.lease()));
            }
            SchedulerRequest::Start(component) => {
                let mut state = self.state();
                let mut changes = JobChanges::new();
                self.place_component(&state, &mut changes, &component, true)?;
                state.set_jobs(changes, Batch::default())?;
                let job = state.jobs.all.get_mut(&job_name(&component)).ok_or(Malformed)?;
                job.announced = Some(Instant::now());
            }
            SchedulerRequest::Reconcile(components) => {
                self.reconcile(&components, exchange.reconcile_began.take().ok_or(Malformed)?)?;
            }
        }
        Ok(Response::Done)
    }

    /// Renews the listed jobs and ends the others. A job that was announced after the listing
    /// `began` is left alone.
    fn reconcile(&self, components: &[JobComponent], began: Instant) -> Result<()> {
        let mut state = self.state();
        let now = self.clock.now();
        let is_newer = |job: &Job| job.announced.is_some_and(|announced| began <= announced);
        let running = components.iter().filter(|component| component.nodes.is_some());
        let running: BTreeSet<_> = running.map(|component| component.job).collect();
        let mut changes = JobChanges::new();
        let mut outcome = Ok(());
        for component in components {
            if let Some(job) = state.jobs.all.get_mut(&job_name(component)) {
                let is_finishing = !running.contains(&component.job) && !is_newer(job);
                job.finishing = is_finishing.then(|| job.finishing.unwrap_or(now));
                if is_newer(job) {
                    continue;
                }
            }
            // One job that cannot start must not keep the others from being renewed or ended.
            outcome = outcome.and(self.place_component(&state, &mut changes, component, false));
        }
        let listed: BTreeSet<_> = components.iter().map(|component| component.attempt.id).collect();
        for (name, job) in state.jobs.running() {
            if job.record.is_user_job || is_newer(job) {
                continue;
            }
            for id in job.record.runs.keys().filter(|id| !listed.contains(id)) {
                let change = changes.entry(name.clone()).or_insert(JobChange::new(&job.record));
                if change.record.runs.keys().any(|other| listed.contains(other)) {
                    change.release(job, *id, job.allocations.keys(), now);
                } else {
                    change.record.ended = Some(now);
                }
            }
        }
        state.set_jobs(changes, Batch::default())?;
        state.reconciled = Some(now);
        outcome
    }

    fn place_component(
        &self,
        state: &State,
        changes: &mut JobChanges,
        component: &JobComponent,
        is_start: bool,
    ) -> Result<()> {
        let JobComponent { uid, attempt, .. } = *component;
        let name = job_name(component);
        if let Some(nodes) = &component.nodes {
            let list: NodeList = nodes.parse()?;
            let nodes = list.names();
            let placement =
                Placement { job: name, uid, is_user_job: false, attempt, nodes, is_start };
            return self.start_or_renew_job(state, changes, placement);
        }
        // The component is finishing, so its job is only kept alive.
        if let Some(job) = state.jobs.all.get(&name).filter(|job| job.is_running()) {
            let until = self.clock.now() + self.lease();
            let until = job.finishing.map_or(until, |since| until.min(since + FINISH_TIMEOUT));
            changes.entry(name).or_insert(JobChange::new(&job.record)).record.until = until;
        }
        Ok(())
    }
}

fn job_name(component: &JobComponent) -> JobId {
    component.job.to_string().parse().expect("digits name a job")
}
