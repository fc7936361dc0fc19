//! The door's side of our own connections: knocks until the listener is proved or refused.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use authkey_io::host;
use authkey_proto::DenyReason;
use authkey_proto::caller::{self, ConnectParams, KnockPlan, Knocking};
use authkey_proto::fragments::Fragments;
use authkey_proto::rpc::{Request, Response};
use authkey_proto::wire::Message;

use super::quarantine::{Link, News, Quarantine};
use super::relay::{End, Relay, Turn};
use super::waiting::{LONGEST_WAIT, Waiting};
use super::{ErrandId, Manner, Outcome, Reply};
use crate::abi::{Errno, Info, Result};
use crate::credentials::Credentials;

/// The most knocks for one connection. Another method or a new session costs one each, and so does
/// a busy listener that hangs up.
const MAX_KNOCKS: u8 = 8;
/// How many more may end in a wait for another's handshake.
const MAX_WAITS: u8 = 3;

/// One connection to authorize. It always replies, even if it is dropped by a panic.
pub struct Task {
    id: ErrandId,
    pattern: Arc<Info>,
    dial: ConnectParams,
    plan: KnockPlan,
    knocks: u8,
    waits: u8,
    first_wait: Option<Instant>,
    reply: Option<Reply>,
}

impl Task {
    pub fn new(id: ErrandId, pattern: Arc<Info>, dial: ConnectParams, reply: Reply) -> Self {
        Self {
            id,
            pattern,
            dial,
            plan: KnockPlan::First,
            knocks: 0,
            waits: 0,
            first_wait: None,
            reply: Some(reply),
        }
    }

    fn connect(&self, quarantine: &mut Quarantine, data: &[u8]) -> Result<Link> {
        quarantine.dial(&self.pattern, self.dial.source, self.dial.listener, data)
    }

    /// A second wait is only for a session that was new, and so follows the first closely.
    fn may_wait(&self) -> bool {
        self.waits < MAX_WAITS && self.first_wait.is_none_or(|it| it.elapsed() < LONGEST_WAIT / 3)
    }

    fn finish(&mut self, outcome: Outcome) {
        if let Some(reply) = self.reply.take() {
            reply(self.id, outcome);
        }
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.finish(Outcome::Failed(Errno::OTHER));
    }
}

enum Stage {
    Knocking(Box<Knocking>),
    /// The agents' handshake, on the knock's own connection.
    Relaying(Relay),
    /// The same, with a new connect for each piece.
    Conversing(Relay, Fragments),
}

enum Next {
    Wait(Link, Stage),
    Knock(KnockPlan),
    /// Knock again after another's handshake.
    SitOut,
    Finish(Outcome),
}

impl From<Errno> for Next {
    fn from(errno: Errno) -> Self {
        Self::Finish(Outcome::Failed(errno))
    }
}

impl From<End> for Next {
    fn from(end: End) -> Self {
        match end {
            End::Established(session) => Self::Knock(KnockPlan::Session(session)),
            End::Denied(denial) => Self::Finish(Outcome::Denied(denial)),
            End::Dropped => Self::Knock(KnockPlan::First),
        }
    }
}

pub struct Dials {
    credentials: &'static Credentials,
    manner: Manner,
    active: HashMap<Link, (Box<Task>, Stage)>,
    links: HashMap<ErrandId, Link>,
    waiting: Waiting<Box<Task>>,
}

impl Dials {
    pub fn new(credentials: &'static Credentials, manner: Manner) -> Self {
        Self {
            credentials,
            manner,
            active: HashMap::new(),
            links: HashMap::new(),
            waiting: Waiting::default(),
        }
    }

    pub fn owns(&self, link: Link) -> bool {
        self.active.contains_key(&link)
    }

    pub fn knock(&mut self, quarantine: &mut Quarantine, mut task: Box<Task>) {
        task.knocks += 1;
        let next = self.send_knock(quarantine, &task).unwrap_or_else(Next::from);
        self.proceed(quarantine, task, next);
    }

    /// Knocks again for those that have waited long enough.
    pub fn resume(&mut self, quarantine: &mut Quarantine) {
        let is_busy = |ip| self.credentials.ask(&Request::AwaitHandshake(ip)) == Ok(Response::Wait);
        for task in self.waiting.call(Instant::now(), is_busy) {
            self.knock(quarantine, task);
        }
    }

    /// When to [`resume`](Self::resume).
    pub fn deadline(&self) -> Option<Instant> {
        self.waiting.deadline()
    }

    pub fn give_up(&mut self, quarantine: &mut Quarantine, errand: ErrandId) {
        if let Some(mut task) = self.waiting.unseat(|task| task.id == errand) {
            task.reply = None;
        }
        if let Some(link) = self.links.remove(&errand)
            && let Some((mut task, _)) = self.active.remove(&link)
        {
            task.reply = None;
            quarantine.close(link);
        }
    }

    pub fn hear(&mut self, quarantine: &mut Quarantine, link: Link, news: News) {
        let Some((task, stage)) = self.active.remove(&link) else { return };
        self.links.remove(&task.id);
        let next = self.step(quarantine, link, &task, stage, news).unwrap_or_else(Next::from);
        if !matches!(next, Next::Wait(same, _) if same == link) {
            quarantine.close_unless_parting(link);
        }
        self.proceed(quarantine, task, next);
    }

    fn proceed(&mut self, quarantine: &mut Quarantine, mut task: Box<Task>, next: Next) {
        match next {
            Next::Wait(link, stage) => {
                self.links.insert(task.id, link);
                self.active.insert(link, (task, stage));
            }
            Next::Knock(_) if task.knocks >= MAX_KNOCKS + task.waits => {
                task.finish(Outcome::Failed(Errno::CONNRESET))
            }
            Next::Knock(plan) => {
                task.plan = plan;
                self.knock(quarantine, task);
            }
            Next::SitOut => {
                let now = Instant::now();
                (task.plan, task.waits) = (KnockPlan::First, task.waits + 1);
                let first = *task.first_wait.get_or_insert(now);
                self.waiting.seat(task.dial.listener.ip(), task, first, now);
            }
            Next::Finish(outcome) => task.finish(outcome),
        }
    }

    fn send_knock(&self, quarantine: &mut Quarantine, task: &Task) -> Result<Next> {
        let (nonce, now) = (host::random()?, Instant::now());
        Ok(match Knocking::start(self.credentials, &task.dial, task.plan, nonce, now) {
            Ok((knocking, data)) => {
                Next::Wait(task.connect(quarantine, &data)?, Stage::Knocking(Box::new(knocking)))
            }
            Err(denial) => Next::Finish(Outcome::Denied(denial)),
        })
    }

    fn step(
        &self,
        quarantine: &mut Quarantine,
        link: Link,
        task: &Task,
        stage: Stage,
        news: News,
    ) -> Result<Next> {
        match (stage, news) {
            (Stage::Knocking(knocking), News::Connected(data)) => {
                // Where authkey answers by reject, whatever accepts is something else.
                let data = if self.manner == Manner::ByAccept { &data[..] } else { &[] };
                let local = quarantine.name(link)?;
                self.on_reply(quarantine, link, task, *knocking, local, data)
            }
            (Stage::Knocking(knocking), News::Rejected(data, local)) => {
                self.on_reply(quarantine, link, task, *knocking, local, &data)
            }
            // A listener with too many guests hangs up on some.
            (Stage::Knocking(_), News::Ended(Errno::IO | Errno::CONNRESET)) => {
                Ok(Next::Knock(task.plan))
            }
            (Stage::Knocking(_), News::Ended(errno)) => Err(errno),
            (Stage::Relaying(mut relay), News::Received(message)) => {
                let turn = relay.hear(Message::decode(&message));
                Ok(relay_on(quarantine, link, relay, turn))
            }
            (Stage::Conversing(mut relay, mut pieces), News::Rejected(data, _)) => {
                let turn = match Message::decode(&data) {
                    Ok(Message::Fragment(piece)) => relay.hear_piece(&mut pieces, piece),
                    other => Some(relay.hear(other.and(Err(DenyReason::Malformed)))),
                };
                converse(quarantine, task, relay, pieces, turn)
            }
            _ => Ok(Next::Knock(KnockPlan::First)),
        }
    }

    fn on_reply(
        &self,
        quarantine: &mut Quarantine,
        link: Link,
        task: &Task,
        knocking: Knocking,
        local: SocketAddr,
        data: &[u8],
    ) -> Result<Next> {
        Ok(match knocking.on_reply(self.credentials, local, data, Instant::now()) {
            Ok(caller::KnockOutcome::Proved(answered)) => Next::Finish(Outcome::Proved(answered)),
            Ok(caller::KnockOutcome::Again(plan)) => Next::Knock(plan),
            Ok(caller::KnockOutcome::Handshake(attempt)) => {
                let mut relay = Relay::new(self.credentials, attempt);
                let Some(turn) = relay.open(task.may_wait()) else { return Ok(Next::SitOut) };
                match self.manner {
                    Manner::ByAccept => relay_on(quarantine, link, relay, turn),
                    Manner::ByReject => converse(
                        quarantine,
                        task,
                        relay,
                        Fragments::new(attempt.nonce.ok_or(Errno::INVAL)?),
                        Some(turn),
                    )?,
                }
            }
            Err(denial) => Next::Finish(Outcome::Denied(denial)),
        })
    }
}

/// Carries out a turn of the handshake as a message on `link`.
fn relay_on(quarantine: &mut Quarantine, link: Link, relay: Relay, turn: Turn) -> Next {
    match turn {
        Turn::Reply(message) => match quarantine.ask(link, &message) {
            Ok(()) => Next::Wait(link, Stage::Relaying(relay)),
            Err(_) => End::Dropped.into(),
        },
        Turn::Over(end, last) => {
            quarantine.part(link, last);
            end.into()
        }
    }
}

/// Carries out a turn, if a whole message has called for one, and sends the next piece.
fn converse(
    quarantine: &mut Quarantine,
    task: &Task,
    relay: Relay,
    mut pieces: Fragments,
    turn: Option<Turn>,
) -> Result<Next> {
    match turn {
        None => {}
        Some(Turn::Reply(message)) => pieces.queue(message),
        Some(Turn::Over(end, last)) => {
            // A caller's last message is a denial, which fits one piece and needs no reply.
            if let Some(message) = last {
                pieces.queue(message);
                let _ = task
                    .connect(quarantine, &pieces.next_fragment())
                    .map(|link| quarantine.abandon(link));
            }
            return Ok(end.into());
        }
    }
    Ok(Next::Wait(
        task.connect(quarantine, &pieces.next_fragment())?,
        Stage::Conversing(relay, pieces),
    ))
}
