//! A server whose clients come and go, are killed, stopped and revoked, while a member streams to it.
//!
//! `CHURN_DEPARTURES` and `TEST_SEED` choose the size and the course of the run.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, thread};

use crate::support::*;

/// rxm's pools grow by 16 MiB at a time, so this allows none of that. It does allow the 4,096 closed
/// connections that an endpoint remembers.
const MAX_HEAP_GROWTH: u64 = 2 << 20;
/// A peer's unexpected message keeps its connection until rxm is seen to use that buffer again.
const MAX_DESCRIPTOR_GROWTH: u64 = 16;

fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |text| text.parse().unwrap())
}

/// verbs runs in emulated machines.
fn slowdown() -> u64 {
    if core() == "verbs" { 40 } else { 1 }
}

fn number(answer: &Answer, field: &str) -> u64 {
    answer[field].parse().unwrap()
}

/// Runs `work`, and meanwhile takes the key from the clients and gives it back, again and again.
fn while_revoking<T>(site: &Site, key: &str, seed: u64, work: impl FnOnce() -> T) -> T {
    let (running, finished) = mpsc::channel::<()>();
    thread::scope(|scope| {
        scope.spawn(move || {
            for turn in seed.. {
                let pause = Duration::from_millis(slowdown() * (300 + turn * 7919 % 1500));
                if finished.recv_timeout(pause) != Err(RecvTimeoutError::Timeout) {
                    break;
                }
                run(&mut site.authkey(&["key", "revoke", key, "--job", "client"])).succeeded();
                thread::sleep(pause / 8);
                run(&mut site.authkey(&["key", "allow", key, "--job", "client"])).succeeded();
            }
        });
        let _running = running;
        work()
    })
}

fn churn(stack: Stack) {
    let (departures, seed) = (setting("CHURN_DEPARTURES", 200), setting("TEST_SEED", 1));
    let site = Site::new();
    let key = site.shared_key(&["server", "member", "client"]);
    let start = |job: &str, arguments: &str| {
        let arguments: Vec<_> = arguments.split(' ').collect();
        let mut job = site.sharing(job, &key).env("SLOWDOWN", slowdown().to_string());
        if arguments[0] == "clients" {
            // These are below the ports that the kernel hands out.
            job = job.option("--port", if stack.library == Library::V1_17 { 21000 } else { 21100 });
        }
        Peer::try_start(&mut job.test_program("churn", &arguments, stack)).unwrap()
    };
    let mut server = start("server", &format!("server {seed}"));
    let target = format!("{seed} {} {}", server.address, server.region);
    let mut member = start("member", &format!("member {target}"));
    let mut clients = start("client", &format!("clients {target}"));

    let began = Instant::now();
    // The departures come in rounds, each of which ends well within a command's time limit.
    let round = if core() == "verbs" { 10 } else { 50 };
    let mut depart = |count: u64| {
        let rounds = (0..count.div_ceil(round)).map(|_| clients.ask(&round.to_string()));
        while_revoking(&site, &key, seed, || rounds.last().unwrap())
    };
    depart(departures / 4);
    let early = server.ask("usage");
    let departed = depart(departures - departures / 4);
    let streamed = member.ask("stop");
    let late = server.ask("usage");
    println!("{stack}, seed {seed}, {:.0?}:\n{departed:?}\n{early:?}\n{late:?}", began.elapsed());

    assert_eq!(late["streamed"], streamed["count"]);
    assert!(number(&late, "descriptors") <= number(&early, "descriptors") + MAX_DESCRIPTOR_GROWTH);
    assert!(number(&late, "heap") <= number(&early, "heap") + MAX_HEAP_GROWTH);
    // The run has met what it is for.
    for field in ["received", "truncated", "lost", "replied", "unreplied", "streamed", "cuts"] {
        assert_ne!(number(&late, field), 0, "{field}");
    }
    assert!(number(&departed, "killed") > 0 && number(&departed, "stopped") > 0);
    for peer in [clients, server, member] {
        peer.finish();
    }
}

#[test]
fn a_server_outlives_its_clients() {
    at_once(Stack::all_rdm(), churn);
}
