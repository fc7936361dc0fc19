//! Between the scheduler and the authority.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::JobAttempt;

#[derive(Debug, Serialize, Deserialize)]
pub enum SchedulerRequest {
    /// A job is about to start. Gives `Done`.
    Start(JobComponent),
    /// Says that the scheduler is about to be asked for its jobs. Gives `Followed`.
    BeginReconcile,
    /// What the scheduler answered, and how soon it will be asked again. Gives `Done`.
    Reconcile(JobListing, Duration),
    /// Why the scheduler could not be asked. Gives `Done`.
    ReportFailure(String),
}

/// The running jobs that want grants, and the jobs that the authority follows. That a job is missing
/// from it proves nothing.
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobListing {
    pub components: Vec<JobComponent>,
    /// The numbers of which the scheduler has said that it has no such job.
    pub forgotten: Vec<u32>,
    /// What is wrong with the scheduler's settings.
    pub problem: Option<String>,
}

/// One of the scheduler's jobs, or one component of a heterogeneous one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobComponent {
    /// The number of the whole job.
    pub job: u32,
    /// The component's own number, and which run of it this is.
    pub attempt: JobAttempt,
    pub uid: u32,
    pub state: JobState,
    /// Whether the job's level is other than off. One that has its grants keeps them regardless.
    pub wants_grants: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum JobState {
    /// It has the nodes in this [list](crate::NodeList).
    Running(String),
    /// It is ending, but its processes may still be saving their work.
    Finishing,
    /// It waits in the queue, or has ended.
    NotRunning,
    /// The scheduler has the job, in a state that this release doesn't know.
    Unknown,
}
