//! Finds the service of a process's job, or decides why the process is denied.

use std::sync::Arc;
use std::time::Duration;

use authkey_authority_client::ask;
use authkey_cluster::wire::{JobRef, NodeRequest, Refusal, Response};
use authkey_proto::DenyReason::{JobEnded, NoAuthority, NoGrant, NoTpm, NotInJob, WrongUser};
use authkey_proto::JobId;
use authkey_scheduler::JobStep;

use super::job::Job;
use super::node::{Node, URGENT_TIMEOUT};
use super::state::State;
use crate::service::JobService;

/// How long the agent waits for a job's grant and key. The process itself gives up after 4 s.
const JOB_START_TIMEOUT: Duration = Duration::from_millis(2500);

/// What is known of a process whose job is looked up.
pub(super) struct JobLookup<'a> {
    pub(super) node: &'a Node,
    pub(super) uid: u32,
    /// The part of a scheduler's job that the process is in.
    pub(super) step: Option<JobStep>,
    /// The job that its environment names. That counts only for the same user's job, and for a
    /// scheduler's only if the process is a login.
    pub(super) claim: Option<JobId>,
}

impl JobLookup<'_> {
    /// Gives `None` if the process is in no job that this node has.
    pub(super) fn find_service(&self) -> Result<Option<Arc<JobService>>, Refusal> {
        if self.may_have_newer_job(&self.node.state()) {
            self.node.refresh();
        }
        let found = self.node.wait_for(JOB_START_TIMEOUT, |state| {
            let Some(job) = self.job(state) else { return Some(Ok(None)) };
            match &job.service {
                Some((service, _)) => Some(Ok(Some(service.clone()))),
                None => start_failure(self.node, state, job).map(Err),
            }
        });
        found.unwrap_or_else(|| Err(self.deny_after_timeout()))
    }

    fn job<'a>(&self, state: &'a State) -> Option<&'a Job> {
        let located = self
            .step
            .as_ref()
            .and_then(|step| state.scheduler_job(&step.job, self.node.slurm_prefix()));
        let claimed = self.claim.as_ref().and_then(|claim| state.jobs.get(claim));
        let claimed = claimed.filter(|job| job.assignment.uid == self.uid);
        if self.is_login() {
            claimed.or(located)
        } else {
            located.or(claimed.filter(|job| job.is_user_job()))
        }
    }

    fn is_login(&self) -> bool {
        self.step.as_ref().is_some_and(JobStep::is_login)
    }

    /// Whether the process may be in a job of which the node has yet to hear.
    fn may_have_newer_job(&self, state: &State) -> bool {
        match (self.job(state), &self.claim) {
            (Some(job), Some(claim)) => self.is_login() && job.assignment.job != *claim,
            (Some(_), None) => false,
            (None, claim) => self.step.is_some() || claim.is_some(),
        }
    }

    fn deny_after_timeout(&self) -> Refusal {
        let state = self.node.state();
        match self.job(&state).and_then(|job| state.cache.grant(&job.assignment.job)) {
            Some(_) => Refusal::new(NoTpm, "the TPM has yet to sign the job's key; try again"),
            None => NoAuthority.into(),
        }
    }

    /// Finds the true reason why the node has no job for the process.
    pub(super) fn deny_without_job(&self) -> Refusal {
        let state = self.node.state();
        let offline_reason = self.node.client.offline_reason();
        let claimed = self.claim.as_ref().and_then(|claim| state.jobs.get(claim));
        if claimed.is_some_and(|job| job.assignment.uid != self.uid) {
            return WrongUser.into();
        }
        let Some(JobStep { job, .. }) = &self.step else {
            // An offline node may not know of a user's job.
            let is_user_job = self.claim.as_ref().is_some_and(|job| !job.is_schedulers());
            return offline_reason.filter(|_| is_user_job).unwrap_or(NotInJob.into());
        };
        if state.cache.unreported.finished.iter().any(|attempt| JobRef::Number(attempt.id) == *job)
        {
            return JobEnded.into();
        }
        if let Some(why) = offline_reason {
            return why;
        }
        drop(state);
        let checked = self.node.connect_for_user(self.uid).and_then(|mut connection| {
            connection.set_timeout(URGENT_TIMEOUT);
            ask!(connection, NodeRequest::CheckJob(job.clone()), Response::Done => ())
        });
        checked.map_or_else(Refusal::from, |()| NoGrant.into())
    }
}

/// Why `job` has no service yet, if waiting won't help.
pub(super) fn start_failure(node: &Node, state: &State, job: &Job) -> Option<Refusal> {
    let needs_authority =
        state.cache.grant(&job.assignment.job).is_none() && state.credential.is_some();
    let tpm_failure = state.tpm_failure.as_ref().map(|why| Refusal::new(NoTpm, why));
    let offline_reason = node.client.offline_reason().filter(|_| needs_authority);
    job.grant_refusal.clone().or(tpm_failure).or(offline_reason)
}
