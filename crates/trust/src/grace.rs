//! How long a job's nodes keep trusting each other when nothing can be renewed.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use authkey_proto::{CLOCK_SKEW, DenyReason};

use crate::Grant;

/// The time for which an expired grant or node certificate still counts within one run of a job.
/// It never counts between jobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grace {
    pub length: Duration,
    /// When the run began. An earlier run's grants have the same names, and get no grace.
    pub since: SystemTime,
}

impl Grace {
    pub const NONE: Self = Self { length: Duration::ZERO, since: UNIX_EPOCH };

    /// Until when `grant` counts within its own job.
    pub fn end_of(self, grant: &Grant) -> SystemTime {
        let length = if grant.is_issued_since(self.since) { self.length } else { Duration::ZERO };
        grant.expires() + length
    }

    /// Checks that `grant` counts within its own job.
    pub fn check(self, grant: &Grant, now: SystemTime) -> Result<(), DenyReason> {
        let counts = grant.issued() <= now + CLOCK_SKEW && now < self.end_of(grant);
        if counts { Ok(()) } else { Err(DenyReason::GrantExpired) }
    }
}
