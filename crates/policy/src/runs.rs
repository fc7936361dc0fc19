//! Which jobs are live on which nodes. A job is live on a node while any of its runs there is.

use std::collections::BTreeSet;
use std::time::SystemTime;

use authkey_proto::{Identity, JobId};

use super::{MAX_RUNS, Policy, Run, RunId};

/// The policy has no room for another run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{MAX_RUNS} jobs are running already, counted once for each node; \
     wait for some to end, or set AUTHKEY_HOME to another folder"
)]
pub struct TooManyRuns;

impl Policy {
    /// Records that the run `id` of `who` has a grant that lasts until `granted`. It replaces
    /// the runs of `who` that are over, so that their grants cannot keep the job live.
    pub fn renew_run(
        &mut self,
        who: &Identity,
        id: RunId,
        granted: SystemTime,
        now: SystemTime,
    ) -> Result<(), TooManyRuns> {
        self.runs.retain(|(other, _), run| other != who || run.is_running(now));
        let name = (who.clone(), id);
        if self.runs.len() >= MAX_RUNS && !self.runs.contains_key(&name) {
            let over = self.runs.iter().filter(|(_, run)| !run.is_running(now));
            let (oldest, _) = over.min_by_key(|(_, run)| run.until).ok_or(TooManyRuns)?;
            self.runs.remove(&oldest.clone());
        }
        let until = self.runs.get(&name).map_or(granted, |run| run.until.max(granted));
        self.runs.insert(name, Run { until, ended: false });
        Ok(())
    }

    /// Whether that run is on record with such a grant.
    pub fn has_run(&self, who: &Identity, id: RunId, granted: SystemTime) -> bool {
        self.runs.get(&(who.clone(), id)).is_some_and(|run| !run.ended && granted <= run.until)
    }

    /// Records that a run has ended. It counts as live until its last grant expires, so that its peers
    /// can finish reading what it sent.
    pub fn end_run(&mut self, who: &Identity, id: RunId) {
        if let Some(run) = self.runs.get_mut(&(who.clone(), id)) {
            run.ended = true;
        }
    }

    /// Keeps the runs of others than `us` that were running in `older` at the time `before` live
    /// at least until `until`, unless they have ended since.
    pub fn extend_runs(
        &mut self,
        older: &Self,
        us: &Identity,
        before: SystemTime,
        until: SystemTime,
    ) {
        for (name, old) in &older.runs {
            if old.is_running(before) && name.0 != *us {
                // The record may have been pruned as too old.
                let run = self.runs.entry(name.clone()).or_insert(*old);
                if !run.ended {
                    run.until = run.until.max(until);
                }
            }
        }
    }

    /// The jobs that have neither ended nor let their grant run out, once for each node.
    pub fn running(&self, now: SystemTime) -> impl Iterator<Item = &Identity> {
        let runs = self.runs.iter().filter(|(_, run)| run.is_running(now));
        runs.map(|((who, _), _)| who).collect::<BTreeSet<_>>().into_iter()
    }

    /// Whether a run of that job has yet to end. One whose grant has run out may only be stopped.
    pub(super) fn has_unfinished_run(&self, uid: u32, job: &JobId) -> bool {
        self.runs.iter().any(|((who, _), run)| (who.uid, &who.job) == (uid, job) && !run.ended)
    }

    /// The run of `who` whose grant lasts longest.
    pub(super) fn last_run(&self, who: &Identity) -> Option<&Run> {
        let runs = self.runs.range((who.clone(), RunId::MIN)..=(who.clone(), RunId::MAX));
        runs.map(|(_, run)| run).max_by_key(|run| run.until)
    }
}

impl Run {
    fn is_running(&self, now: SystemTime) -> bool {
        !self.ended && now < self.until
    }
}
