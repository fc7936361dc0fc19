//! What one user may take of the ledger, whose own limits are everybody's.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use authkey_proto::shared::KeyError;
use authkey_trust::ledger::Holdings;

const MAX_KEYS: usize = 32;
const MAX_REVOKED: usize = 128;
/// Shutting members out may use as many again.
pub(super) const MAX_PLACES: usize = 256;
/// A user may give this many rights at once, and then one each `PACE`. Taking rights away has as
/// much again, so that giving never leaves a user unable to revoke.
const BURST: u32 = 256;
const PACE: Duration = Duration::from_millis(250);

/// Checks that a change from `before` to `after` takes no more than a user may have.
pub(super) fn check(before: Holdings, after: Holdings, gives: bool) -> Result<(), KeyError> {
    let places = if gives { MAX_PLACES } else { 2 * MAX_PLACES };
    let fits = after.keys <= MAX_KEYS.max(before.keys)
        && after.revoked <= MAX_REVOKED.max(before.revoked)
        && after.places <= places.max(before.places);
    fits.then_some(()).ok_or(KeyError::Full)
}

/// When each user will have paid for their changes. Every change is a write, and news to nodes.
#[derive(Debug, Default)]
pub(super) struct Debts(HashMap<u32, SystemTime>);

impl Debts {
    pub(super) fn charge(
        &mut self,
        uid: u32,
        gives: bool,
        now: SystemTime,
    ) -> Result<(), KeyError> {
        // The upper bound forgives what a clock that was set back would add.
        self.0.retain(|_, paid| now < *paid && *paid <= now + 4 * BURST * PACE);
        let (paid, burst) =
            (self.0.entry(uid).or_insert(now), if gives { BURST } else { 2 * BURST });
        if *paid >= now + burst * PACE {
            let why = "you have changed keys too often; wait a minute, and make 4 changes a second at most";
            return Err(KeyError::Unavailable(why.into()));
        }
        *paid += PACE;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_who_has_given_too_much_can_still_revoke_and_hinders_nobody() {
        let (mut debts, now) = (Debts::default(), SystemTime::now());
        for gives in [true, false] {
            let made = (0..4 * BURST).filter(|_| debts.charge(1, gives, now).is_ok());
            assert_eq!(made.count(), BURST as usize);
        }
        assert!(debts.charge(2, true, now).is_ok());
        assert!(debts.charge(1, false, now + PACE).is_ok());
    }

    #[test]
    fn full_lists_can_still_shut_members_out() {
        let with = |places| Holdings { keys: 1, places, revoked: 0 };
        assert_eq!(check(with(MAX_PLACES - 1), with(MAX_PLACES), true), Ok(()));
        assert_eq!(check(with(MAX_PLACES), with(MAX_PLACES + 1), true), Err(KeyError::Full));
        assert_eq!(check(with(MAX_PLACES), with(MAX_PLACES + 1), false), Ok(()));
        let most = 2 * MAX_PLACES;
        assert_eq!(check(with(most), with(most + 1), false), Err(KeyError::Full));
    }
}
