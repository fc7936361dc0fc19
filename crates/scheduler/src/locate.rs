//! Finds the job that a process is in, whichever scheduler started it.

use authkey_cluster::wire::JobRef;

use crate::attached;
use crate::cgroup::Host;
use crate::slurm::cgroups;

/// The part of a job that a process is in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JobStep {
    pub job: JobRef,
    /// The step's name, for audit records.
    pub step: Option<String>,
}

impl JobStep {
    /// pam_slurm_adopt puts a login in this step of one of its user's jobs, and may have to guess which.
    pub fn is_login(&self) -> bool {
        self.step.as_deref() == Some("extern")
    }
}

/// It goes by evidence that the process's user can't change.
pub fn job_of_process(host: &Host, pid: u32) -> Option<JobStep> {
    match cgroups::locate(host, pid) {
        Some((number, step)) => Some(JobStep { job: JobRef::Number(number), step }),
        None => {
            attached::locate(host, pid).map(|name| JobStep { job: JobRef::Name(name), step: None })
        }
    }
}
