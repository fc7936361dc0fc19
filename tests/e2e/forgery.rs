//! Replayed, reflected and relayed handshakes, played through a bare endpoint of the same core.

use std::net::SocketAddr;

use authkey_audit::Event;
use authkey_proto::DenyReason;
use authkey_proto::wire::Message;

use crate::support::*;

/// Runs `test` under both methods on each stack.
fn each_setting(test: impl Fn(Stack, &Impostor, &Job) + Sync) {
    let site = Site::new();
    for method in ["tpm", "key"] {
        let (impostor, members) = Impostor::new(&site, method);
        each_stack(|stack| test(stack, &impostor, &members));
    }
}

/// Connect data that the application on `stack` accepts: for rxm, what rxm itself sends.
fn acceptable_data(stack: Stack, wire: &mut Peer) -> Vec<u8> {
    if !stack.is_rdm() {
        return b"hello".to_vec();
    }
    let mut rxm = Job::bare().peer(stack);
    rxm.tell(&format!("send {} 60000 x", wire.address));
    wire.next_request().data()
}

/// Sends forged connect data, which must be refused for `reason`.
#[track_caller]
fn assert_refused(
    wire: &mut Peer,
    members: &Job,
    target: SocketAddr,
    data: &[u8],
    reason: DenyReason,
) {
    let count = || {
        members
            .records(Event::Deny)
            .iter()
            .filter(|record| record.reason == Some(reason) && record.local == Some(target))
            .count()
    };
    let before = count();
    wire.connect(target, data).is("refused");
    eventually(&format!("a denial for {reason:?}"), || count() > before);
}

#[test]
fn a_callers_messages_cannot_be_replayed_reflected_or_altered() {
    each_setting(|stack, impostor, members| {
        let (mut target, mut wire) = (members.peer(stack), Job::bare().manual_peer(stack));
        let (to, user_data) = (target.address, acceptable_data(stack, &mut wire));
        let recorded = impostor.knock(&mut wire, to, &user_data);
        let Ok(Message::Connect(_, recorded_mac, _)) = Message::decode(&recorded.connect) else {
            panic!()
        };

        // A replayed knock gets a new ticket, which neither the recorded proof nor the listener's
        // own will fit.
        for reflect in [false, true] {
            let answer = wire.knock(to, &recorded.knock);
            assert_ne!(answer, recorded.answer);
            let Ok(Message::Answer(ticket, listeners_mac)) = Message::decode(&answer) else {
                panic!("{answer:x?}")
            };
            let forged = Message::Connect(
                ticket,
                if reflect { listeners_mac } else { recorded_mac },
                &user_data,
            );
            assert_refused(&mut wire, members, to, &forged.encode(), DenyReason::BadProof);
        }

        let mut altered = impostor.knock(&mut wire, to, &user_data).connect;
        *altered.last_mut().unwrap() ^= 1;
        assert_refused(&mut wire, members, to, &altered, DenyReason::BadProof);

        let mut neighbour = members.peer(stack);
        assert_refused(
            &mut wire,
            members,
            neighbour.address,
            &recorded.connect,
            DenyReason::UnknownTicket,
        );
        neighbour.assert_untouched();
        target.assert_untouched();

        // The control: the recorded connect is good, once.
        let accept = wire.connect(to, &recorded.connect).is("connected").data();
        assert!(matches!(Message::decode(&accept), Ok(Message::Accept(..))));
        if !stack.is_rdm() {
            wire.send(to, "through").is("ok");
            assert_eq!(target.receive(), b"through");
        }
        assert_refused(&mut wire, members, to, &recorded.connect, DenyReason::UnknownTicket);
    });
}

/// Has a new member send to `wire`, while `play` answers. Gives how the send ended.
fn send_to_forger(
    stack: Stack,
    members: &Job,
    wire: &mut Peer,
    play: impl FnOnce(&mut Peer, SocketAddr),
) -> Answer {
    let mut sender = members.peer(stack);
    sender.tell(&format!("send {} 60000 secret", wire.address));
    play(wire, sender.address);
    sender.read_answer()
}

#[test]
fn a_listeners_messages_cannot_be_replayed_or_reflected() {
    each_setting(|stack, impostor, members| {
        // The forger takes the port of a member whose answer it recorded.
        let (target, mut recorder) = (members.peer(stack), Job::bare().manual_peer(stack));
        let (port, recorded) =
            (target.address.port(), impostor.knock(&mut recorder, target.address, b""));
        drop(recorder);
        target.finish();
        let mut wire = Job::bare().option("--port", port).manual_peer(stack);

        let mut assert_denied = |play: &dyn Fn(&mut Peer, SocketAddr)| {
            assert_eq!(
                &send_to_forger(stack, members, &mut wire, play).is("failed")["errno"],
                EACCES
            );
            wire.assert_no_data();
        };
        assert_denied(&|wire, _| {
            wire.next_request();
            wire.answer(&recorded.answer);
        });
        assert_denied(&|wire, _| {
            let data = wire.next_request().data();
            let Ok(Message::Knock(knock)) = Message::decode(&data) else { panic!("{data:x?}") };
            wire.answer(&Message::Answer([0; 14], knock.mac).encode());
        });
        // The sender's own listener has the key, but won't answer for another port.
        assert_denied(&|wire, sender| {
            let knock = wire.next_request().data();
            let answer = wire.knock(sender, &knock);
            assert_eq!(Message::decode(&answer), Ok(Message::Denied(DenyReason::BadProof)));
            wire.answer(&answer);
        });
        // As if the port changed hands after a genuine answer.
        assert_denied(&|wire, _| {
            let mut accept = impostor.listen(wire);
            accept[1] ^= 1;
            wire.accept(&accept);
        });

        // The control: with every proof genuine, the same bare endpoint gets the message.
        send_to_forger(stack, members, &mut wire, |wire, _| {
            let accept = impostor.listen(wire);
            wire.accept(&accept);
            assert!(wire.receive().ends_with(b"secret"));
        })
        .is("ok");
    });
}

#[test]
fn a_relay_between_two_members_gets_nothing() {
    let site = Site::new();
    each_stack(|stack| {
        for method in ["tpm", "key"] {
            let (victim, member) = (site.member(method), site.member(method));
            let (mut target, mut wire) = (victim.peer(stack), Job::bare().manual_peer(stack));
            let sent =
                send_to_forger(stack, &member, &mut wire, |wire, _| relay(wire, target.address));
            assert_eq!(&sent.is("failed")["errno"], EACCES);
            victim.await_denial(DenyReason::BadProof);
            // The relay was faithful: under `tpm` the agents' TLS got through it.
            assert_eq!(victim.records(Event::Session).len(), usize::from(method == "tpm"));
            target.assert_untouched();
            member.peer(stack).assert_reaches(&mut target);
        }
    });
}

/// Passes everything on unchanged, in both directions, until an answer is final.
fn relay(wire: &mut Peer, target: SocketAddr) {
    loop {
        let request = wire.next_request();
        let answer = wire.knock(target, &request.data());
        wire.answer(&answer);
        match Message::decode(&answer) {
            Ok(Message::NoSession) if !answers_by_reject() => {
                for to in [&target.to_string(), &request["peer"]].repeat(2) {
                    let flight = wire.receive();
                    wire.send_bytes(to, &flight);
                }
            }
            Ok(Message::NoSession | Message::Fragment(_)) => {}
            _ => return,
        }
    }
}
