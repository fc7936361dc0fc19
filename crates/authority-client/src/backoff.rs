//! The pauses between attempts that keep failing.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// Pauses that double up to a limit. Each is shortened at random by up to half, so that a cluster's
/// nodes don't all come back at once.
#[derive(Debug)]
pub struct Backoff {
    first: Duration,
    max: Duration,
    /// This is `None` after a success.
    delays: Option<ExponentialBackoff>,
}

impl Backoff {
    pub fn new(first: Duration, max: Duration) -> Self {
        Self { first, max, delays: None }
    }

    /// Counts a failure, and gives the pause before the next attempt.
    pub fn next_delay(&mut self) -> Duration {
        // backon's jitter lengthens a delay by up to as much again.
        let builder = ExponentialBuilder::new()
            .with_min_delay(self.first / 2)
            .with_max_delay(self.max / 2)
            .with_jitter()
            .without_max_times();
        self.delays.get_or_insert_with(|| builder.build()).next().unwrap_or(self.max)
    }

    pub fn reset(&mut self) {
        self.delays = None;
    }

    /// Whether there has been a failure since the last success.
    pub fn is_failing(&self) -> bool {
        self.delays.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_the_limit_and_start_again_after_a_success() {
        let mut backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(8));
        for _ in 0..2 {
            for longest in [2, 4, 8, 8, 8].map(Duration::from_secs) {
                assert!((longest / 2..=longest).contains(&backoff.next_delay()));
            }
            assert!(backoff.is_failing());
            backoff.reset();
        }
    }
}
