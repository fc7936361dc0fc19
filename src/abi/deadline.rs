//! libfabric's timeouts: milliseconds, or a negative number for none.

use std::ffi::c_int;
use std::time::{Duration, Instant};

#[derive(Clone, Copy)]
pub struct Deadline(Option<Instant>);

impl Deadline {
    pub fn after(timeout: c_int) -> Self {
        Self(u64::try_from(timeout).ok().map(|ms| Instant::now() + Duration::from_millis(ms)))
    }

    pub fn left(self) -> Option<Duration> {
        self.0.map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }

    pub fn has_passed(self) -> bool {
        self.left() == Some(Duration::ZERO)
    }

    /// What is left, as a timeout.
    pub fn millis(self) -> c_int {
        as_timeout(self.left())
    }
}

pub fn as_timeout(limit: Option<Duration>) -> c_int {
    limit
        .map_or(-1, |limit| c_int::try_from(limit.as_micros().div_ceil(1000)).unwrap_or(c_int::MAX))
}
