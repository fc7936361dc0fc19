//! The requests of a scheduler that starts, renews and ends each job by its name.

use std::time::SystemTime;

use authkey_cluster::NodeList;
use authkey_cluster::wire::{JobAttempt, Refusal, Response};
use authkey_proto::DenyReason::NotPermitted;
use authkey_proto::{Clock, JobId};

use super::access::SchedulerHandler;
use super::jobs::{Placement, Round};
use crate::error::Result;
use crate::model::JobChange;
use crate::state::jobs::Job;

impl SchedulerHandler<'_> {
    /// A job that runs already is renewed, and gets the new nodes. One that has ended starts afresh.
    pub fn start_named(&self, name: JobId, uid: u32, nodes: &NodeList) -> Result<Response> {
        self.refuse_unless_own(&name)?;
        let mut state = self.api.state_for_change()?;
        let old = state.records.jobs.all.get(&name);
        let is_later_job = old.is_some_and(|old| old.record.uid != uid);
        let is_new_run = is_later_job || old.is_some_and(|old| !old.is_running());
        let is_repeated = !is_new_run && old.is_some_and(|old| old.nodes().eq(nodes.names()));
        let placement = Placement {
            job: name.clone(),
            uid,
            is_user_job: false,
            attempt: JobAttempt::NAMED,
            nodes: nodes.names(),
            is_new_run,
        };
        let mut round = Round::default();
        self.api.start_or_renew_job(&state, &mut round.jobs, placement)?;
        round.gone.extend(is_later_job.then_some(name));
        let changes = round.into_changes(&state);
        state.commit(changes)?;
        Ok(if is_repeated { Response::NoChange } else { Response::Done })
    }

    /// A list that was made before a job ended does not bring that job back.
    pub fn renew_named(&self, names: Vec<JobId>) -> Result<Response> {
        self.change_running(names, Round::default(), |_, change, now| {
            change.record.renew(now + self.api.lease())
        })
    }

    pub fn end_named(&self, names: Vec<JobId>, is_requeue: bool) -> Result<Response> {
        let gone = names.iter().filter(|_| !is_requeue).cloned().collect();
        self.change_running(names, Round { gone, ..Round::default() }, |job, change, now| {
            job.release(change, JobAttempt::NAMED.id, job.allocations.keys(), now)
        })
    }

    fn change_running(
        &self,
        names: Vec<JobId>,
        mut round: Round,
        apply: impl Fn(&Job, &mut JobChange, SystemTime),
    ) -> Result<Response> {
        names.iter().try_for_each(|name| self.refuse_unless_own(name))?;
        let mut state = self.api.state_for_change()?;
        let mut not_running = Vec::new();
        for name in names {
            match state.records.jobs.all.get(&name).filter(|job| job.is_running()) {
                Some(job) => apply(job, round.change_of(&name, job), self.api.clock.now()),
                None => not_running.push(name),
            }
        }
        let changes = round.into_changes(&state);
        state.commit(changes)?;
        Ok(Response::NotRunning(not_running))
    }

    fn refuse_unless_own(&self, name: &JobId) -> Result<(), Refusal> {
        let why = match &self.prefix {
            Some(prefix) if name.prefix().as_ref() == Some(prefix) => return Ok(()),
            Some(prefix) => {
                format!("{name} is not this scheduler's job; start each name with `{prefix}:`")
            }
            None => "this identity is for Slurm's numbered jobs; make one with \
                     `authkey authority identity add --prefix`"
                .into(),
        };
        Err(Refusal::new(NotPermitted, why))
    }
}
