//! What authkey needs from a scheduler.

use std::fmt::Debug;

use authkey_cluster::wire::JobComponent;

pub trait Scheduler: Debug + Send + Sync {
    /// Every protected job that has nodes, or only the components of `job`. Their nodes are in the
    /// syntax of [`NodeList`](authkey_cluster::NodeList).
    ///
    /// A list that may be incomplete is an error, since the authority ends any job that it lacks.
    fn list_jobs(&self, job: Option<u32>) -> Result<Vec<JobComponent>, Error>;

    /// The job that the process `pid` of this host is in, by evidence that only root can change.
    fn job_of_process(&self, pid: u32) -> Option<JobStep>;
}

/// The part of a job that a process is in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JobStep {
    /// The scheduler's number for the job, or for that component of it.
    pub number: u32,
    /// The step's name, for audit records.
    pub step: Option<String>,
}

/// The scheduler could not list its jobs. The text has the cause and a remedy.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub(crate) String);
