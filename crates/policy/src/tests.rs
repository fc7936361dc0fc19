//! The rules, with the time passed in.

use std::time::UNIX_EPOCH;

use authkey_proto::DenyReason::{self, *};
use authkey_proto::Key;
use authkey_proto::shared::{KeyError, MAX_LIFETIME, MAX_MEMBERS, Member};

use super::*;

const OWNER: u32 = 1000;
const OTHER: u32 = 1001;
/// When the asking job's grant ends.
const GRANTED: u64 = 1_000_000;
const RUN: RunId = RunId::MAX;
const DAY: u64 = RETENTION.as_secs();

fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn at(seconds: u64) -> SystemTime {
    UNIX_EPOCH + secs(1_800_000_000 + seconds)
}

fn key(number: usize) -> SharedKey {
    SharedKey::new((number as u128).to_be_bytes())
}

fn who(job: &str, uid: u32) -> Identity {
    Identity { job: job.parse().unwrap(), uid, node: "n".parse().unwrap() }
}

fn user(uid: u32) -> Requester {
    Requester { uid, job: None }
}

fn in_job(name: &str, uid: u32) -> Requester {
    Requester { uid, job: Some(name.parse().unwrap()) }
}

fn job(name: &str) -> Member {
    Member::Job(name.parse().unwrap())
}

/// Key 0 lasts 500 s and lists the jobs `a` and `b`, of two users. `b` has a grant for 900 s.
fn two_jobs_with_a_key() -> Policy {
    let mut policy = Policy::default();
    policy.create(&user(OWNER), key(0), secs(500), at(0)).unwrap();
    allow(&mut policy, job("a"), None);
    allow(&mut policy, job("b"), None);
    policy.renew_run(&who("b", OTHER), RUN, at(900), at(0)).unwrap();
    assert_eq!(a_with_b(&policy, 0), Ok(at(500)));
    policy
}

fn allow(policy: &mut Policy, member: Member, seconds: Option<u64>) {
    policy.allow(&user(OWNER), &key(0), member, seconds.map(secs), at(0)).unwrap();
}

fn deny_member(policy: &mut Policy, member: Member) {
    policy.deny_member(&user(OWNER), &key(0), member, at(0)).unwrap();
}

fn revoke_job(policy: &mut Policy, job: &str, uid: u32) {
    policy.revoke_job(uid, job.parse().unwrap(), secs(100), at(0)).unwrap();
}

type Authorization = Result<SystemTime, DenyReason>;

fn a_with(policy: &Policy, key: Key, peer: Option<Identity>, now: u64) -> Authorization {
    policy.authorize((&who("a", OWNER), at(GRANTED)), &key, peer.as_ref(), at(now))
}

fn a_with_b(policy: &Policy, now: u64) -> Authorization {
    a_with(policy, Key::Shared(key(0)), Some(who("b", OTHER)), now)
}

#[test]
fn only_a_shared_key_crosses_jobs_or_users() {
    let policy = two_jobs_with_a_key();
    let elsewhere = Identity { node: "m".parse().unwrap(), ..who("a", OWNER) };
    for key in [Key::Default, Key::new(b"chosen").unwrap()] {
        assert_eq!(a_with(&policy, key, Some(elsewhere.clone()), 0), Ok(at(GRANTED)));
        assert_eq!(a_with(&policy, key, Some(elsewhere.clone()), GRANTED), Err(GrantExpired));
        for stranger in [who("b", OTHER), who("b", OWNER), who("a", OTHER)] {
            assert_eq!(a_with(&policy, key, Some(stranger), 0), Err(OtherJob));
        }
    }
    // A peer of our own job needs no record.
    assert_eq!(a_with(&policy, Key::Shared(key(0)), Some(elsewhere), 0), Ok(at(500)));
}

#[test]
fn both_jobs_must_be_covered_by_name_or_by_user() {
    let mut policy = two_jobs_with_a_key();
    let (shared, c) = (Key::Shared(key(0)), who("c", OTHER));
    policy.renew_run(&c, RUN, at(900), at(0)).unwrap();
    assert_eq!(a_with(&policy, Key::Shared(key(1)), None, 0), Err(NotListed));
    assert_eq!(a_with(&policy, shared, Some(c.clone()), 0), Err(NotListed));
    assert_eq!(
        policy.authorize((&c, at(9)), &shared, Some(&who("b", OTHER)), at(0)),
        Err(NotListed)
    );
    // Owning a key is not being on its list.
    assert_eq!(policy.listed_until(&key(0), &who("d", OWNER), at(0)), Err(NotListed));
    allow(&mut policy, Member::Uid(OTHER), None);
    assert_eq!(a_with(&policy, shared, Some(c), 0), Ok(at(500)));
}

#[test]
fn a_lease_ends_with_the_earliest_thing_behind_it() {
    let mut policy = two_jobs_with_a_key();
    let (a, b) = (who("a", OWNER), who("b", OTHER));
    assert_eq!(policy.authorize((&a, at(7)), &Key::Shared(key(0)), Some(&b), at(0)), Ok(at(7)));
    assert_eq!((a_with_b(&policy, 499), a_with_b(&policy, 500)), (Ok(at(500)), Err(KeyExpired)));
    for (member, until) in [("a", 400), ("b", 300)] {
        allow(&mut policy, job(member), Some(until));
        assert_eq!(a_with_b(&policy, until - 1), Ok(at(until)));
        assert_eq!(a_with_b(&policy, until), Err(KeyExpired));
    }
    // Of two ACL entries that cover a job, the later counts.
    allow(&mut policy, Member::Uid(OTHER), Some(350));
    assert_eq!(a_with_b(&policy, 320), Ok(at(350)));
}

#[test]
fn another_job_is_live_until_its_last_grant_expires() {
    let (mut policy, b) = (two_jobs_with_a_key(), who("b", OTHER));
    policy.runs.clear();
    assert_eq!(a_with_b(&policy, 0), Err(GrantExpired));
    policy.renew_run(&b, RUN, at(60), at(0)).unwrap();
    assert_eq!((a_with_b(&policy, 59), a_with_b(&policy, 60)), (Ok(at(60)), Err(GrantExpired)));
    policy.renew_run(&b, RUN, at(90), at(30)).unwrap();
    policy.end_run(&b, RUN);
    assert_eq!((a_with_b(&policy, 89), a_with_b(&policy, 90)), (Ok(at(90)), Err(JobEnded)));
    assert_eq!(policy.running(at(30)).count(), 0);
}

#[test]
fn a_run_is_not_kept_live_by_the_grant_of_one_that_has_ended() {
    let (mut policy, b) = (two_jobs_with_a_key(), who("b", OTHER));
    policy.end_run(&b, RUN);
    assert_eq!(a_with_b(&policy, 10), Ok(at(500)));
    let before = policy.clone();
    policy.renew_run(&b, 1, at(12), at(10)).unwrap();
    assert_eq!((a_with_b(&policy, 11), a_with_b(&policy, 12)), (Ok(at(12)), Err(GrantExpired)));
    assert!(policy.shortens(&before, &who("a", OWNER), at(10)));
}

#[test]
fn runs_that_come_and_go_take_nothing_from_a_live_one() {
    let (mut policy, b) = (two_jobs_with_a_key(), who("b", OTHER));
    for id in [1, 2] {
        let before = policy.clone();
        assert!(!policy.has_run(&b, id, at(12)));
        policy.renew_run(&b, id, at(12), at(10)).unwrap();
        assert!(policy.has_run(&b, id, at(12)) && policy.running(at(10)).eq([&b]));
        policy.end_run(&b, id);
        assert!(policy.has_run(&b, RUN, at(900)) && policy.running(at(10)).eq([&b]));
        assert_eq!(a_with_b(&policy, 20), Ok(at(500)));
        assert!(!policy.shortens(&before, &who("a", OWNER), at(10)));
    }
}

#[test]
fn a_job_changes_only_a_key_that_it_made_and_is_not_denied() {
    let (mut policy, maker) = (two_jobs_with_a_key(), in_job("a", OWNER));
    policy.create(&maker, key(1), secs(500), at(0)).unwrap();
    for member in [job("a"), job("b")] {
        policy.allow(&maker, &key(1), member, None, at(0)).unwrap();
    }
    let tries = |policy: &Policy, by: &Requester, number| {
        [
            policy.clone().allow(by, &key(number), job("a"), None, at(0)).err(),
            policy.clone().deny_member(by, &key(number), job("b"), at(0)).err(),
            policy.clone().revoke(by, &key(number), at(0)).err(),
        ]
    };
    let refused = [const { Some(KeyError::NoSuchKey) }; 3];
    for by in [&maker, &user(OWNER)] {
        assert_eq!(tries(&policy, by, 1), [None, None, None]);
    }
    for (by, number) in [(&maker, 0), (&in_job("b", OWNER), 1), (&in_job("a", OTHER), 1)] {
        assert_eq!(tries(&policy, by, number), refused, "{by:?}");
    }
    for member in [job("a"), Member::Uid(OWNER)] {
        let mut policy = policy.clone();
        policy.deny_member(&user(OWNER), &key(1), member, at(0)).unwrap();
        assert_eq!(tries(&policy, &maker, 1), refused);
    }
}

#[test]
fn a_denial_beats_every_other_entry_until_that_member_is_allowed_again() {
    for (member, other) in [(job("b"), Member::Uid(OTHER)), (Member::Uid(OTHER), job("b"))] {
        let mut policy = two_jobs_with_a_key();
        deny_member(&mut policy, member.clone());
        allow(&mut policy, other, None);
        assert_eq!(a_with_b(&policy, 0), Err(KeyRevoked));
        assert_eq!(a_with(&policy, Key::Shared(key(0)), None, 0), Ok(at(500)));
        allow(&mut policy, member, None);
        assert_eq!(a_with_b(&policy, 0), Ok(at(500)));
    }
}

#[test]
fn a_revoked_job_loses_every_key_until_both_its_time_and_the_job_are_over() {
    let mut policy = two_jobs_with_a_key();
    revoke_job(&mut policy, "b", OWNER);
    assert_eq!(a_with_b(&policy, 0), Ok(at(500)), "that is another user's job of the same name");
    revoke_job(&mut policy, "b", OTHER);
    policy.revoke_job(OTHER, "b".parse().unwrap(), secs(1), at(0)).unwrap();
    policy.prune(at(200));
    assert_eq!(a_with_b(&policy, 200), Err(JobRevoked), "the job is still running");
    policy.end_run(&who("b", OTHER), RUN);
    assert_eq!((a_with_b(&policy, 99), a_with_b(&policy, 100)), (Err(JobRevoked), Ok(at(500))));
    assert_eq!(a_with(&policy, Key::Default, None, 0), Ok(at(GRANTED)));
    revoke_job(&mut policy, "a", OWNER);
    assert_eq!(a_with(&policy, Key::Default, None, 0), Err(JobRevoked));
}

#[test]
fn what_has_ended_gives_its_reason_for_a_day_and_then_takes_no_room() {
    let (expired, mut revoked) = (two_jobs_with_a_key(), two_jobs_with_a_key());
    revoked.revoke(&user(OWNER), &key(0), at(500) - secs(1)).unwrap();
    revoke_job(&mut revoked, "x", OWNER);
    for (mut policy, reason) in [(expired, KeyExpired), (revoked, KeyRevoked)] {
        policy.prune(at(DAY));
        assert_eq!(a_with_b(&policy, DAY), Err(reason));
        policy.prune(at(DAY + 900));
        assert_eq!(policy, Policy::default());
    }
}

#[test]
fn only_its_owner_sees_or_changes_a_live_key() {
    let mut policy = two_jobs_with_a_key();
    for (uid, now) in [(OTHER, at(0)), (OWNER, at(500))] {
        assert_eq!(policy.next_key(uid, None, now), None);
        assert_eq!(
            policy.allow(&user(uid), &key(0), job("c"), None, now),
            Err(KeyError::NoSuchKey)
        );
        assert_eq!(
            policy.deny_member(&user(uid), &key(0), job("a"), now),
            Err(KeyError::NoSuchKey)
        );
        assert_eq!(policy.revoke(&user(uid), &key(0), now), Err(KeyError::NoSuchKey));
    }
    for absent in [job("c"), Member::Uid(7)] {
        assert_eq!(
            policy.deny_member(&user(OWNER), &key(0), absent, at(0)),
            Err(KeyError::NoSuchMember)
        );
    }
    assert_eq!(policy, two_jobs_with_a_key());

    deny_member(&mut policy, job("a"));
    policy.create(&user(OWNER), key(1), secs(1), at(0)).unwrap();
    let next = |after| policy.next_key(OWNER, after, at(0)).map(|key| (key.key, key.members));
    assert_eq!(next(None), Some((key(0), vec![(job("b"), at(500))])));
    assert_eq!((next(Some(key(0))), next(Some(key(1)))), (Some((key(1), vec![])), None));
}

#[test]
fn a_lifetime_is_a_second_to_366_days() {
    let moment = Duration::from_nanos(1);
    for (lifetime, valid) in [
        (secs(1) - moment, false),
        (secs(1), true),
        (MAX_LIFETIME, true),
        (MAX_LIFETIME + moment, false),
        (Duration::MAX, false),
    ] {
        let mut policy = two_jobs_with_a_key();
        for result in [
            policy.create(&user(OWNER), key(1), lifetime, at(0)),
            policy.allow(&user(OWNER), &key(0), job("c"), Some(lifetime), at(0)),
            policy.revoke_job(OWNER, "c".parse().unwrap(), lifetime, at(0)),
        ] {
            assert_eq!(result.err(), (!valid).then_some(KeyError::Lifetime), "{lifetime:?}");
        }
    }
}

#[test]
fn only_a_change_that_can_shorten_a_lease_counts_as_one() {
    type PolicyChange = fn(&mut Policy);
    let changes: [(PolicyChange, bool); 13] = [
        (|policy| policy.revoke(&user(OWNER), &key(0), at(0)).unwrap(), true),
        (|policy| deny_member(policy, job("b")), true),
        (|policy| deny_member(policy, Member::Uid(OTHER)), true),
        (|policy| allow(policy, job("b"), Some(499)), true),
        (|policy| revoke_job(policy, "a", OWNER), true),
        (|policy| revoke_job(policy, "b", OTHER), true),
        (|policy| policy.runs.clear(), true),
        (|policy| *policy = Policy::default(), true),
        (|policy| allow(policy, job("b"), None), false),
        (|policy| allow(policy, job("c"), Some(1)), false),
        (|policy| policy.create(&user(OWNER), key(1), secs(1), at(0)).map(drop).unwrap(), false),
        (|policy| policy.renew_run(&who("b", OTHER), RUN, at(999), at(0)).unwrap(), false),
        (|policy| policy.end_run(&who("b", OTHER), RUN), false),
    ];
    for (number, (change, shortens)) in changes.into_iter().enumerate() {
        let mut policy = two_jobs_with_a_key();
        change(&mut policy);
        assert_eq!(a_with_b(&policy, 0) != Ok(at(500)), shortens, "change {number}");
        assert_eq!(
            policy.shortens(&two_jobs_with_a_key(), &who("a", OWNER), at(0)),
            shortens,
            "change {number}"
        );
        assert!(
            !policy.shortens(&two_jobs_with_a_key(), &who("bystander", OWNER), at(0)),
            "change {number}"
        );
    }
}

#[test]
fn every_limit_holds_and_the_fullest_policy_can_be_stored() {
    let (mut policy, now) = (Policy::default(), at(0) + Duration::from_nanos(999_999_999));
    let name = |number: usize| format!("{number:048}");
    let mut create = |number| {
        policy.create(&in_job(&name(0), u32::MAX), key(number), MAX_LIFETIME, now)?;
        if number >= MAX_KEYS { policy.revoke(&user(u32::MAX), &key(number), now) } else { Ok(()) }
    };
    (0..3 * MAX_KEYS).rev().try_for_each(&mut create).unwrap();
    assert_eq!(create(9999), Err(KeyError::Full));
    policy.prune(now);
    assert_eq!(policy.keys.len(), 2 * MAX_KEYS);

    // The first of each list is a user, so that any job can be denied.
    let member = |number| if number == 0 { Member::Uid(u32::MAX) } else { job(&name(number)) };
    let mut allow =
        |list, number| policy.allow(&user(u32::MAX), &key(list), member(number), None, now);
    for acl_entry in 0..MAX_ACL_ENTRIES {
        allow(acl_entry / MAX_MEMBERS, acl_entry % MAX_MEMBERS).unwrap();
        if acl_entry == MAX_MEMBERS {
            assert_eq!(allow(0, MAX_MEMBERS), Err(KeyError::Full));
        }
    }
    assert_eq!(allow(MAX_KEYS - 1, 0), Err(KeyError::Full));
    allow(0, 1).unwrap();
    let mut deny_member =
        |number| policy.deny_member(&user(u32::MAX), &key(0), member(number), now);
    (MAX_MEMBERS..MAX_MEMBERS + MAX_ACL_ENTRIES).try_for_each(&mut deny_member).unwrap();
    assert_eq!((deny_member(99_999), deny_member(1)), (Err(KeyError::Full), Ok(())));

    let mut revoke = |n| policy.revoke_job(u32::MAX, name(n).parse().unwrap(), secs(9), now).err();
    assert_eq!((0..=MAX_REVOKED).position(|number| revoke(number).is_some()), Some(MAX_REVOKED));
    let run = |n| Identity { node: "n".repeat(64).parse().unwrap(), ..who(&name(n), u32::MAX) };
    (0..MAX_RUNS)
        .try_for_each(|number| policy.renew_run(&run(number), RUN, now + secs(9), now))
        .unwrap();
    assert_eq!(policy.renew_run(&run(MAX_RUNS), RUN, at(9), now), Err(TooManyRuns));
    policy.end_run(&run(5), RUN);
    policy.renew_run(&run(MAX_RUNS), RUN, at(9), now).unwrap();
    assert_eq!(policy.running(now).count(), policy.runs.len());

    let listing = policy.next_key(u32::MAX, Some(key(0)), now).unwrap();
    assert!(authkey_proto::rpc::encode(&listing).len() < authkey_proto::rpc::MAX_LEN - 16);
    assert!(Policy::from_bytes(&policy.to_bytes().unwrap()).unwrap() == policy);
}

#[test]
fn no_damaged_byte_or_lost_end_goes_unnoticed() {
    let bytes = two_jobs_with_a_key().to_bytes().unwrap();
    assert_eq!(Policy::from_bytes(&bytes), Ok(two_jobs_with_a_key()));
    for at in 0..bytes.len() {
        let mut damaged = bytes.clone();
        damaged[at] ^= 1;
        assert!(Policy::from_bytes(&damaged).is_err() && Policy::from_bytes(&bytes[..at]).is_err());
    }
}
