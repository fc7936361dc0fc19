//! Gives other jobs time to renew their records after the state folder's clock has jumped forward.
//!
//! It jumps when the host resumes from a suspend, and when it catches up with another host. Every
//! run's record may then have run out, although its agent has had no chance to renew it.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use authkey_policy::Policy;
use authkey_proto::Identity;

/// A smaller difference may only mean that this thread was held up between reading two clocks.
const MIN_JUMP: Duration = Duration::from_secs(1);
/// This covers a heartbeat's interval, and two of its waits for the ledger's lock.
const RENEWAL_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct JumpDetector {
    our_job: Identity,
    /// The time of the last observation, also by a clock that stops during a suspend.
    observed: (SystemTime, Instant),
    last_jump: Option<Jump>,
}

struct Jump {
    policy_before: Arc<Policy>,
    from: SystemTime,
    to: SystemTime,
}

impl JumpDetector {
    pub(super) fn new(our_job: Identity, now: SystemTime, instant: Instant) -> Self {
        Self { our_job, observed: (now, instant), last_jump: None }
    }

    /// Looks for a jump since the last observation, at which `policy_before` was known.
    pub(super) fn observe(
        &mut self,
        policy_before: Arc<Policy>,
        now: SystemTime,
        instant: Instant,
    ) {
        let expected = self.observed.0 + (instant - self.observed.1);
        if now > expected + MIN_JUMP {
            self.last_jump = Some(Jump { policy_before, from: expected, to: now });
        }
        self.observed = (now, instant);
    }

    /// Gives `policy` with more time for the runs that were live until a recent jump.
    pub(super) fn extend_runs(&mut self, policy: &Arc<Policy>, now: SystemTime) -> Arc<Policy> {
        self.last_jump.take_if(|jump| jump.to + RENEWAL_TIMEOUT <= now);
        let Some(jump) = &self.last_jump else { return policy.clone() };
        let mut extended = Policy::clone(policy);
        extended.extend_runs(
            &jump.policy_before,
            &self.our_job,
            jump.from,
            jump.to + RENEWAL_TIMEOUT,
        );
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
    fn only_a_run_that_was_live_until_a_jump_is_extended() {
        let start = SystemTime::now();
        let instant = Instant::now();
        let mut older = Policy::default();
        for (job, granted) in [("live", start + HOUR), ("dead", start), ("ends", start + HOUR)] {
            older.renew_run(&who(job), 1, granted, start).unwrap();
        }
        let mut newer = older.clone();
        newer.end_run(&who("ends"), 1);
        let [older, newer] = [older, newer].map(Arc::new);
        let now = start + 2 * HOUR;
        let running = |awake: Duration, later: Duration| {
            let mut jumps = JumpDetector::new(who("us"), start, instant);
            jumps.observe(older.clone(), now, instant + awake);
            let policy = jumps.extend_runs(&newer, now + later);
            policy.running(now + later).cloned().collect::<Vec<_>>()
        };
        assert_eq!(running(RENEWAL_TIMEOUT, RENEWAL_TIMEOUT / 2), [who("live")]);
        assert_eq!(running(RENEWAL_TIMEOUT, RENEWAL_TIMEOUT), []);
        assert_eq!(running(2 * HOUR, Duration::ZERO), []);
    }
}
