//! Which denials wait for a fresh read of the ledger.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, SystemTime};

use authkey_agent::embedded::PolicyStore;
use authkey_agent::{Agent, Config, PolicyCache, PolicySource};
use authkey_proto::DenyReason::*;
use authkey_proto::Role::Listener;
use authkey_proto::rpc::{Request, Response};
use authkey_proto::shared::{KeyError, KeyRequest, KeyResponse};

use crate::common::*;

/// Reads the ledger only when asked to, and counts that.
#[derive(Debug)]
struct Source {
    store: PolicyStore,
    policy_cache: PolicyCache,
    reads: AtomicUsize,
}

impl Source {
    /// How many reads there were since the last call.
    fn reads(&self) -> usize {
        self.reads.swap(0, Ordering::SeqCst)
    }

    fn poll(&self) {
        self.policy_cache.update(Arc::new(self.store.read().unwrap()), HOUR, SystemTime::now());
    }
}

impl PolicySource for Source {
    fn policy_cache(&self) -> &PolicyCache {
        &self.policy_cache
    }

    fn refresh(&self) {
        self.reads.fetch_add(1, Ordering::SeqCst);
        self.poll();
    }

    fn manage(&self, _: KeyRequest) -> Result<KeyResponse, KeyError> {
        unreachable!()
    }
}

fn start(site: &Site) -> (Agent, Rank, Arc<Source>, Arc<TestClock>) {
    let parts = site.parts("a", 1);
    let policy_cache = PolicyCache::new(parts.grant.identity().clone()).unwrap();
    let source =
        Arc::new(Source { store: PolicyStore::new(&site.home), policy_cache, reads: 0.into() });
    source.poll();
    let agent = Agent::start(Config { policy: source.clone(), ..site.config(&parts) }).unwrap();
    let rank = Rank::new(agent.socket(), parts.ip);
    (agent, rank, source, parts.clock)
}

fn knock(rank: &Rank) -> Response {
    rank.ask(Request::StartHandshake(0, rank.attempt(rank, Listener), vec![]))
}

#[test]
fn a_renewal_waits_only_for_what_may_be_late_and_a_round_of_them_only_once() {
    let site = Site::new();
    let key = site.share(&["j", "out", "revoked", "gone", "lost"]);
    site.change(KeyRequest::Revoke(key, Some(job("out"))));
    site.change(KeyRequest::RevokeJob(identity("revoked").job, HOUR));
    let (_agent, rank, source, clock) = start(&site);
    let rank = rank.using(key);
    for (peer, reason) in [("out", KeyRevoked), ("revoked", JobRevoked), ("other", NotListed)] {
        assert_eq!((rank.renew(Some(peer)), source.reads()), (Err(reason), 0));
    }
    for (peer, reads) in [("gone", 1), ("lost", 0), ("gone", 0)] {
        assert_eq!((rank.renew(Some(peer)), source.reads()), (Err(GrantExpired), reads));
    }

    site.change(KeyRequest::Allow(key, job("j"), Some(Duration::from_secs(1))));
    source.poll();
    clock.advance(GRANT_LIFETIME * 3 / 4);
    site.change(KeyRequest::Allow(key, job("j"), None));
    assert_eq!((rank.renew(None).err(), source.reads()), (None, 1));
}

#[test]
fn repeated_refusals_stop_waiting_and_delay_no_other_refresh() {
    let site = Site::new();
    let (_agent, own, source, clock) = start(&site);
    let key = site.share(&[]);
    let rank = own.using(key);
    let flood = || {
        for _ in 0..100 {
            assert_eq!(knock(&rank), NotListed.into());
        }
    };
    flood();
    assert_eq!(source.reads(), 8);
    clock.advance(Duration::from_secs(1));
    flood();
    assert_eq!(source.reads(), 8);

    site.change(KeyRequest::Allow(key, job("j"), None));
    assert!(matches!(rank.ask(Request::Use(rank.key)), Response::Lease(_)));
    let fresh = own.using(site.share(&["j"]));
    fresh.call(&fresh).unwrap();
    assert_eq!(source.reads(), 2);
}

#[test]
fn nothing_waits_for_a_key_that_has_ended_but_a_revoked_member_may_be_back() {
    let site = Site::new();
    let [ended, revoked] = [None, Some(job("j"))].map(|member| {
        let key = site.share(&["j"]);
        site.change(KeyRequest::Revoke(key, member));
        key
    });
    let (_agent, rank, source, _) = start(&site);
    for (key, reads) in [(ended, 0), (revoked, 1)] {
        assert_eq!((knock(&rank.using(key)), source.reads()), (KeyRevoked.into(), reads));
    }
    site.change(KeyRequest::Allow(revoked, job("j"), None));
    rank.call(&rank).unwrap();
    assert_eq!(source.reads(), 0);
    rank.using(revoked).call(&rank.using(revoked)).unwrap();
}
