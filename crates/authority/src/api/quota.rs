//! The limits on one user's keys and revocations. What one user has takes nothing from another.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use authkey_policy::Usage;
use authkey_proto::RateLimiter;
use authkey_proto::shared::KeyError;

const MAX_USERS: usize = 1 << 17;
const MAX_KEYS: usize = 32;
const MAX_REVOKED: usize = 128;
/// Entries that deny a member may take as many again.
pub const MAX_ACL_ENTRIES: usize = 256;
/// A user may give this many rights at once, and then one each `CHANGE_INTERVAL`. As many again are
/// reserved for taking rights away, so that giving never leaves a user unable to revoke.
const MAX_BURST: u32 = 256;
const CHANGE_INTERVAL: Duration = Duration::from_millis(250);

/// A node that may speak for every user could otherwise make up users without end.
pub fn check_room_for_user(users: usize) -> Result<(), KeyError> {
    if users < MAX_USERS { Ok(()) } else { Err(KeyError::Full) }
}

/// Checks that a change from `before` to `after` takes no more than a user may have.
pub fn check(before: Usage, after: Usage, adds_rights: bool) -> Result<(), KeyError> {
    let max_entries = if adds_rights { MAX_ACL_ENTRIES } else { 2 * MAX_ACL_ENTRIES };
    let fits = after.keys <= MAX_KEYS.max(before.keys)
        && after.revoked <= MAX_REVOKED.max(before.revoked)
        && after.acl_entries <= max_entries.max(before.acl_entries);
    if fits { Ok(()) } else { Err(KeyError::Full) }
}

/// Limits how often each user changes keys, because every change is stored and sent to nodes.
#[derive(Default)]
pub struct ChangeRates(HashMap<u32, RateLimiter<SystemTime>>);

impl ChangeRates {
    pub fn charge(&mut self, uid: u32, adds_rights: bool, now: SystemTime) -> Result<(), KeyError> {
        self.0.retain(|_, limiter| !limiter.is_full(now));
        let limiter = self.0.entry(uid).or_insert(RateLimiter::new(2 * MAX_BURST, CHANGE_INTERVAL));
        let reserved = if adds_rights { MAX_BURST } else { 0 };
        if limiter.has(reserved + 1, now) && limiter.try_take(1, now) {
            return Ok(());
        }
        let why =
            "you have changed keys too often; wait a minute, and make 4 changes a second at most";
        Err(KeyError::Unavailable(why.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_who_has_given_too_much_can_still_revoke_and_hinders_nobody() {
        let (mut rates, now) = (ChangeRates::default(), SystemTime::now());
        for adds_rights in [true, false] {
            let made = (0..4 * MAX_BURST).filter(|_| rates.charge(1, adds_rights, now).is_ok());
            assert_eq!(made.count(), MAX_BURST as usize);
        }
        assert!(rates.charge(2, true, now).is_ok());
        assert!(rates.charge(1, false, now + CHANGE_INTERVAL).is_ok());
    }

    #[test]
    fn a_user_with_full_acls_can_still_deny_members() {
        let with = |acl_entries| Usage { keys: 1, acl_entries, revoked: 0 };
        assert_eq!(check(with(MAX_ACL_ENTRIES - 1), with(MAX_ACL_ENTRIES), true), Ok(()));
        assert_eq!(
            check(with(MAX_ACL_ENTRIES), with(MAX_ACL_ENTRIES + 1), true),
            Err(KeyError::Full)
        );
        assert_eq!(check(with(MAX_ACL_ENTRIES), with(MAX_ACL_ENTRIES + 1), false), Ok(()));
        let most = 2 * MAX_ACL_ENTRIES;
        assert_eq!(check(with(most), with(most + 1), false), Err(KeyError::Full));
    }
}
