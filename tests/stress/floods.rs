//! Strangers in their thousands, at one listener of ours. What it holds for them is bounded, and a
//! member gets in meanwhile. How long the member took is printed, not judged.

use std::cell::Cell;
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};
use std::{fs, thread};

use authkey_audit::Event;
use authkey_io::{AgentClient, host};
use authkey_proto::fragments::Fragments;
use authkey_proto::rpc::{Request, Response};
use authkey_proto::wire::{Knock, Message, NO_SESSION_ID};
use authkey_proto::{Attempt, Key, Method, Nonce, Role};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::support::raw::{HEADER_LEN, header, knock, reply, send, send_on};
use crate::support::*;

/// How many handshakes a listener remembers, and how many its agent remembers for it.
const MAX_LISTENER_HANDSHAKES: usize = 256;
const MAX_AGENT_HANDSHAKES: usize = 128;
const ANOTHER_HOST: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 77);

/// A listener under `authkey run`, whose child is its agent.
struct Target {
    site: Site,
    job: Job,
    stack: Stack,
    listener: Peer,
}

#[derive(Clone, Copy, Debug)]
struct Usage {
    kib: i64,
    descriptors: i64,
}

impl Target {
    fn new(stack: Stack) -> Self {
        let limit = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
        let site = Site::new();
        let job = site.member("tpm").through(["prlimit", "--nofile=2048"]);
        let listener = job.peer(stack);
        // rxm fills its pools at the first connection, which is no growth for the strangers.
        if stack.kind == "rdm" {
            let read = format!("read {} {} 1 60000", listener.address, listener.region);
            site.member("tpm").peer(stack).ask(&read).is("ok");
        }
        Self { listener, site, job, stack }
    }

    /// What the agent and the listener hold, together.
    fn usage(&self) -> Usage {
        let agent = self.listener.pid().to_string();
        let mut total = Usage { kib: 0, descriptors: 0 };
        let mut found = Vec::new();
        for process in fs::read_dir("/proc").unwrap().map(|entry| entry.unwrap().path()) {
            let status = fs::read_to_string(process.join("status")).unwrap_or_default();
            let field = |name| {
                status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next())
            };
            if [field("Pid:"), field("PPid:")].contains(&Some(&agent)) {
                total.kib += field("RssAnon:").map_or(0, |kib| kib.parse().unwrap());
                total.descriptors += fs::read_dir(process.join("fd")).unwrap().count() as i64;
                found.extend(field("Name:").map(str::to_owned));
            }
        }
        assert!(found.iter().any(|name| name == "peer"), "{found:?}");
        total
    }

    fn growth(&self, before: Usage) -> Usage {
        let now = self.usage();
        Usage { kib: now.kib - before.kib, descriptors: now.descriptors - before.descriptors }
    }

    /// Runs `stranger` `count` times. When `count / 2` have run, a member with no session connects.
    /// Then at most `max_kib` more memory may be held. Gives what the strangers returned.
    fn flood<T: Send>(
        &mut self,
        what: &str,
        count: usize,
        max_kib: i64,
        stranger: impl Fn(SocketAddr, usize) -> T + Sync,
    ) -> Vec<T> {
        let mut member = self.site.member("tpm").peer(self.stack);
        let (to, before, done) = (self.listener.address, self.usage(), AtomicUsize::new(0));
        let (results, took) = thread::scope(|scope| {
            let next = |_| stranger(to, done.fetch_add(1, Ordering::Relaxed));
            let strangers = scope.spawn(move || (0..count).map(next).collect::<Vec<_>>());
            while done.load(Ordering::Relaxed) < count / 2 && !strangers.is_finished() {
                thread::sleep(Duration::from_millis(1));
            }
            self.listener.assert_untouched();
            let start = Instant::now();
            member.send(to, "member").is("ok");
            let took = start.elapsed().as_millis();
            (strangers.join().unwrap(), took)
        });
        assert_eq!(self.listener.receive(), b"member");
        let growth = self.growth(before);
        println!("{}, {count} {what}: a member took {took} ms; grew by {growth:?}", self.stack);
        assert!(growth.kib < max_kib, "{growth:?}");
        results
    }

    /// Waits until no more descriptors are open than `before`, but for the member's own.
    fn await_release(&self, before: Usage) {
        // The member's connection also starts the lease monitor, which has two connections to the
        // agent. Both ends of those are counted.
        const FOR_MEMBER: i64 = 9;
        eventually("the sockets are closed", || self.growth(before).descriptors <= FOR_MEMBER);
    }
}

fn each_library(test: impl Fn(Target) + Sync) {
    // A listener of either type runs the same handshake code.
    let stacks = [Stack::MSG, Stack { library: Library::V2_6, kind: "rdm" }];
    at_once(stacks, |stack| test(Target::new(stack)));
}

thread_local! {
    /// Where this thread's requests come from.
    static SOURCE: Cell<Ipv4Addr> = const { Cell::new(Ipv4Addr::LOCALHOST) };
}

/// Makes a connection request with `data`, and gives the data that it is rejected with.
fn request(to: SocketAddr, data: &[u8]) -> Vec<u8> {
    let socket =
        net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None)
            .unwrap();
    if SOURCE.get() != Ipv4Addr::LOCALHOST {
        net::bind(&socket, &SocketAddr::from((SOURCE.get(), 0))).unwrap();
    }
    net::connect(&socket, &to).unwrap();
    reply(send_on(socket.into(), &[&header(data.len() as u16), data].concat()))
        .split_off(HEADER_LEN)
}

/// Bytes that depend only on `seed`.
fn noise(seed: usize, len: usize) -> Vec<u8> {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
    let hasher = BuildHasherDefault::<DefaultHasher>::default();
    (0..len).map(|at| hasher.hash_one((seed, at)) as u8).collect()
}

#[test]
fn ten_thousand_bad_knocks() {
    each_library(|mut target| {
        let before = target.usage();
        target.flood("bad knocks", 10_000, 4 << 10, |to, n| {
            let good = &knock(4)[HEADER_LEN..];
            let data = match n % 4 {
                // An unknown session, a version to come, half a knock, and an unknown ticket.
                0 => [&good[..4], &noise(n, 48)].concat(),
                1 => [&[0xa1, 9], &good[2..]].concat(),
                2 => good[..1 + n % 50].to_vec(),
                _ => [&[0xa6][..], &noise(n, 30)].concat(),
            };
            let answer = request(to, &data);
            match Message::decode(&answer) {
                Ok(Message::NoSession) if n % 4 == 0 => {}
                Ok(Message::Denied(_)) if n % 4 != 0 => {}
                other => panic!("{other:?} for {data:x?}"),
            }
        });
        target.await_release(before);
        // The agent writes its last count of denials as it ends.
        target.listener.finish();
        let denials = target.job.records(Event::Deny);
        assert_eq!(denials.iter().map(|record| record.count).sum::<u64>(), 7_500);
        assert!(denials.len() < 300, "{}", denials.len());
    });
}

#[test]
fn raw_garbage() {
    each_library(|mut target| {
        let before = target.usage();
        target.flood("sockets of garbage", 2_000, 4 << 10, |to, n| {
            let len = n / 4 % 257;
            let bytes = match n % 4 {
                0 => noise(n, len),
                1 => [header(len as u16), noise(n, len)].concat(),
                // Each type of our messages, and a length that lies.
                2 => {
                    [header(len as u16 + 1), vec![0xa1 + (len % 10) as u8], noise(n, len)].concat()
                }
                _ => [header(n as u16 * 31), noise(n, len)].concat(),
            };
            send(to, &bytes);
        });
        target.await_release(before);
        target.listener.finish();
    });
}

/// A handshake that a stranger has taken as far as the listening agent's first flight.
struct Stalled(Nonce);

impl Stalled {
    fn knock(to: SocketAddr) -> Self {
        let nonce = host::random().unwrap();
        let knock = Knock {
            offered: Method::Tpm.into(),
            method: Method::Tpm,
            session: NO_SESSION_ID,
            nonce,
            mac: [0; 16],
        };
        assert_eq!(request(to, &Message::Knock(knock).encode()), Message::NoSession.encode());
        Self(nonce)
    }

    fn start(to: SocketAddr, hello: &[u8]) -> Self {
        let stalled = Self::knock(to);
        let answer = stalled.exchange(to, hello).unwrap();
        assert!(matches!(Message::decode(&answer), Ok(Message::Flight(_))), "{answer:x?}");
        stalled
    }

    /// Sends a flight. Gives the answer, which is empty if the agent has forgotten the handshake,
    /// or nothing if the listener has.
    fn exchange(&self, to: SocketAddr, flight: &[u8]) -> Option<Vec<u8>> {
        let mut pieces = Fragments::new(self.0);
        pieces.queue(Message::Flight(flight).encode());
        loop {
            let answer = request(to, &pieces.next_fragment());
            let Ok(Message::Fragment(piece)) = Message::decode(&answer) else { return None };
            if piece.bytes.is_empty() && !pieces.has_more() {
                return Some(Vec::new());
            }
            if let Some(whole) = pieces.receive(piece).unwrap() {
                return Some(whole);
            }
        }
    }
}

/// A caller's first flight, which anyone can make.
fn client_hello(listener: SocketAddr) -> Vec<u8> {
    let site = Site::elsewhere();
    let (agent, _) = site.agent();
    let attempt = Attempt {
        role: Role::Caller,
        caller: listener,
        listener,
        key: Key::Default,
        method: Some(Method::Tpm),
        nonce: Some([1; 16]),
    };
    let start = Request::StartHandshake(0, attempt, Vec::new());
    match AgentClient::connect(agent.socket()).unwrap().call(&start).unwrap() {
        Response::Flight(hello) => hello,
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_thousand_stalled_handshakes() {
    each_library(|mut target| {
        let (to, before) = (target.listener.address, target.usage());
        let hello = client_hello(to);
        let stalled =
            target.flood("stalled handshakes", 1_000, 8 << 10, |to, _| Stalled::start(to, &hello));
        target.await_release(before);

        // Newest first, since the listener also forgets by age.
        let answers: Vec<_> =
            stalled.iter().rev().map(|stalled| stalled.exchange(to, b"nonsense")).collect();
        let at_listener = answers.iter().flatten();
        let at_agent = at_listener.clone().filter(|answer| !answer.is_empty()).count();
        assert!((1..=MAX_LISTENER_HANDSHAKES).contains(&at_listener.count()));
        assert!((1..=MAX_AGENT_HANDSHAKES).contains(&at_agent), "{at_agent}");
        target.listener.finish();
    });
}

#[test]
fn a_handshake_outlasts_knocks_from_its_address_and_handshakes_from_another() {
    each_library(|target| {
        let to = target.listener.address;
        let hello = client_hello(to);
        let is_held = |stalled: &Stalled| {
            stalled.exchange(to, b"nonsense").is_some_and(|answer| !answer.is_empty())
        };

        let early = Stalled::start(to, &hello);
        for _ in 0..=MAX_LISTENER_HANDSHAKES {
            Stalled::knock(to);
        }
        assert!(is_held(&early), "knocks pushed it out");

        let early = Stalled::start(to, &hello);
        SOURCE.set(ANOTHER_HOST);
        let flood: Vec<_> =
            (0..=MAX_LISTENER_HANDSHAKES).map(|_| Stalled::start(to, &hello)).collect();
        assert!(!is_held(&flood[0]), "the places were never full");
        SOURCE.set(Ipv4Addr::LOCALHOST);
        assert!(is_held(&early), "another address pushed it out");
        target.listener.finish();
    });
}

/// Has 64 strangers run `stranger` without pause until a member with no session has got through.
fn flood_until_member_connects(
    target: &mut Target,
    what: &str,
    stranger: impl Fn(SocketAddr) + Sync,
) {
    const MAX_REQUESTS: usize = 200_000;
    let mut member = target.site.member("tpm").peer(target.stack);
    let (to, begun, is_over) =
        (target.listener.address, AtomicUsize::new(0), AtomicBool::new(false));
    let (answer, took) = thread::scope(|scope| {
        for _ in 0..64 {
            scope.spawn(|| {
                while !is_over.load(Ordering::Relaxed)
                    && begun.fetch_add(1, Ordering::Relaxed) < MAX_REQUESTS
                {
                    stranger(to);
                }
            });
        }
        eventually("every place is taken", || {
            begun.load(Ordering::Relaxed) > 2 * MAX_LISTENER_HANDSHAKES
        });
        let start = Instant::now();
        let answer = member.send(to, "member");
        is_over.store(true, Ordering::Relaxed);
        (answer, start.elapsed().as_millis())
    });
    answer.is("ok");
    assert!(
        begun.into_inner() < MAX_REQUESTS,
        "the member got through only when the flood had ended"
    );
    assert_eq!(target.listener.receive(), b"member");
    println!("{}, endless {what}: a member took {took} ms", target.stack);
}

#[test]
fn endless_knocks_from_the_members_own_address() {
    each_library(|mut target| {
        flood_until_member_connects(&mut target, "knocks", |to| {
            assert_eq!(request(to, &knock(4)[HEADER_LEN..]), Message::NoSession.encode());
        });
        target.listener.finish();
    });
}

#[test]
fn endless_handshakes_from_another_address() {
    each_library(|mut target| {
        let hello = client_hello(target.listener.address);
        flood_until_member_connects(&mut target, "handshakes", |to| {
            SOURCE.set(ANOTHER_HOST);
            Stalled::knock(to).exchange(to, &hello);
        });
        target.listener.finish();
    });
}

#[test]
fn a_thousand_half_sent_requests() {
    each_library(|mut target| {
        let (to, before) = (target.listener.address, target.usage());
        let sockets: Vec<TcpStream> =
            target.flood("half-sent requests", 1_000, 4 << 10, |to, _| send(to, &header(52)));
        for socket in sockets {
            assert_eq!(reply(socket), b"");
        }
        target.await_release(before);
        assert_eq!(request(to, &knock(4)[HEADER_LEN..]), Message::NoSession.encode());
        target.listener.finish();
    });
}

#[test]
fn a_thousand_silent_sockets() {
    each_library(|mut target| {
        let before = target.usage();
        let sockets = target.flood("silent sockets", 1_000, 4 << 10, |to, _| send(to, &[]));
        // This comes after them all.
        assert_eq!(
            request(target.listener.address, &knock(4)[HEADER_LEN..]),
            Message::NoSession.encode()
        );
        // A listener keeps 256 at this limit, and accepts about 64 more between two sweeps.
        let growth = target.growth(before);
        assert!(growth.descriptors < 400, "{growth:?}");
        drop(sockets);
        target.await_release(before);
        target.listener.finish();
    });
}
