//! A token bucket.

use std::ops::Add;
use std::time::{Duration, Instant};

/// Allows a burst of events at once, and then one for each interval. `T` is the clock's time.
#[derive(Clone, Debug)]
pub struct RateLimiter<T = Instant> {
    burst: u32,
    interval: Duration,
    /// When the bucket will be full again.
    full_at: Option<T>,
}

impl<T: Copy + Ord + Add<Duration, Output = T>> RateLimiter<T> {
    /// A full bucket of `burst` tokens, which regains one for each `interval`.
    pub fn new(burst: u32, interval: Duration) -> Self {
        Self { burst, interval, full_at: None }
    }

    pub fn has(&self, tokens: u32, now: T) -> bool {
        self.full_after_taking(tokens, now) <= now + self.interval * self.burst
    }

    /// Takes this many tokens, if the bucket holds them.
    pub fn try_take(&mut self, tokens: u32, now: T) -> bool {
        if !self.has(tokens, now) {
            return false;
        }
        self.full_at = Some(self.full_after_taking(tokens, now));
        true
    }

    /// Whether the bucket is full, so that a new limiter would do the same.
    pub fn is_full(&self, now: T) -> bool {
        self.has(self.burst, now)
    }

    fn full_after_taking(&self, tokens: u32, now: T) -> T {
        self.full_at.unwrap_or(now).max(now) + self.interval * tokens
    }
}

impl RateLimiter {
    /// How long it is until a token is free.
    pub fn delay(&self, now: Instant) -> Duration {
        self.full_after_taking(1, now).saturating_duration_since(now + self.interval * self.burst)
    }

    /// Takes the next free token, and gives how long the caller must wait before using it.
    pub fn reserve(&mut self, now: Instant) -> Duration {
        let delay = self.delay(now);
        self.full_at = Some(self.full_after_taking(1, now));
        delay
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const INTERVAL: Duration = Duration::from_millis(10);

    #[test]
    fn reservations_are_spaced_and_a_pause_saves_none_up() {
        let start = Instant::now();
        let mut limiter = RateLimiter::new(1, INTERVAL);
        for now in [start, start + 100 * INTERVAL] {
            assert_eq!([(); 3].map(|()| limiter.reserve(now)), [0, 1, 2].map(|n| n * INTERVAL));
        }
    }

    #[test]
    fn a_spent_burst_comes_back_one_token_at_a_time() {
        let start = Instant::now();
        let mut limiter = RateLimiter::new(3, INTERVAL);
        assert!(!limiter.try_take(4, start) && limiter.try_take(3, start));
        assert_eq!([(); 2].map(|()| limiter.try_take(1, start + INTERVAL)), [true, false]);
        assert!(!limiter.is_full(start + 3 * INTERVAL) && limiter.is_full(start + 4 * INTERVAL));
    }
}
