//! Between the scheduler and the authority.

use std::time::Duration;

use authkey_proto::JobId;
use serde::{Deserialize, Serialize};

/// A request concerns only the jobs that have the prefix of the scheduler's identity. Slurm's name
/// their jobs by number, and other schedulers' by name.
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
    /// This user's job has these [nodes](crate::NodeList). Gives `Done`, or `NoChange` if it had them.
    StartNamed { job: JobId, uid: u32, nodes: String },
    /// These jobs still run. Gives `NotRunning`.
    RenewNamed(Vec<JobId>),
    /// These jobs have ended. Gives `NotRunning`.
    EndNamed {
        jobs: Vec<JobId>,
        /// Whether they may run again, and so keep their revocations and their places on keys' lists.
        is_requeue: bool,
    },
}

/// How a node knows one of a scheduler's jobs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum JobRef {
    /// Slurm's number for the job, or for one component of it.
    Number(u32),
    Name(JobId),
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

/// One run of one of Slurm's job numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct JobAttempt {
    pub id: u32,
    /// How often the job has been requeued.
    pub run: u32,
}

impl JobAttempt {
    /// The only attempt of a job that its scheduler knows by name. Slurm has no job 0.
    pub const NAMED: Self = Self { id: 0, run: 0 };
}
