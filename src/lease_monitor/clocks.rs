//! Turns the end of a lease, which the agent gives by the wall clock, into the host's uptime.

use std::time::{Duration, SystemTime};

use authkey_io::host;

/// Both clocks at one moment.
#[derive(Clone, Copy)]
pub struct Clocks {
    pub uptime: Duration,
    wall: SystemTime,
}

impl Clocks {
    pub fn read() -> Self {
        Self { uptime: host::uptime(), wall: SystemTime::now() }
    }

    /// The uptime at which the wall clock will show `time`, or the present if it has already.
    pub fn uptime_at(self, time: SystemTime) -> Duration {
        self.uptime.saturating_add(time.duration_since(self.wall).unwrap_or_default())
    }
}
