//! Spaces out requests that are costly to the authority.

use std::time::{Duration, Instant};

/// Books the `next` turn, of those that are `pace` apart, and gives the wait for it.
pub(crate) fn take_turn(next: &mut Instant, pace: Duration, now: Instant) -> Duration {
    let wait = next.saturating_duration_since(now);
    *next = now + wait + pace;
    wait
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn changes_take_turns_and_a_pause_saves_none_up() {
        let (start, pace) = (Instant::now(), Duration::from_millis(10));
        let mut next = start;
        for now in [start, start + 100 * pace] {
            assert_eq!(
                [(); 3].map(|()| take_turn(&mut next, pace, now)),
                [0, 1, 2].map(|n| n * pace)
            );
        }
    }
}
