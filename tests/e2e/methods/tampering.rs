//! Someone on the path, without the key, tries to talk two ends down from `tpm` to `key`.

use std::net::SocketAddr;

use authkey_audit::Event;
use authkey_io::host;
use authkey_proto::wire::{Knock, Message};
use authkey_proto::{DenyReason, Method, Methods};

use super::Members;
use crate::support::*;

const BOTH: &str = "tpm,key";

fn knock_in(data: &[u8]) -> Knock {
    let Ok(Message::Knock(knock)) = Message::decode(data) else { panic!("{data:x?}") };
    knock
}

fn without_tpm(knock: Knock) -> Vec<u8> {
    Message::Knock(Knock { offered: Method::Key.into(), method: Method::Key, ..knock }).encode()
}

fn only_key() -> Vec<u8> {
    Message::OtherMethods(Method::Key.into()).encode()
}

/// A relay that neither end can see. The listener is in a network namespace of its own, and the
/// relay has the same address in the caller's.
struct Relay {
    near: Peer,
    far: Peer,
}

impl Relay {
    fn before(members: &Members, methods: &str) -> (Self, Peer) {
        let near = Job::bare().manual_peer(Stack::MSG);
        let target = members
            .listing(methods)
            .inside([concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/isolate")])
            .option("--port", near.address.port())
            .peer(Stack::MSG);
        let pid = target.pid().to_string();
        let mut enter = vec!["nsenter", "--target", &pid, "--net"];
        if host::uid() != 0 {
            enter.extend(["--user", "--preserve-credentials"]);
        }
        (Self { near, far: Job::bare().inside(enter).manual_peer(Stack::MSG) }, target)
    }

    fn address(&self) -> SocketAddr {
        self.near.address
    }

    /// Passes on a knock as `alter` leaves it, and the listener's reply.
    fn pass_knock(&mut self, alter: impl FnOnce(Knock) -> Vec<u8>) {
        let knock = alter(knock_in(&self.near.next_request().data()));
        let reply = self.far.knock(self.address(), &knock);
        self.near.answer(&reply);
    }

    /// Answers a knock itself, as a listener without `tpm` would.
    fn deny_knowing_tpm(&mut self) {
        self.near.next_request();
        self.near.answer(&only_key());
    }

    /// Passes on the application's connection, and one message.
    fn pass_connection(&mut self) {
        let (connect, to) = (self.near.next_request().data(), self.address());
        self.near.accept(&self.far.connect(to, &connect).is("connected").data());
        self.far.send_bytes(&to.to_string(), &self.near.receive());
    }
}

#[test]
fn on_tcp_a_relay_that_strips_tpm_gets_no_connection() {
    let members = Members::new();
    let untouched = |knock| Message::Knock(knock).encode();
    let send = |relay: &mut Relay, play: &dyn Fn(&mut Relay)| {
        let (mut sender, before) = (members.listing(BOTH).peer(Stack::MSG), members.allowed(0));
        sender.tell(&format!("send {} 60000 relayed", relay.address()));
        play(relay);
        (sender.read_answer(), members.allowed(before.len()), sender.finish())
    };

    let (mut relay, mut target) = Relay::before(&members, BOTH);
    let mut assert_denied = |reason: DenyReason, play: &dyn Fn(&mut Relay)| {
        let (sent, allowed, stderr) = send(&mut relay, play);
        assert_eq!((&sent.is("failed")["errno"], allowed), (EACCES, vec![]));
        assert!(stderr.contains(reason.cause()), "{stderr}");
        target.assert_untouched();
    };
    assert_denied(DenyReason::BadProof, &|relay| relay.pass_knock(without_tpm));
    // Now the knock's proof is under the key, and only its offer is altered.
    assert_denied(DenyReason::BadProof, &|relay| {
        relay.deny_knowing_tpm();
        relay.pass_knock(without_tpm);
    });
    assert_denied(DenyReason::Malformed, &|relay| {
        relay.deny_knowing_tpm();
        relay.pass_knock(untouched);
    });
    members.job.await_denial(DenyReason::BadProof);

    // The controls: a faithful relay carries `tpm`, and `key` where the listener has no more.
    let (sent, allowed, _) = send(&mut relay, &|relay| {
        relay.pass_knock(untouched);
        relay.pass_connection();
    });
    assert_eq!((sent.word.as_str(), allowed), ("ok", vec![Method::Tpm; 2]));
    assert_eq!(target.receive(), b"relayed");

    let (mut relay, mut target) = Relay::before(&members, "key");
    let (sent, allowed, _) = send(&mut relay, &|relay| {
        relay.deny_knowing_tpm();
        relay.pass_knock(untouched);
        relay.pass_connection();
    });
    assert_eq!((sent.word.as_str(), allowed), ("ok", vec![Method::Key; 2]));
    assert_eq!(target.receive(), b"relayed");
}

/// Soft-RoCE doesn't cross namespaces, so here the listener gets its port after the forger.
#[test]
fn a_knock_with_tpm_stripped_from_its_offer_is_denied() {
    let members = Members::new();
    let mut wire = Job::bare().manual_peer(Stack::MSG);
    let address = wire.address;
    let [downgraded, honest] = [BOTH, "key"].map(|methods| {
        let mut sender = members.listing(methods).peer(Stack::MSG);
        sender.tell(&format!("send {address} 60000 x"));
        if methods == BOTH {
            wire.next_request();
            wire.answer(&only_key());
        }
        let knock = knock_in(&wire.next_request().data());
        wire.answer(&Message::Denied(DenyReason::Unknown).encode());
        sender.read_answer().is("failed");
        knock
    });
    let both: Methods = BOTH.parse().unwrap();
    assert_eq!((downgraded.offered, downgraded.method), (both, Method::Key));
    wire.finish();

    let mut target = members.listing(BOTH).option("--port", address.port()).peer(Stack::MSG);
    let mut wire = Job::bare().manual_peer(Stack::MSG);
    let reply = wire.knock(address, &Message::Knock(downgraded).encode());
    assert_eq!(Message::decode(&reply), Ok(Message::OtherMethods(both)));
    let reply = wire.knock(address, &without_tpm(downgraded));
    assert_eq!(Message::decode(&reply), Ok(Message::Denied(DenyReason::BadProof)));
    let denial = members.job.records(Event::Deny).pop().unwrap();
    assert_eq!((denial.reason, denial.local), (Some(DenyReason::BadProof), Some(address)));
    target.assert_untouched();

    // The control: the same offer is answered when it is the caller's own.
    let reply = wire.knock(address, &without_tpm(honest));
    assert!(matches!(Message::decode(&reply), Ok(Message::Answer(..))), "{reply:x?}");
}
