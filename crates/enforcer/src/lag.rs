//! The difference between this machine's clock and the authority's.

use std::time::{Duration, Instant, SystemTime};

/// Differences between clocks that are smaller than this are not acted on.
pub(crate) const SLACK: Duration = Duration::from_millis(500);

/// What the authority's time was taken to be, and when by a clock that is never set.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reading(pub(crate) SystemTime, pub(crate) Instant);

/// How far this machine's wall clock is from the authority's time. At most one part is not zero.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Lag {
    behind: Duration,
    ahead: Duration,
}

impl Lag {
    /// Compares the clocks, of which ours may have been set since the reading. Jitter is ignored.
    pub(crate) fn observe(&mut self, Reading(theirs, taken): Reading, ours: SystemTime) {
        let theirs = theirs.checked_add(taken.elapsed()).unwrap_or(theirs);
        let behind = theirs.duration_since(ours).unwrap_or_default();
        let ahead = ours.duration_since(theirs).unwrap_or_default();
        if behind.abs_diff(self.behind) + ahead.abs_diff(self.ahead) > SLACK {
            *self = Self { behind, ahead };
        }
    }

    /// What this machine's wall clock shows at the authority's `time`.
    pub(crate) fn to_wall(self, time: SystemTime) -> Option<SystemTime> {
        time.checked_sub(self.behind)?.checked_add(self.ahead)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn setting_our_clock_takes_effect_without_a_new_reading() {
        let (now, hour) = (SystemTime::now(), Duration::from_secs(3600));
        let (reading, mut lag) = (Reading(now, Instant::now()), Lag::default());
        for ours in [now - hour * 9, now, now - hour, now + hour] {
            lag.observe(reading, ours);
            let end = lag.to_wall(now + hour).unwrap();
            assert!(ours + hour / 2 < end && end < ours + hour + SLACK);
        }
    }
}
