//! The knocks that wait for another's handshake with the same IP, in order to use its session.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

/// The agent is asked again after an eighth of the wait so far, but no sooner than this.
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(1);
/// After this long a knock makes a handshake of its own. A denial must still come within 5 s.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(3);

/// Those that wait for one IP.
struct Waiters<T> {
    knocks: Vec<T>,
    since: Instant,
    deadline: Instant,
    next_poll: Instant,
}

pub struct SingleFlight<T>(HashMap<IpAddr, Waiters<T>>);

impl<T> SingleFlight<T> {
    pub fn new() -> Self {
        Self(HashMap::new())
    }

    /// `first_wait` is when this knock first had to wait.
    pub fn add(&mut self, ip: IpAddr, knock: T, first_wait: Instant, now: Instant) {
        let deadline = first_wait + WAIT_TIMEOUT;
        let next_poll = now + MIN_POLL_INTERVAL;
        let waiters = self.0.entry(ip).or_insert(Waiters {
            knocks: Vec::new(),
            since: now,
            deadline,
            next_poll,
        });
        waiters.deadline = waiters.deadline.min(deadline);
        waiters.next_poll = waiters.next_poll.min(deadline);
        waiters.knocks.push(knock);
    }

    /// Takes out the first knock that `matches`.
    pub fn remove(&mut self, matches: impl Fn(&T) -> bool) -> Option<T> {
        self.0
            .values_mut()
            .find_map(|waiters| waiters.knocks.extract_if(.., |knock| matches(knock)).next())
    }

    /// Takes out those whose wait is over. It asks `is_busy` about each IP that is due.
    pub fn take_ready(&mut self, now: Instant, is_busy: impl Fn(IpAddr) -> bool) -> Vec<T> {
        let ready = self.0.extract_if(|ip, waiters| {
            if now < waiters.next_poll {
                return false;
            }
            let interval = MIN_POLL_INTERVAL.max((now - waiters.since) / 8);
            waiters.next_poll = waiters.deadline.min(now + interval);
            waiters.deadline <= now || !is_busy(*ip)
        });
        ready.flat_map(|(_, waiters)| waiters.knocks).collect()
    }

    /// When to call [`take_ready`](Self::take_ready).
    pub fn deadline(&self) -> Option<Instant> {
        self.0.values().map(|waiters| waiters.next_poll).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn knocks_wait_until_their_ip_is_free_but_not_for_ever() {
        let (mut waiting, now) = (SingleFlight::new(), Instant::now());
        let (free, busy) = (IpAddr::from([192, 0, 2, 1]), IpAddr::from([192, 0, 2, 2]));
        for (ip, name) in [(free, 'a'), (busy, 'b'), (free, 'c'), (free, 'd')] {
            waiting.add(ip, name, now, now);
        }
        assert_eq!(waiting.remove(|name| *name == 'c'), Some('c'));
        assert_eq!(waiting.take_ready(now + MIN_POLL_INTERVAL, |ip| ip == busy), ['a', 'd']);
        assert_eq!(waiting.take_ready(now + WAIT_TIMEOUT, |_| true), ['b']);
        assert_eq!(waiting.deadline(), None);
    }

    #[test]
    fn a_second_wait_ends_when_the_first_would_have() {
        let (mut waiting, first) = (SingleFlight::new(), Instant::now());
        waiting.add([192, 0, 2, 1].into(), 'a', first, first + WAIT_TIMEOUT / 4);
        assert_eq!(waiting.take_ready(first + WAIT_TIMEOUT / 2, |_| true), []);
        assert_eq!(waiting.take_ready(first + WAIT_TIMEOUT, |_| true), ['a']);
    }
}
