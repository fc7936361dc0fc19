//! What authkey needs from a scheduler.

use std::fmt::Debug;

use authkey_cluster::wire::JobComponent;

pub trait Scheduler: Debug + Send + Sync {
    /// Every job that the scheduler shows, in any state.
    fn list_jobs(&self) -> Result<Vec<JobComponent>, Error>;

    /// The components of one job, or `None` if the scheduler says that it has no such job.
    fn look_up(&self, number: u32) -> Result<Option<Vec<JobComponent>>, Error>;

    /// Whether a job has only just been given its nodes, so that a requeue loses next to nothing.
    fn is_starting(&self, number: u32) -> Result<bool, Error>;

    /// Puts a job back in the queue. With `hold`, it stays there until someone releases it. The
    /// scheduler may refuse, as it does for an interactive job.
    fn requeue(&self, number: u32, hold: bool) -> Result<(), Error>;
}

/// The scheduler could not be asked, or refused. The text has the cause and a remedy.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub(crate) String);
