//! Which method two ends use.

mod minimum;
mod tampering;

use authkey_audit::Event;
use authkey_proto::{DenyReason, Method};

use crate::support::*;

const NONE_WARNING: &str = "anyone can connect without proof";

/// Processes that have both a job's agent and a key file, and differ in what they list.
struct Members {
    _agent: Impostor,
    job: Job,
    site: Site,
}

impl Members {
    fn new() -> Self {
        let site = Site::new();
        let (agent, job) = Impostor::new(&site, "tpm");
        Self { _agent: agent, job: job.env("FI_AUTHKEY_KEY_FILE", site.key_file("k")), site }
    }

    fn listing(&self, methods: &str) -> Job {
        self.job.clone().env("FI_AUTHKEY_METHODS", methods)
    }

    /// The method of each `allow` record after the first `since`.
    fn allowed(&self, since: usize) -> Vec<Method> {
        let allowed = self.job.records(Event::Allow);
        allowed[since..].iter().map(|record| record.method.unwrap()).collect()
    }

    /// Sends a message, and gives the method that both ends audited for it.
    #[track_caller]
    fn method_between(&self, sender: &mut Peer, target: &mut Peer) -> Method {
        let before = self.allowed(0).len();
        sender.send(target.address, "through").is("ok");
        assert_eq!(target.receive(), b"through");
        match self.allowed(before)[..] {
            [ours, theirs] if ours == theirs => ours,
            ref other => panic!("audited as {other:?}"),
        }
    }
}

#[test]
fn the_strongest_common_method_wins_or_the_denial_names_both_lists() {
    const LISTS: [&str; 7] =
        ["tpm", "key", "none", "tpm,key", "tpm,none", "key,none", "tpm,key,none"];
    let members = Members::new();
    // The order within a list decides nothing.
    let backwards = |list: &str| list.rsplit(',').collect::<Vec<_>>().join(", ");
    let mut targets = LISTS.map(|list| members.listing(&backwards(list)).peer(Stack::MSG));
    for ours in LISTS {
        let mut sender = members.listing(ours).peer(Stack::MSG);
        for (theirs, target) in LISTS.iter().zip(&mut targets) {
            if let Some(common) = ours.split(',').find(|method| theirs.contains(method)) {
                let used = members.method_between(&mut sender, target);
                assert_eq!(used.name(), common, "{ours} to {theirs}");
                continue;
            }
            let (requests, denials) =
                (target.ask("status")["requests"].to_owned(), members.job.records(Event::Deny));
            assert_eq!(&sender.send(target.address, "x").is("failed")["errno"], EACCES);
            assert_eq!(target.ask("status")["requests"], requests);
            let lists = format!("(ours [{ours}], the peer's [{theirs}])");
            assert!(sender.stderr().contains(&lists), "{}", sender.stderr());
            let audited: Vec<_> = members.job.records(Event::Deny)[denials.len()..]
                .iter()
                .map(|record| (record.reason.unwrap(), record.by_peer.unwrap()))
                .collect();
            assert_eq!(audited, [false, true].map(|by_peer| (DenyReason::NoCommonMethod, by_peer)));
        }
        assert_eq!(sender.finish().contains(NONE_WARNING), ours.contains("none"));
    }
}

#[test]
fn every_stack_negotiates() {
    let members = Members::new();
    each_stack(|stack| {
        let mut sender = members.listing("tpm,key").peer(stack);
        let mut open = members.listing("none").peer(stack);
        assert_eq!(&sender.send(open.address, "x").is("failed")["errno"], EACCES);
        open.assert_untouched();
        assert!(sender.stderr().contains("(ours [tpm,key], the peer's [none])"));
        let mut target = members.listing("key,none").peer(stack);
        assert_eq!(members.method_between(&mut sender, &mut target), Method::Key);
        let mut lax = members.listing("key,none").peer(stack);
        assert_eq!(members.method_between(&mut lax, &mut open), Method::None);
    });
}

#[test]
fn a_method_that_fails_is_not_followed_by_a_weaker_one() {
    let members = Members::new();
    let other_key = |methods| {
        members.listing(methods).env("FI_AUTHKEY_KEY_FILE", members.site.key_file("other"))
    };
    let mut target = members.listing("key,none").peer(Stack::MSG);
    let sent = other_key("key,none").peer(Stack::MSG).send(target.address, "x");
    assert_eq!(&sent.is("failed")["errno"], EACCES);
    members.job.await_denial(DenyReason::BadProof);
    target.assert_untouched();
    let mut sender = other_key("none").peer(Stack::MSG);
    assert_eq!(members.method_between(&mut sender, &mut target), Method::None);
}
