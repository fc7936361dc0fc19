//! The periodic work: following the wall clock, and ending and forgetting jobs.

use std::mem;
use std::time::Duration;

use authkey_proto::{CLOCK_JITTER, CLOCK_SKEW, Clock};
use tracing::warn;

use super::Api;
use crate::error::Result;
use crate::state::jobs::{JobChange, JobChanges, JobRecord};
use crate::store::{Batch, CLOCK_FILE};

/// How long the nodes of a job that has ended may still report that it used the provider.
const FINAL_REPORT_TIMEOUT: Duration = Duration::from_secs(60);

impl Api {
    pub fn sweep(&self) -> Result<()> {
        self.follow_wall_clock();
        self.expire_jobs().and(self.advance_rotation())
    }

    /// A forward step of the wall clock may make up for time that the kernel did not count, as in a
    /// paused virtual machine. The steady clock follows once that can end no job, or at once if it
    /// started so far behind that a running job has yet to begin.
    fn follow_wall_clock(&self) {
        self.clock.checkpoint();
        let now = self.clock.now();
        let step = self.clock.wall().duration_since(now).unwrap_or_default();
        if step <= CLOCK_JITTER {
            return;
        }
        let state = self.state();
        let latest_start = state.jobs.running().map(|(_, job)| job.record.since).max();
        if latest_start.is_none_or(|start| start > now + CLOCK_SKEW) {
            self.clock.advance_to_wall();
            warn!(
                "the cluster's time moved {:.1} s forward, to this host's wall clock. If that \
                 clock is wrong: set it, stop the authority while no job runs, and remove {:?}",
                step.as_secs_f64(),
                self.config.authority.state.join(CLOCK_FILE),
            );
        }
    }

    fn expire_jobs(&self) -> Result<()> {
        let mut state = self.state();
        let now = self.clock.now();
        for name in mem::take(&mut state.watchers.postponed) {
            state.notify_job(&name);
        }
        let report_timeout = FINAL_REPORT_TIMEOUT.min(self.lease() / 2);
        let mut changes = JobChanges::new();
        let mut stale = Vec::new();
        for (name, job) in &state.jobs.all {
            let record = &job.record;
            // A node makes its last report as it leaves a scheduler's job.
            let all_reported =
                !record.is_user_job && job.removed_nodes.len() == job.allocations.len();
            match record.ended {
                None if record.until <= now => {
                    let ended = JobRecord { ended: Some(now), ..record.clone() };
                    changes.insert(name.clone(), JobChange::new(&ended));
                }
                // Once the last grant has expired, no node needs to know of the old allocations.
                Some(ended) if record.is_end_audited => {
                    let is_stale = ended.max(record.until) + self.lease() <= now;
                    stale.extend(is_stale.then(|| name.clone()));
                }
                Some(ended) if record.used || all_reported || ended + report_timeout <= now => {
                    // This precedes the commit, because after a crash two records are better than none.
                    self.audit_job_end(name, job);
                    let audited = JobRecord { is_end_audited: true, ..record.clone() };
                    changes.insert(name.clone(), JobChange::new(&audited));
                }
                _ => {}
            }
        }
        state.set_jobs(changes, Batch::default())?;
        state.forget_jobs(&stale)
    }
}
