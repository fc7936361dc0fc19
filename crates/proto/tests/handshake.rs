//! Both ends of the protocol against each other, with no network and no real time.

use std::cell::RefCell;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use authkey_proto::caller::{self, Answered, ConnectParams, KnockPlan, Knocking};
use authkey_proto::listener::{self, Listener, MAX_TICKETS};
use authkey_proto::wire::Message;
use authkey_proto::*;

const SECOND: Duration = Duration::from_secs(1);

/// A process whose every method has the same secret.
struct Process {
    methods: Methods,
    secret: Secret,
    denials: RefCell<Vec<DenyReason>>,
}

fn process(methods: &str) -> Process {
    Process {
        methods: methods.parse().unwrap(),
        secret: Secret::new([1; 32]),
        denials: Default::default(),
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
        Ok(self.secret.prove(statement))
    }

    fn verify(
        &self,
        statement: &Statement,
        mac: &Mac,
    ) -> Result<Option<(Identity, Lease)>, ProverError> {
        self.secret.verify(statement, mac).map(|()| None).map_err(ProverError::Denied)
    }

    fn denied(&self, _: &Attempt, denial: Denial) {
        self.denials.borrow_mut().push(denial.reason);
    }
}

fn ends() -> (SocketAddr, SocketAddr) {
    ("192.0.2.1:40000".parse().unwrap(), "192.0.2.2:5000".parse().unwrap())
}

fn params() -> ConnectParams {
    let (source, listener) = ends();
    ConnectParams {
        core: "tcp".into(),
        source,
        listener,
        key: Key::Default,
        user_data: b"hi".into(),
    }
}

fn listener() -> Listener {
    Listener::new("tcp".into(), Key::Default)
}

fn answer(
    listener: &mut Listener,
    prover: &Process,
    knock: &[u8],
    ticket: Ticket,
    now: Instant,
) -> Vec<u8> {
    let (listener::KnockReply::Last(data) | listener::KnockReply::Handshake(data, _)) =
        listener.on_knock(prover, ends(), knock, ticket, now);
    data
}

/// A knock sent at `sent`, whose answer is read at `read`.
fn answered(listener: &mut Listener, ticket: Ticket, sent: Instant, read: Instant) -> Answered {
    let prover = process("key");
    let (knocking, knock) =
        Knocking::start(&prover, &params(), KnockPlan::First, [2; 16], sent).unwrap();
    match knocking.on_reply(
        &prover,
        ends().0,
        &answer(listener, &prover, &knock, ticket, sent),
        read,
    ) {
        Ok(caller::KnockOutcome::Proved(answered)) => *answered,
        other => panic!("{other:?}"),
    }
}

/// Runs a whole handshake, passing message number `n` through `tamper(n, bytes)`. Gives the
/// messages, if both ends allowed the connection.
fn handshake(params: &ConnectParams, tamper: impl Fn(usize, &mut Vec<u8>)) -> Option<Vec<Vec<u8>>> {
    let (prover, mut listener, now, mut sent) =
        (process("key"), listener(), Instant::now(), Vec::new());
    let mut wire = |mut bytes| {
        tamper(sent.len(), &mut bytes);
        sent.push(bytes.clone());
        bytes
    };
    let (knocking, knock) =
        Knocking::start(&prover, params, KnockPlan::First, [2; 16], now).unwrap();
    let reply = wire(knock);
    let reply = wire(answer(&mut listener, &prover, &reply, [3; 14], now));
    let caller::KnockOutcome::Proved(answered) =
        knocking.on_reply(&prover, params.source, &reply, now).ok()?
    else {
        return None;
    };
    let (_, connect, connecting) = answered.connect(now).unwrap();
    let connect = wire(connect);
    let (admitted, user_data) = listener.on_connect(&prover, ends(), &connect, now).ok()?;
    assert_eq!(user_data, b"hi");
    let accept = wire(admitted.accept(&prover, b"yo").unwrap().1);
    assert_eq!(connecting.on_accept(&prover, &accept).ok()??.1, b"yo");
    Some(sent)
}

/// The example in docs/protocol.md. A second implementation of that page gave these bytes.
#[test]
fn the_bytes_are_those_of_the_specification() {
    let sent = handshake(&params(), |_, _| {}).unwrap();
    let specification = include_str!("../../../docs/protocol.md").replace(' ', "");
    for (name, bytes) in ["Knock", "Answer", "Connect", "Accept"].into_iter().zip(sent) {
        assert!(specification.contains(&format!("\n{name}{}\n", hex::encode(&bytes))), "{name}");
    }
}

#[test]
fn no_bit_or_length_of_any_message_can_change() {
    for (target, message) in handshake(&params(), |_, _| {}).unwrap().iter().enumerate() {
        let survives = |change: &dyn Fn(&mut Vec<u8>)| {
            handshake(&params(), |n, bytes| {
                if n == target {
                    change(bytes)
                }
            })
            .is_some()
        };
        for bit in 0..message.len() * 8 {
            assert!(
                !survives(&|bytes| bytes[bit / 8] ^= 1 << (bit % 8)),
                "message {target}, bit {bit}"
            );
        }
        for len in (0..message.len()).chain([message.len() + 1]) {
            assert!(!survives(&|bytes| bytes.resize(len, 0)), "message {target}, length {len}");
        }
    }
}

#[test]
fn a_proof_is_bound_to_the_core_the_key_and_both_addresses() {
    let address = |text: &str| text.parse().unwrap();
    for other in [
        ConnectParams { core: "verbs".into(), ..params() },
        ConnectParams { key: Key::new(b"k").unwrap(), ..params() },
        ConnectParams { listener: address("192.0.2.2:5001"), ..params() },
        ConnectParams { listener: address("192.0.2.3:5000"), ..params() },
        ConnectParams { source: address("192.0.2.9:40000"), ..params() },
    ] {
        assert_eq!(handshake(&other, |_, _| {}), None, "{other:?}");
    }
    assert!(
        handshake(&ConnectParams { source: address("192.0.2.1:1"), ..params() }, |_, _| {})
            .is_some()
    );
}

#[test]
fn a_ticket_works_once_and_only_from_the_knocks_ip() {
    let (prover, mut listener, now) = (process("key"), listener(), Instant::now());
    let mut connect = |ticket| answered(&mut listener, ticket, now, now).connect(now).unwrap().1;
    let (first, second) = (connect([1; 14]), connect([2; 14]));
    let mut call = |from: &str, data| {
        listener.on_connect(&prover, (from.parse().unwrap(), ends().1), data, now).err()
    };
    assert_eq!(call("192.0.2.9:1", &first), Some(DenyReason::BadProof));
    assert_eq!(call("192.0.2.1:1", &second), None);
    assert_eq!(call("192.0.2.1:1", &second), Some(DenyReason::UnknownTicket));
}

#[test]
fn tickets_are_bounded_in_age_and_number() {
    let (prover, now) = (process("key"), Instant::now());
    for (age, later_knocks, works) in
        [(599, 0, true), (600, 0, false), (0, MAX_TICKETS - 1, true), (0, MAX_TICKETS, false)]
    {
        let mut listener = listener();
        let connect = answered(&mut listener, [0xff; 14], now, now).connect(now).unwrap().1;
        for serial in 0..later_knocks as u128 {
            answered(&mut listener, serial.to_le_bytes()[..14].try_into().unwrap(), now, now);
        }
        assert_eq!(
            listener.on_connect(&prover, ends(), &connect, now + SECOND * age).is_ok(),
            works
        );
    }
}

#[test]
fn an_answer_lasts_a_second_and_less_if_it_was_read_late() {
    let (sent, ms) = (Instant::now(), Duration::from_millis);
    for (read, used, fresh) in
        [(0, 999, true), (0, 1000, false), (4500, 4999, true), (4500, 5000, false)]
    {
        let answered = answered(&mut listener(), [3; 14], sent, sent + ms(read));
        assert_eq!(answered.connect(sent + ms(used)).is_some(), fresh, "{read} {used}");
    }
}

#[test]
fn an_answer_that_arrives_stale_costs_a_knock() {
    let (prover, sent) = (process("key"), Instant::now());
    let (knocking, knock) =
        Knocking::start(&prover, &params(), KnockPlan::First, [2; 16], sent).unwrap();
    let reply = answer(&mut listener(), &prover, &knock, [3; 14], sent);
    assert!(matches!(
        knocking.on_reply(&prover, ends().0, &reply, sent + 5 * SECOND),
        Ok(caller::KnockOutcome::Again(KnockPlan::First))
    ));
}

#[test]
fn nobody_can_downgrade_two_ends_to_a_weaker_method() {
    let (both, weak, now) = (process("tpm,key"), process("key"), Instant::now());
    let (knocking, _) = Knocking::start(&both, &params(), KnockPlan::First, [2; 16], now).unwrap();
    let claim = Message::OtherMethods(weak.methods).encode();
    let Ok(caller::KnockOutcome::Again(plan)) = knocking.on_reply(&both, ends().0, &claim, now)
    else {
        panic!()
    };
    let (_, knock) = Knocking::start(&both, &params(), plan, [2; 16], now).unwrap();
    let reply =
        |prover: &Process, knock: &[u8]| answer(&mut listener(), prover, knock, [3; 14], now);

    assert!(matches!(Message::decode(&reply(&weak, &knock)), Ok(Message::Answer(..))));
    assert_eq!(Message::decode(&reply(&both, &knock)), Ok(Message::OtherMethods(both.methods)));
    let mut hiding_tpm = knock;
    hiding_tpm[2] = Method::Key as u8;
    assert_eq!(
        Message::decode(&reply(&both, &hiding_tpm)),
        Ok(Message::Denied(DenyReason::BadProof))
    );
}

#[test]
fn a_reject_passes_through_only_with_its_proof() {
    let (prover, now) = (process("key"), Instant::now());
    for (flip, expected) in
        [(0, Ok(Some(&b"no"[..]))), (1, Err(Denial::ours(DenyReason::BadProof)))]
    {
        let mut listener = listener();
        let (_, connect, connecting) =
            answered(&mut listener, [3; 14], now, now).connect(now).unwrap();
        let mut reject =
            listener.on_connect(&prover, ends(), &connect, now).unwrap().0.reject(&prover, b"no");
        reject[1] ^= flip;
        assert_eq!(connecting.on_reject(&prover, &reject), expected);
    }
}

#[test]
fn each_kind_of_bad_message_is_audited_with_its_own_reason() {
    let (prover, mut listener, now) = (process("key"), listener(), Instant::now());
    for data in [&[][..], &[1; 24], &[0xa6, 0], &[0xa6; 31]] {
        assert!(listener.on_connect(&prover, ends(), data, now).is_err());
    }
    assert_eq!(answer(&mut listener, &prover, &[0xa1, 2], [3; 14], now), [0xa5, 3]);
    assert_eq!(
        answer(&mut listener, &prover, &[&[0xa1, 1, 4, 4][..], &[0; 48]].concat(), [3; 14], now),
        [0xa4, 2]
    );
    use DenyReason::*;
    assert_eq!(
        *prover.denials.borrow(),
        [NotAuthkey, NotAuthkey, Malformed, UnknownTicket, Version, NoCommonMethod]
    );
}
