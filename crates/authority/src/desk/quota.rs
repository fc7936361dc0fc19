//! What one user may take of the ledger, whose own limits are everybody's.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use authkey_policy::Usage;
use authkey_proto::RateLimiter;
use authkey_proto::shared::KeyError;

const MAX_KEYS: usize = 32;
const MAX_REVOKED: usize = 128;
/// Shutting members out may use as many again.
pub(super) const MAX_PLACES: usize = 256;
/// A user may give this many rights at once, and then one each `PACE`. Taking rights away has as
/// much again, so that giving never leaves a user unable to revoke.
const BURST: u32 = 256;
const PACE: Duration = Duration::from_millis(250);

/// Checks that a change from `before` to `after` takes no more than a user may have.
pub(super) fn check(before: Usage, after: Usage, adds_rights: bool) -> Result<(), KeyError> {
    let acl_entries = if adds_rights { MAX_PLACES } else { 2 * MAX_PLACES };
    let fits = after.keys <= MAX_KEYS.max(before.keys)
        && after.revoked <= MAX_REVOKED.max(before.revoked)
        && after.acl_entries <= acl_entries.max(before.acl_entries);
    fits.then_some(()).ok_or(KeyError::Full)
}

/// Limits how often each user changes keys. Every change is a write, and news to nodes.
#[derive(Debug, Default)]
pub(super) struct Debts(HashMap<u32, RateLimiter<SystemTime>>);

impl Debts {
    pub(super) fn charge(
        &mut self,
        uid: u32,
        adds_rights: bool,
        now: SystemTime,
    ) -> Result<(), KeyError> {
        self.0.retain(|_, limiter| !limiter.is_full(now));
        let limiter = self.0.entry(uid).or_insert_with(|| RateLimiter::new(2 * BURST, PACE));
        let reserved = if adds_rights { BURST } else { 0 };
        if !(limiter.has(reserved + 1, now) && limiter.try_take(1, now)) {
            let why = "you have changed keys too often; wait a minute, and make 4 changes a second at most";
            return Err(KeyError::Unavailable(why.into()));
        }

        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_who_has_given_too_much_can_still_revoke_and_hinders_nobody() {
        let (mut debts, now) = (Debts::default(), SystemTime::now());
        for adds_rights in [true, false] {
            let made = (0..4 * BURST).filter(|_| debts.charge(1, adds_rights, now).is_ok());
            assert_eq!(made.count(), BURST as usize);
        }
        assert!(debts.charge(2, true, now).is_ok());
        assert!(debts.charge(1, false, now + PACE).is_ok());
    }

    #[test]
    fn full_lists_can_still_shut_members_out() {
        let with = |acl_entries| Usage { keys: 1, acl_entries, revoked: 0 };
        assert_eq!(check(with(MAX_PLACES - 1), with(MAX_PLACES), true), Ok(()));
        assert_eq!(check(with(MAX_PLACES), with(MAX_PLACES + 1), true), Err(KeyError::Full));
        assert_eq!(check(with(MAX_PLACES), with(MAX_PLACES + 1), false), Ok(()));
        let most = 2 * MAX_PLACES;
        assert_eq!(check(with(most), with(most + 1), false), Err(KeyError::Full));
    }
}
