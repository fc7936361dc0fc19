//! Gives other jobs time to renew their records after the folder's time has jumped forward.
//!
//! It jumps when the host resumes from a suspend, and when it catches up with another host. Every
//! run's record may then have run out, although its agent has had no chance to renew it.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use authkey_policy::Policy;
use authkey_proto::Identity;

/// A smaller difference may only mean that this thread was held up between two clocks.
const LEAST_JUMP: Duration = Duration::from_secs(1);
/// Enough for a heartbeat's pause, and for two of its waits for the ledger's lock.
const GRACE: Duration = Duration::from_secs(10);

pub(super) struct Jumps {
    us: Identity,
    /// The time at the last look, also by a clock that stands still in a suspend.
    seen: (SystemTime, Instant),
    last: Option<Jump>,
}

struct Jump {
    /// The ledger as it was known before.
    older: Arc<Policy>,
    from: SystemTime,
    to: SystemTime,
}

impl Jumps {
    pub(super) fn new(us: Identity, now: SystemTime, instant: Instant) -> Self {
        Self { us, seen: (now, instant), last: None }
    }

    /// Looks for a jump since the last look, at which the ledger was `older`.
    pub(super) fn observe(&mut self, older: Arc<Policy>, now: SystemTime, instant: Instant) {
        let expected = self.seen.0 + (instant - self.seen.1);
        if now > expected + LEAST_JUMP {
            self.last = Some(Jump { older, from: expected, to: now });
        }
        self.seen = (now, instant);
    }

    /// `ledger`, in which the runs that were live until a recent jump still stand.
    pub(super) fn allow_for(&mut self, policy: &Arc<Policy>, now: SystemTime) -> Arc<Policy> {
        self.last.take_if(|jump| jump.to + GRACE <= now);
        let Some(jump) = &self.last else { return policy.clone() };
        let mut extended = Policy::clone(policy);
        extended.extend_runs(&jump.older, &self.us, jump.from, jump.to + GRACE);
        extended.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    fn who(job: &str) -> Identity {
        Identity { job: job.parse().unwrap(), uid: 1, node: "n".parse().unwrap() }
    }

    #[test]
    fn only_a_run_that_was_live_until_a_jump_gets_the_grace() {
        let (start, instant) = (SystemTime::now(), Instant::now());
        let mut older = Policy::default();
        for (job, granted) in [("live", start + HOUR), ("dead", start), ("ends", start + HOUR)] {
            older.renew_run(&who(job), 1, granted, start).unwrap();
        }
        let mut newer = older.clone();
        newer.end_run(&who("ends"), 1);
        let (older, newer, now) = (Arc::new(older), Arc::new(newer), start + 2 * HOUR);
        let running = |awake: Duration, later: Duration| {
            let mut jumps = Jumps::new(who("us"), start, instant);
            jumps.observe(older.clone(), now, instant + awake);
            let policy = jumps.allow_for(&newer, now + later);
            policy.running(now + later).cloned().collect::<Vec<_>>()
        };
        assert_eq!(running(GRACE, GRACE / 2), [who("live")]);
        assert_eq!(running(GRACE, GRACE), []);
        assert_eq!(running(2 * HOUR, Duration::ZERO), []);
    }
}
