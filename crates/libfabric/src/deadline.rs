//! libfabric's timeouts, which are milliseconds or a negative number for none.

use std::ffi::c_int;
use std::time::{Duration, Instant};

/// When a blocking call must return.
#[derive(Clone, Copy)]
pub struct Deadline(Option<Instant>);

impl Deadline {
    pub(crate) fn after(timeout: c_int) -> Self {
        Self(u64::try_from(timeout).ok().map(|ms| Instant::now() + Duration::from_millis(ms)))
    }

    /// The time that is left, or `None` if the call may block for ever.
    pub fn left(self) -> Option<Duration> {
        self.0.map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }

    pub fn has_passed(self) -> bool {
        self.left() == Some(Duration::ZERO)
    }

    /// The earlier of this deadline and `limit` from now.
    pub fn within(self, limit: Duration) -> Self {
        let end = Instant::now() + limit;
        Self(Some(self.0.map_or(end, |deadline| deadline.min(end))))
    }

    pub(crate) fn as_timeout(self) -> c_int {
        let Some(left) = self.left() else { return -1 };
        c_int::try_from(left.as_micros().div_ceil(1000)).unwrap_or(c_int::MAX)
    }
}
