//! The state folder's time, by which all of its jobs and commands judge.
//!
//! Each host counts it by its own uptime. Every change of the ledger publishes it, and a host that
//! finds itself behind moves forward. So it never goes back, and hosts come to agree.

use std::path::PathBuf;
use std::sync::Arc;

use authkey_cluster::SteadyClock;
use authkey_io::host::{self, SystemClock};
use authkey_proto::{CLOCK_JITTER, Clock};

use super::{Home, PolicyStore};

impl Home {
    /// The clock by which the folder's grants, keys and runs are dated.
    pub fn clock(&self) -> &Arc<SteadyClock> {
        self.clock.get_or_init(|| Arc::new(self.open_clock()))
    }

    /// Where hosts publish their time.
    pub(super) fn shared_clock(&self) -> PathBuf {
        self.path().join("clock")
    }

    fn open_clock(&self) -> SteadyClock {
        let (node, shared) = (host::node_name(), self.shared_clock());
        if let Ok(name) = node.parse() {
            // If this fails the clock is not stored, and a job's start reports the cause.
            let _ = self.node_folder(&name);
        }
        let own = self.path().join("nodes").join(node).join("clock");
        let clock = SteadyClock::open(Arc::new(SystemClock), own, Some(&shared));
        clock.catch_up(&shared);
        // A forward step may make up for time that the kernel didn't count, as in a paused virtual
        // machine. It is taken over once that can end no job.
        let is_behind = clock.now() + CLOCK_JITTER < clock.wall();
        let is_idle = || {
            PolicyStore::new(self)
                .read()
                .is_ok_and(|policy| policy.running(clock.now()).count() == 0)
        };
        if is_behind && is_idle() {
            clock.advance_to_wall();
        }
        clock
    }
}
