//! Several callers and one listener. Every step that allows something is checked against what the
//! other end really sent.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use authkey_proto::caller::{self, ConnectParams, Connecting, KnockPlan, Knocking};
use authkey_proto::listener::{self, Listener};
use authkey_proto::*;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::faults::{Fault, fault, seeded};

/// A stranger lacks the secret, and checks nothing: it goes as far as its peer lets it.
#[derive(Clone, Copy, Debug)]
struct Process {
    is_member: bool,
    methods: Methods,
}

impl Process {
    fn secret(&self) -> Secret {
        Secret::new([if self.is_member { 1 } else { 2 }; 32])
    }
}

impl Prover for Process {
    fn methods(&self) -> Methods {
        self.methods
    }

    fn find_session(&self, _: &Attempt) -> Result<SessionId, ProverError> {
        Ok([5; 16])
    }

    fn prove(&self, statement: &Statement) -> Result<Mac, ProverError> {
        Ok(self.secret().prove(statement))
    }

    fn verify(
        &self,
        what: &Statement,
        mac: &Mac,
    ) -> Result<Option<(Identity, Lease)>, ProverError> {
        if self.is_member {
            self.secret().verify(what, mac).map_err(ProverError::Denied)?;
        }
        Ok(None)
    }

    fn denied(&self, _: &Attempt, _: Denial) {}
}

#[derive(Clone, Debug)]
enum Event {
    Connect(Process),
    /// The next message arrives.
    Deliver,
    Fault(Fault),
    /// A message that has arrived is sent again: as it was, or on some caller's path, either way.
    Replay(Index, Option<(Index, bool)>),
    Wait(Duration),
}

fn process() -> impl Strategy<Value = Process> {
    (prop::bool::weighted(0.75), select(&["key", "tpm,key"][..]))
        .prop_map(|(is_member, list)| Process { is_member, methods: list.parse().unwrap() })
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        3 => process().prop_map(Event::Connect),
        16 => Just(Event::Deliver),
        6 => fault().prop_map(Event::Fault),
        4 => any::<(Index, Option<(Index, bool)>)>().prop_map(|(at, path)| Event::Replay(at, path)),
        1 => select(&[1, 5, 600][..]).prop_map(|time| Event::Wait(Duration::from_secs(time))),
    ]
}

#[derive(Clone)]
struct Packet {
    caller: usize,
    to_listener: bool,
    bytes: Vec<u8>,
}

impl AsMut<Vec<u8>> for Packet {
    fn as_mut(&mut self) -> &mut Vec<u8> {
        &mut self.bytes
    }
}

enum State {
    Knocking(Knocking),
    Connecting(Connecting),
    Connected,
    Ended,
}

struct Caller {
    process: Process,
    state: State,
    /// Its latest message, as it left.
    sent: Vec<u8>,
}

struct Network {
    host: Process,
    listener: Listener,
    callers: Vec<Caller>,
    queue: Vec<Packet>,
    arrived: Vec<Packet>,
    /// For each reply of the listener, the message that it replied to.
    replies: HashMap<Vec<u8>, Vec<u8>>,
    /// The callers that the listener has admitted.
    admitted: HashSet<usize>,
    now: Instant,
    /// Makes nonces and tickets unique.
    serial: u128,
}

fn ends(caller: usize) -> (SocketAddr, SocketAddr) {
    (([192, 0, 2, caller as u8], 40_000).into(), ([198, 51, 100, 1], 5000).into())
}

impl Network {
    fn new(host: Process) -> Self {
        Self {
            host,
            listener: Listener::new("tcp".into(), Key::Default),
            callers: Vec::new(),
            queue: Vec::new(),
            arrived: Vec::new(),
            replies: HashMap::new(),
            admitted: HashSet::new(),
            now: Instant::now(),
            serial: 0,
        }
    }

    fn apply(&mut self, event: &Event) {
        match event {
            Event::Connect(process) => {
                self.callers.push(Caller { process: *process, state: State::Ended, sent: vec![] });
                self.knock(self.callers.len() - 1, KnockPlan::First);
            }
            Event::Deliver if !self.queue.is_empty() => {
                let packet = self.queue.remove(0);
                if packet.to_listener {
                    self.listener_receives(packet.caller, &packet.bytes);
                } else {
                    self.caller_receives(packet.caller, &packet.bytes);
                }
                self.arrived.push(packet);
            }
            Event::Replay(which, path) if !self.arrived.is_empty() => {
                let mut packet = which.get(&self.arrived).clone();
                if let Some((caller, to_listener)) = *path {
                    packet =
                        Packet { caller: caller.index(self.callers.len()), to_listener, ..packet };
                }
                self.queue.insert(0, packet);
            }
            Event::Fault(fault) => fault.strike(&mut self.queue),
            Event::Wait(time) => self.now += *time,
            Event::Deliver | Event::Replay(..) => {}
        }
    }

    fn deliver_all(&mut self) {
        while !self.queue.is_empty() {
            self.apply(&Event::Deliver);
        }
    }

    fn fresh<const N: usize>(&mut self) -> [u8; N] {
        self.serial += 1;
        self.serial.to_le_bytes()[..N].try_into().unwrap()
    }

    fn send(&mut self, caller: usize, state: State, bytes: Vec<u8>) {
        self.callers[caller].state = state;
        self.callers[caller].sent = bytes.clone();
        self.queue.push(Packet { caller, to_listener: true, bytes });
    }

    fn knock(&mut self, caller: usize, plan: KnockPlan) {
        let (source, listener) = ends(caller);
        let user_data = vec![caller as u8];
        let params =
            ConnectParams { core: "tcp".into(), source, listener, key: Key::Default, user_data };
        let process = self.callers[caller].process;
        let (state, bytes) =
            Knocking::start(&process, &params, plan, self.fresh(), self.now).unwrap();
        self.send(caller, State::Knocking(state), bytes);
    }

    /// The listener gets `data` from the address of `caller`.
    fn listener_receives(&mut self, caller: usize, data: &[u8]) {
        let Self { host, now, .. } = *self;
        let bytes = if listener::is_knock(data) {
            let ticket = self.fresh();
            let (listener::KnockReply::Last(bytes) | listener::KnockReply::Handshake(bytes, _)) =
                self.listener.on_knock(&host, ends(caller), data, ticket, now);
            bytes
        } else {
            match self.listener.on_connect(&host, ends(caller), data, now) {
                Ok((admitted, user_data)) => {
                    if host.is_member {
                        let Caller { process, sent, .. } = &self.callers[caller];
                        assert!(process.is_member, "a stranger was admitted");
                        assert_eq!((data, user_data), (&sent[..], &[caller as u8][..]));
                        let strongest = host.methods.strongest_common(process.methods);
                        assert_eq!(admitted.proved().attempt.method, strongest);
                        assert!(self.admitted.insert(caller), "a ticket admitted twice");
                    }
                    admitted.accept(&host, b"yes").unwrap().1
                }
                Err(reason) => wire::Message::Denied(reason).encode(),
            }
        };
        self.replies.insert(bytes.clone(), data.into());
        self.queue.push(Packet { caller, to_listener: false, bytes });
    }

    /// `caller` gets `data` from the listener's address.
    fn caller_receives(&mut self, caller: usize, data: &[u8]) {
        let Caller { process, state, sent } = &mut self.callers[caller];
        let is_genuine = self.host.is_member && self.replies.get(data) == Some(sent);
        let may_trust = is_genuine || !process.is_member;
        match std::mem::replace(state, State::Ended) {
            State::Knocking(knocking) => {
                match knocking.on_reply(process, ends(caller).0, data, self.now) {
                    Ok(caller::KnockOutcome::Proved(answered)) => {
                        assert!(may_trust, "a false answer was believed");
                        let (_, bytes, connecting) = answered.connect(self.now).unwrap();
                        self.send(caller, State::Connecting(connecting), bytes);
                    }
                    Ok(caller::KnockOutcome::Again(plan)) => self.knock(caller, plan),
                    Ok(caller::KnockOutcome::Handshake(_)) | Err(_) => {}
                }
            }
            State::Connecting(connecting) => {
                if let Ok(Some(_)) = connecting.on_accept(process, data) {
                    assert!(may_trust, "a false accept was believed");
                    *state = State::Connected;
                }
            }
            over => *state = over,
        }
    }

    /// Whether `process` connects if nothing more goes wrong.
    fn connects(&mut self, process: Process) -> bool {
        self.apply(&Event::Connect(process));
        self.deliver_all();
        matches!(self.callers.last().unwrap().state, State::Connected)
    }
}

proptest! {
    #![proptest_config(seeded(3000))]

    /// The checks are in [`Network::listener_receives`] and [`Network::caller_receives`].
    #[test]
    fn disturbed_knocks_authorize_only_members_and_each_once(
        host in process(),
        events in vec(event(), 1..100),
        last in process(),
    ) {
        let mut network = Network::new(host);
        for event in &events {
            network.apply(event);
        }
        network.deliver_all();
        // Whatever came before, an undisturbed call connects unless just one end is a stranger.
        prop_assert_eq!(network.connects(last), host.is_member == last.is_member);
    }
}
