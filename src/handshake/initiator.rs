//! The caller's side of a handshake. It knocks until the listener is proved or denied.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use authkey_io::host;
use authkey_proto::caller::{Answered, ConnectParams, KnockOutcome, KnockPlan, Knocking};
use authkey_proto::fragments::Fragments;
use authkey_proto::rpc::{Request, Response};
use authkey_proto::wire::Message;
use authkey_proto::{Denial, DenyReason};
use libfabric::{Errno, Info, Result};

use super::quarantine::{ConnEvent, ConnId, Quarantine};
use super::relay::{Ending, Relay, Step};
use super::single_flight::{SingleFlight, WAIT_TIMEOUT};
use crate::core_provider::ReplyVia;
use crate::credentials::Credentials;
use crate::sockets;

/// How often one connection may knock. Another method or a new session costs one try each, and so
/// does a busy listener that hangs up.
const MAX_TRIES: u8 = 8;
/// How many more tries may end in a wait for another's handshake.
const MAX_WAITS: u8 = 3;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct KnockId(pub(super) u64);

/// How a knock ended.
pub enum Outcome {
    /// The listener has proved itself.
    Proved(Box<Answered>),
    /// One end denied the other.
    Denied(Denial),
    /// The core failed, as it would have without us. Nothing was decided.
    Failed(Errno),
}

type Callback = Box<dyn FnOnce(KnockId, Outcome) + Send>;

/// The knocking for one connection. It always reports an outcome, even if a panic drops it.
pub struct Knock {
    id: KnockId,
    info: Arc<Info>,
    params: ConnectParams,
    plan: KnockPlan,
    tries: u8,
    waits: u8,
    first_wait: Option<Instant>,
    callback: Option<Callback>,
}

impl Knock {
    pub fn new(
        id: KnockId,
        info: Arc<Info>,
        params: ConnectParams,
        callback: Callback,
    ) -> Box<Self> {
        let callback = Some(callback);
        Box::new(Self {
            id,
            info,
            params,
            plan: KnockPlan::First,
            tries: 0,
            waits: 0,
            first_wait: None,
            callback,
        })
    }

    fn connect(&self, quarantine: &mut Quarantine, data: &[u8]) -> Result<ConnId> {
        quarantine.connect(&self.info, self.params.source, self.params.listener, data)
    }

    /// A second wait is only for a session that was new, and so follows the first closely.
    fn may_wait(&self) -> bool {
        self.waits < MAX_WAITS
            && self.first_wait.is_none_or(|first| first.elapsed() < WAIT_TIMEOUT / 3)
    }

    fn finish(&mut self, outcome: Outcome) {
        if let Some(callback) = self.callback.take() {
            callback(self.id, outcome);
        }
    }
}

impl Drop for Knock {
    fn drop(&mut self) {
        self.finish(Outcome::Failed(Errno::OTHER));
    }
}

/// What a knock is waiting for.
enum Stage {
    Reply(Box<Knocking>),
    /// The next message of the agents' handshake, on the knock's own connection.
    Message(Relay),
    /// The next fragment of that handshake, in the reject of a new connection.
    Fragment(Relay, Fragments),
}

enum Next {
    Await(ConnId, Stage),
    Retry(KnockPlan),
    RetryAfterOtherHandshake,
    Finish(Outcome),
}

impl From<Errno> for Next {
    fn from(errno: Errno) -> Self {
        Self::Finish(Outcome::Failed(errno))
    }
}

impl From<Ending> for Next {
    fn from(ending: Ending) -> Self {
        match ending {
            Ending::Established(session) => Self::Retry(KnockPlan::Session(session)),
            Ending::Denied(denial) => Self::Finish(Outcome::Denied(denial)),
            Ending::Dropped => Self::Retry(KnockPlan::First),
        }
    }
}

pub struct Initiator {
    credentials: &'static Credentials,
    reply_via: ReplyVia,
    active: HashMap<ConnId, (Box<Knock>, Stage)>,
    conns: HashMap<KnockId, ConnId>,
    waiting: SingleFlight<Box<Knock>>,
}

impl Initiator {
    pub fn new(credentials: &'static Credentials, reply_via: ReplyVia) -> Self {
        Self {
            credentials,
            reply_via,
            active: HashMap::new(),
            conns: HashMap::new(),
            waiting: SingleFlight::new(),
        }
    }

    pub fn owns(&self, conn: ConnId) -> bool {
        self.active.contains_key(&conn)
    }

    pub fn knock(&mut self, quarantine: &mut Quarantine, mut knock: Box<Knock>) {
        knock.tries += 1;
        let next = self.send_knock(quarantine, &knock).unwrap_or_else(Next::from);
        self.proceed(quarantine, knock, next);
    }

    /// Knocks again for those that have waited long enough.
    pub fn resume(&mut self, quarantine: &mut Quarantine) {
        let is_busy = |ip| self.credentials.ask(&Request::AwaitHandshake(ip)) == Ok(Response::Wait);
        for knock in self.waiting.take_ready(Instant::now(), is_busy) {
            self.knock(quarantine, knock);
        }
    }

    /// When to call [`resume`](Self::resume).
    pub fn deadline(&self) -> Option<Instant> {
        self.waiting.deadline()
    }

    pub fn cancel(&mut self, quarantine: &mut Quarantine, id: KnockId) {
        if let Some(mut knock) = self.waiting.remove(|knock| knock.id == id) {
            knock.callback = None;
        }
        if let Some(conn) = self.conns.remove(&id)
            && let Some((mut knock, _)) = self.active.remove(&conn)
        {
            knock.callback = None;
            quarantine.close(conn);
        }
    }

    pub fn handle_event(&mut self, quarantine: &mut Quarantine, conn: ConnId, event: ConnEvent) {
        let Some((knock, stage)) = self.active.remove(&conn) else { return };
        self.conns.remove(&knock.id);
        let next = self.advance(quarantine, conn, &knock, stage, event).unwrap_or_else(Next::from);
        if !matches!(next, Next::Await(same, _) if same == conn) {
            quarantine.close_unless_sending(conn);
        }
        self.proceed(quarantine, knock, next);
    }

    fn proceed(&mut self, quarantine: &mut Quarantine, mut knock: Box<Knock>, next: Next) {
        match next {
            Next::Await(conn, stage) => {
                self.conns.insert(knock.id, conn);
                self.active.insert(conn, (knock, stage));
            }
            Next::Retry(_) if knock.tries >= MAX_TRIES + knock.waits => {
                knock.finish(Outcome::Failed(Errno::CONNRESET));
            }
            Next::Retry(plan) => {
                knock.plan = plan;
                self.knock(quarantine, knock);
            }
            Next::RetryAfterOtherHandshake => {
                let now = Instant::now();
                knock.plan = KnockPlan::First;
                knock.waits += 1;
                let first_wait = *knock.first_wait.get_or_insert(now);
                self.waiting.add(knock.params.listener.ip(), knock, first_wait, now);
            }
            // The agent may be well, and only out of reach for lack of a descriptor.
            Next::Finish(Outcome::Denied(denial))
                if denial == Denial::ours(DenyReason::NoAgent) =>
            {
                let shortage = sockets::spare_descriptor().err();
                knock.finish(shortage.map_or(Outcome::Denied(denial), Outcome::Failed));
            }
            Next::Finish(outcome) => knock.finish(outcome),
        }
    }

    fn send_knock(&self, quarantine: &mut Quarantine, knock: &Knock) -> Result<Next> {
        let nonce = host::random()?;
        match Knocking::start(self.credentials, &knock.params, knock.plan, nonce, Instant::now()) {
            Ok((knocking, data)) => {
                Ok(Next::Await(knock.connect(quarantine, &data)?, Stage::Reply(Box::new(knocking))))
            }
            Err(denial) => Ok(Next::Finish(Outcome::Denied(denial))),
        }
    }

    fn advance(
        &self,
        quarantine: &mut Quarantine,
        conn: ConnId,
        knock: &Knock,
        stage: Stage,
        event: ConnEvent,
    ) -> Result<Next> {
        match (stage, event) {
            (Stage::Reply(knocking), ConnEvent::Connected(data)) => {
                // Where authkey replies by reject, whatever accepts is something else.
                let data = if self.reply_via == ReplyVia::Accept { &data[..] } else { &[] };
                let local = quarantine.name(conn)?;
                self.handle_reply(quarantine, conn, knock, *knocking, local, data)
            }
            (Stage::Reply(knocking), ConnEvent::Rejected(data, local)) => {
                self.handle_reply(quarantine, conn, knock, *knocking, local, &data)
            }
            // A listener with too many strangers hangs up on some. tcp 1.17 may give a stale errno.
            (
                Stage::Reply(_),
                ConnEvent::Ended(Errno::IO | Errno::CONNRESET | Errno::PIPE | Errno::NOTCONN),
            ) => Ok(Next::Retry(knock.plan)),
            (Stage::Reply(_), ConnEvent::Ended(errno)) => Err(errno),
            (Stage::Message(mut relay), ConnEvent::Received(message)) => {
                let step = relay.receive(Message::decode(&message));
                Ok(send_message(quarantine, conn, relay, step))
            }
            (Stage::Fragment(mut relay, mut fragments), ConnEvent::Rejected(data, _)) => {
                let step = match Message::decode(&data) {
                    Ok(Message::Fragment(fragment)) => {
                        relay.receive_fragment(&mut fragments, fragment)
                    }
                    Ok(_) => Some(relay.receive(Err(DenyReason::Malformed))),
                    Err(reason) => Some(relay.receive(Err(reason))),
                };
                send_fragment(quarantine, knock, relay, fragments, step)
            }
            _ => Ok(Next::Retry(KnockPlan::First)),
        }
    }

    fn handle_reply(
        &self,
        quarantine: &mut Quarantine,
        conn: ConnId,
        knock: &Knock,
        knocking: Knocking,
        local: SocketAddr,
        data: &[u8],
    ) -> Result<Next> {
        let attempt = match knocking.on_reply(self.credentials, local, data, Instant::now()) {
            Ok(KnockOutcome::Handshake(attempt)) => attempt,
            Ok(KnockOutcome::Proved(answered)) => {
                return Ok(Next::Finish(Outcome::Proved(answered)));
            }
            Ok(KnockOutcome::Again(plan)) => return Ok(Next::Retry(plan)),
            Err(denial) => return Ok(Next::Finish(Outcome::Denied(denial))),
        };
        let mut relay = Relay::new(self.credentials, attempt);
        let Some(step) = relay.start(knock.may_wait()) else {
            return Ok(Next::RetryAfterOtherHandshake);
        };
        match self.reply_via {
            ReplyVia::Accept => Ok(send_message(quarantine, conn, relay, step)),
            ReplyVia::Reject => {
                let fragments = Fragments::new(attempt.nonce.ok_or(Errno::INVAL)?);
                send_fragment(quarantine, knock, relay, fragments, Some(step))
            }
        }
    }
}

/// Carries out a step of the handshake as a message on `conn`.
fn send_message(quarantine: &mut Quarantine, conn: ConnId, relay: Relay, step: Step) -> Next {
    match step {
        Step::Send(message) => match quarantine.exchange(conn, &message) {
            Ok(()) => Next::Await(conn, Stage::Message(relay)),
            Err(_) => Ending::Dropped.into(),
        },
        Step::Finish(ending, last) => {
            quarantine.finish(conn, last);
            ending.into()
        }
    }
}

/// Carries out a step, if a whole message has called for one, and sends the next fragment.
fn send_fragment(
    quarantine: &mut Quarantine,
    knock: &Knock,
    relay: Relay,
    mut fragments: Fragments,
    step: Option<Step>,
) -> Result<Next> {
    match step {
        None => {}
        Some(Step::Send(message)) => fragments.queue(message),
        Some(Step::Finish(ending, last)) => {
            // A caller's last message is a denial, which fits one fragment and needs no reply.
            if let Some(message) = last {
                fragments.queue(message);
                if let Ok(conn) = knock.connect(quarantine, &fragments.next_fragment()) {
                    quarantine.close_when_sent(conn);
                }
            }
            return Ok(ending.into());
        }
    }
    Ok(Next::Await(
        knock.connect(quarantine, &fragments.next_fragment())?,
        Stage::Fragment(relay, fragments),
    ))
}
