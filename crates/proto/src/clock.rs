//! The injected clock.

use std::fmt::Debug;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// How far a verifier's clock may be behind an issuer's. Expiry gets no such allowance.
pub const CLOCK_SKEW: Duration = Duration::from_secs(5 * 60);

/// Two clocks that differ by no more than this are taken to agree.
pub const CLOCK_JITTER: Duration = Duration::from_millis(100);

pub trait Clock: Debug + Send + Sync {
    /// The time by which grants, certificates and keys are dated and expire.
    fn now(&self) -> SystemTime;

    /// The host's wall clock, which may be set. Audit records and users get their times by it.
    fn wall(&self) -> SystemTime {
        self.now()
    }

    /// The time since some fixed moment, by a clock that is never set.
    fn uptime(&self) -> Duration {
        since_epoch(self.now())
    }

    /// What the wall clock will show at `time`, unless it is set meanwhile.
    fn to_wall(&self, time: SystemTime) -> SystemTime {
        // The wall clock is read first, so that a delay between the readings shortens a lease.
        let wall = self.wall();
        translate(time, self.now(), wall)
    }

    /// The time at which the wall clock shows `wall`.
    fn at_wall(&self, wall: SystemTime) -> SystemTime {
        translate(wall, self.wall(), self.now())
    }
}

/// Turns `time` by a clock that now reads `from` into that of one that reads `to`.
fn translate(time: SystemTime, from: SystemTime, to: SystemTime) -> SystemTime {
    let moved = match to.duration_since(from) {
        Ok(ahead) if ahead > CLOCK_JITTER => time.checked_add(ahead),
        Err(behind) if behind.duration() > CLOCK_JITTER => time.checked_sub(behind.duration()),
        _ => None,
    };
    // An earlier time can't be encoded.
    moved.unwrap_or(time).max(UNIX_EPOCH)
}

/// The time since 1970, or zero for an earlier one.
pub fn since_epoch(time: SystemTime) -> Duration {
    time.duration_since(UNIX_EPOCH).unwrap_or_default()
}
