//! The ledger's file.

use std::fs::{self, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, SystemTime};

use authkey_agent::embedded::{EmbeddedAgent, Error, KeyManager, PolicyStore};
use authkey_audit::AuditFile;
use authkey_io::host;
use authkey_policy::Policy;
use authkey_proto::DenyReason::NoLedger;
use authkey_proto::Role::Caller;
use authkey_proto::rpc::{Request, Response};
use authkey_proto::shared::{KeyError, KeyRequest, KeyResponse, Member};
use rustix::fs::{FlockOperation, MemfdFlags, SealFlags, fcntl_add_seals, flock, memfd_create};

use crate::common::*;

fn members(site: &Site) -> Option<usize> {
    let policy = PolicyStore::new(&site.home).read().unwrap();
    policy.next_key(host::uid(), None, SystemTime::now()).map(|listing| listing.members.len())
}

#[test]
fn writers_at_once_lose_nothing_and_readers_see_only_whole_files() {
    let site = Site::new();
    let key = site.share(&[]);
    thread::scope(|scope| {
        let site = &site;
        let writers = [0, 10, 20, 30].map(|first| {
            scope.spawn(move || {
                for uid in first..first + 10 {
                    site.change(KeyRequest::Allow(key, Member::Uid(uid), None));
                }
            })
        });
        let mut seen = Some(0);
        while !writers.iter().all(|writer| writer.is_finished()) {
            let now = members(site);
            assert!(now >= seen);
            seen = now;
        }
    });
    assert_eq!(members(&site), Some(40));
}

#[test]
fn a_stuck_writer_holds_up_changes_but_no_connection() {
    let site = Site::new();
    let (_agent, rank) = site.run("j");
    let create = || site.key_manager().ask(KeyRequest::Create(HOUR), SystemTime::now());
    let lock = fs::File::create(site.home.path().join("ledger.lock")).unwrap();
    flock(&lock, FlockOperation::LockExclusive).unwrap();
    rank.call(&rank).unwrap();
    assert!(matches!(create(), Err(KeyError::Unavailable(why)) if why.contains("ledger.lock")));
    drop(lock);
    create().unwrap();
}

#[test]
fn a_revocation_outwaits_other_changes_and_then_lasts_in_full() {
    let site = Site::new();
    let (key, lifetime) = (site.share(&[]), Duration::from_secs(60));
    let lock = fs::File::create(site.home.path().join("ledger.lock")).unwrap();
    flock(&lock, FlockOperation::LockExclusive).unwrap();
    let (key_manager, now) = (&site.key_manager(), SystemTime::now());
    thread::scope(|scope| {
        let revocations =
            [KeyRequest::Revoke(key, None), KeyRequest::RevokeJob(identity("a").job, lifetime)]
                .map(|request| scope.spawn(move || key_manager.ask(request, now)));
        for _ in 0..2 {
            key_manager.ask(KeyRequest::Create(HOUR), now).unwrap_err();
        }
        drop(lock);
        for revocation in revocations {
            revocation.join().unwrap().unwrap();
        }
    });
    assert_eq!(members(&site), None);
    assert!(
        key_manager.store.read().unwrap().check_unrevoked(&identity("a"), now + lifetime).is_err()
    );
}

#[test]
fn a_bad_ledger_denies_everything_and_is_never_overwritten() {
    let site = Site::new();
    let (agent, rank) = site.run("j");
    let session = rank.call(&rank).unwrap();
    let path = site.home.path().join("ledger");
    let good = fs::read(&path).unwrap();
    let newer = [b"AKLG\x02", &good[5..]].concat();
    for (bad, cause) in [
        (vec![], "not a well-formed ledger"),
        (good[..good.len() - 1].to_vec(), "not a well-formed ledger"),
        (newer, "use the release that wrote it"),
        (vec![0; Policy::MAX_LEN + 1], "longer than"),
    ] {
        let epoch = rank.renew(None).unwrap().epoch;
        fs::write(&path, &bad).unwrap();
        eventually(|| rank.renew(None) == Err(NoLedger));
        assert_eq!(rank.connect(&rank, session), denied(Caller, NoLedger));
        let Response::Keys(inside) = rank.ask(Request::Keys(KeyRequest::Create(HOUR))) else {
            panic!()
        };
        let outside = site.key_manager().ask(KeyRequest::Create(HOUR), SystemTime::now());
        let start = EmbeddedAgent::start(&site.home, site.options("k")).unwrap_err().to_string();
        for said in [inside.unwrap_err().to_string(), outside.unwrap_err().to_string(), start] {
            assert!(said.contains(cause) && said.contains("restore that file"), "{said}");
        }
        assert!(fs::read(&path).unwrap() == bad);

        fs::write(&path, &good).unwrap();
        rank.connect(&rank, session).unwrap();
        assert_ne!(rank.renew(None).unwrap().epoch, epoch);
    }
    fs::write(&path, "damaged").unwrap();
    drop(agent);
    assert_eq!(fs::read(&path).unwrap(), b"damaged");
}

#[test]
fn a_ledger_that_others_can_reach_is_refused() {
    let site = Site::new();
    site.share(&[]);
    let path = site.home.path().join("ledger");
    assert_eq!(members(&site), Some(0));
    fs::set_permissions(&path, Permissions::from_mode(0o660)).unwrap();
    assert!(matches!(PolicyStore::new(&site.home).read(), Err(Error::Exposed(_, 0o660))));
}

#[test]
fn a_ledger_that_only_seems_to_be_missing_is_not_replaced() {
    let site = Site::new();
    let path = site.home.path().join("ledger");
    // As under a stale lookup, opening finds nothing and yet the name is taken.
    symlink("elsewhere", &path).unwrap();
    let create = || site.key_manager().ask(KeyRequest::Create(HOUR), SystemTime::now());
    assert!(matches!(create(), Err(KeyError::Unavailable(why)) if why.contains("ledger")));
    assert!(path.is_symlink());
    fs::remove_file(&path).unwrap();
    create().unwrap();
}

#[test]
fn a_running_job_puts_its_record_back() {
    let site = Site::new();
    let (_agent, rank) = site.run("j");
    let running =
        || PolicyStore::new(&site.home).read().unwrap().running(SystemTime::now()).count();
    assert_eq!(running(), 1);
    fs::remove_file(site.home.path().join("ledger")).unwrap();
    eventually(|| running() == 1);
    rank.call(&rank).unwrap();
}

#[test]
fn a_full_audit_trail_stops_a_right_being_given_but_not_taken() {
    let site = Site::new();
    let key = site.share(&[]);
    let file = memfd_create("audit", MemfdFlags::ALLOW_SEALING | MemfdFlags::CLOEXEC).unwrap();
    let audit = AuditFile::open(format!("/proc/self/fd/{}", file.as_raw_fd()).as_ref()).unwrap();
    let key_manager = KeyManager { audit: Some(Arc::new(audit)), ..site.key_manager() };
    let allow = |name| key_manager.ask(KeyRequest::Allow(key, job(name), None), SystemTime::now());
    allow("a").unwrap();
    fcntl_add_seals(&file, SealFlags::GROW).unwrap();
    assert!(matches!(allow("b"), Err(KeyError::Unavailable(why)) if why.contains("audit trail")));
    assert_eq!(members(&site), Some(1));
    assert_eq!(
        key_manager.ask(KeyRequest::Revoke(key, None), SystemTime::now()),
        Ok(KeyResponse::Done)
    );
    assert_eq!(members(&site), None);
}
