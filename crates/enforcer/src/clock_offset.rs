//! The kernel ends paths by this machine's wall clock, but the policy gives the authority's times.

use std::time::{Duration, SystemTime};

use authkey_cluster::SteadyClock;
use authkey_proto::Clock;

/// Smaller differences between two times are not acted on.
pub(crate) const MAX_JITTER: Duration = Duration::from_millis(500);

/// The authority's time as of its last answer. If an answer moves the clock, the previous policy is
/// still judged by the previous time until the new one is applied.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AuthorityTime {
    time: SystemTime,
    uptime: Duration,
}

impl AuthorityTime {
    pub(crate) fn read(clock: &SteadyClock) -> Self {
        Self { time: clock.now(), uptime: clock.uptime() }
    }

    pub(crate) fn now(self, clock: &SteadyClock) -> SystemTime {
        self.time + clock.uptime().saturating_sub(self.uptime)
    }
}

/// How far the wall clock is from the authority's time. At least one of the fields is zero.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ClockOffset {
    behind: Duration,
    ahead: Duration,
}

impl ClockOffset {
    pub(crate) fn update(&mut self, authority: SystemTime, wall: SystemTime) {
        let behind = authority.duration_since(wall).unwrap_or_default();
        let ahead = wall.duration_since(authority).unwrap_or_default();
        if behind.abs_diff(self.behind) + ahead.abs_diff(self.ahead) > MAX_JITTER {
            *self = Self { behind, ahead };
        }
    }

    /// What the wall clock shows at the authority's `time`.
    pub(crate) fn to_wall(self, time: SystemTime) -> Option<SystemTime> {
        time.checked_sub(self.behind)?.checked_add(self.ahead)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_of_the_wall_clock_is_followed_and_jitter_is_not() {
        let hour = Duration::from_secs(3600);
        let now = SystemTime::now();
        let mut offset = ClockOffset::default();
        for wall in [now - hour * 9, now, now - hour, now + hour] {
            for reading in [wall, wall + MAX_JITTER] {
                offset.update(now, reading);
                assert_eq!(offset.to_wall(now + hour), Some(wall + hour));
            }
        }
    }
}
