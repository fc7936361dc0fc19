//! Which jobs are live on which nodes. Runs of one job on one node share a record.

use std::time::SystemTime;

use super::{Ledger, MAX_RUNS, Run};
use crate::Identity;

/// The ledger has no room for another run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{MAX_RUNS} jobs are running already, counted once for each node; \
     wait for some to end, or set AUTHKEY_HOME to another folder"
)]
pub struct TooManyRuns;

impl Ledger {
    /// Records that `who` runs, with a grant that lasts until `granted`.
    pub fn renew_run(
        &mut self,
        who: &Identity,
        granted: SystemTime,
        now: SystemTime,
    ) -> Result<(), TooManyRuns> {
        if self.runs.len() >= MAX_RUNS && !self.runs.contains_key(who) {
            let over = self.runs.iter().filter(|(_, run)| !run.is_running(now));
            let (oldest, _) = over.min_by_key(|(_, run)| run.until).ok_or(TooManyRuns)?;
            self.runs.remove(&oldest.clone());
        }
        let until = self.runs.get(who).map_or(granted, |run| run.until.max(granted));
        self.runs.insert(who.clone(), Run { until, ended: false });
        Ok(())
    }

    /// Whether [`renew_run`](Self::renew_run) would change nothing.
    pub fn knows_run(&self, who: &Identity, granted: SystemTime) -> bool {
        self.runs.get(who).is_some_and(|run| !run.ended && granted <= run.until)
    }

    /// Records that `who` has ended. It stands until its last grant expires, so that its peers
    /// can finish reading what it sent.
    pub fn end_run(&mut self, who: &Identity) {
        if let Some(run) = self.runs.get_mut(who) {
            run.ended = true;
        }
    }

    /// The jobs that have neither ended nor let their grant run out.
    pub fn running(&self, now: SystemTime) -> impl Iterator<Item = &Identity> {
        self.runs.iter().filter(move |(_, run)| run.is_running(now)).map(|(who, _)| who)
    }
}

impl Run {
    fn is_running(&self, now: SystemTime) -> bool {
        !self.ended && now < self.until
    }
}
