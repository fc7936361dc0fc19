//! A peer that is killed at each step of the handshake, or comes back on the same address.

use std::net::SocketAddr;
use std::os::unix::process::ExitStatusExt;

use authkey_audit::Event;

use crate::lean;
use crate::support::*;

/// The steps of one end: before and after it sends its part of a knock, and of a connect.
const STEPS_IN_SESSION: usize = 4;

/// Gives `round` a peer of `job` that dies at the first step, then one that dies at the second,
/// and so on until one gets through. Gives the number that died.
fn kill_at_each_step(job: &Job, stack: Stack, mut round: impl FnMut(&mut Peer)) -> usize {
    let dying = job.clone().env("LD_PRELOAD", program("last-step.so"));
    let survives = |step: &usize| {
        let mut peer = dying.clone().env("LAST_STEP", step.to_string()).peer(stack);
        round(&mut peer);
        let status = peer.end();
        assert!(status.success() || status.signal() == Some(libc::SIGKILL), "{}", peer.stderr());
        status.success()
    };
    (1..100).find(survives).expect("the handshake has no end") - 1
}

/// Gives `sweep` the ranks of two agents, first without a session and then with the one it made.
fn with_and_without_a_session(sweep: impl Fn(&Job, &Job, Stack) -> usize + Sync) {
    at_once(Stack::all(), |stack| {
        let site = Site::new();
        let [(_ours, survivors), (_theirs, dying)] =
            [site.agent(), site.agent()].map(|(agent, ranks)| (agent, lean(ranks)));
        let deaths = [(); 2].map(|()| sweep(&survivors, &dying, stack));
        println!("{stack}: {} deaths without a session, {} with one", deaths[0], deaths[1]);
        assert!(deaths[0] > 2 * STEPS_IN_SESSION && deaths[1] >= STEPS_IN_SESSION, "{deaths:?}");
        assert_eq!(survivors.records(Event::Deny), []);
    });
}

/// One attempt, which may meet a connection that is dead.
fn try_send(from: &mut Peer, to: SocketAddr) -> bool {
    from.ask(&format!("send {to} 50 hello")).word == "ok"
}

#[test]
fn a_listener_outlives_callers_killed_at_each_step() {
    with_and_without_a_session(|survivors, dying, stack| {
        let mut listener = survivors.peer(stack);
        let deaths = kill_at_each_step(dying, stack, |caller| {
            caller.tell(&format!("send {} 30000 hello", listener.address));
        });
        assert_eq!(listener.receive(), b"hello");
        listener.finish();
        deaths
    });
}

#[test]
fn a_caller_outlives_listeners_killed_at_each_step() {
    with_and_without_a_session(|survivors, dying, stack| {
        if stack.is_rdm() {
            let mut caller = survivors.peer(stack);
            let deaths = kill_at_each_step(dying, stack, |listener| {
                eventually("the send or the listener ends", || {
                    try_send(&mut caller, listener.address) || listener.has_ended()
                });
            });
            caller.finish();
            return deaths;
        }
        // It fails unless each of its connects has exactly one outcome.
        let mut caller =
            Peer::try_start(&mut survivors.test_program("stress", &["dial"], stack)).unwrap();
        let mut outcomes = Vec::new();
        let deaths = kill_at_each_step(dying, stack, |listener| {
            outcomes.push(caller.ask(&listener.address.to_string()).word);
        });
        assert_eq!([&outcomes[0], &outcomes[deaths]], ["failed", "connected"]);
        caller.finish();
        deaths
    });
}

/// The new process has a new agent, which knows nothing of the caller's session.
#[test]
fn a_peer_restarted_on_the_same_address_is_reached_again() {
    at_once(Stack::all(), |stack| {
        let site = Site::new();
        let (_agent, ours) = site.agent();
        let (mut caller, mut port) = (ours.peer(stack), 0);
        for _ in 0..3 {
            let (_agent, theirs) = site.agent();
            let mut listener = theirs.option("--port", port).peer(stack);
            assert!(port == 0 || port == listener.address.port());
            port = listener.address.port();
            eventually("a message arrives", || {
                try_send(&mut caller, listener.address) && listener.ask("recv 50").word == "message"
            });
            listener.send(caller.address, "back").is("ok");
            assert_eq!(caller.receive(), b"back");
            listener.tell("sleep 60000");
            // Dropping a busy peer kills it.
        }
        assert_eq!(ours.records(Event::Deny), []);
        caller.finish();
    });
}
