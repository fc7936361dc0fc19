//! A ledger that version 0.1.0 wrote. The fixture is never written again.

use std::time::{Duration, UNIX_EPOCH};

use authkey_policy::Policy;
use authkey_proto::DenyReason::{JobEnded, JobRevoked, KeyRevoked, NotListed};
use authkey_proto::{Identity, Key};

fn who(job: &str, uid: u32) -> Identity {
    Identity { job: job.parse().unwrap(), uid, node: "n1".parse().unwrap() }
}

#[test]
fn a_stored_ledger_keeps_its_keys_denials_revocations_and_runs() {
    let digits = include_str!("fixtures/ledger.hex").replace('\n', "");
    let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
    let bytes: Vec<_> = (0..digits.len()).step_by(2).map(byte).collect();
    let policy = Policy::from_bytes(&bytes).unwrap();
    assert_eq!(policy.to_bytes().unwrap(), bytes);

    // This is about a day after it was written.
    let now = UNIX_EPOCH + Duration::from_secs(1_798_800_000);
    let granted = now + Duration::from_secs(60);
    let [live, revoked] = ["587a2dc6f15dcd12772e20c7ba4fc802", "401e53a10950c43d4e36fce37e5aae9a"]
        .map(|digits| Key::Shared(format!("authkey-shared-1-{digits}").parse().unwrap()));
    let authorize =
        |us, key, peer: Option<&Identity>| policy.authorize((&us, granted), key, peer, now);
    assert_eq!(authorize(who("a", 0), &live, None), Ok(granted));
    assert_eq!(authorize(who("x", 1001), &live, None), Ok(granted));
    assert_eq!(authorize(who("x", 1002), &live, None), Err(NotListed));
    assert_eq!(authorize(who("b", 1001), &live, None), Err(KeyRevoked));
    assert_eq!(authorize(who("a", 0), &revoked, None), Err(KeyRevoked));
    assert_eq!(authorize(who("c", 0), &Key::Default, None), Err(JobRevoked));
    assert_eq!(authorize(who("x", 1001), &live, Some(&who("a", 0))), Err(JobEnded));
}
