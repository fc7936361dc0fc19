//! The door's side of our own connections: knocks until the listener is proved or refused.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use authkey_io::host;
use authkey_proto::caller::{self, Dial, Knocking, Plan};

use super::quarantine::{Link, News, Quarantine};
use super::relay::{End, Relay};
use super::{ErrandId, Outcome, Reply};
use crate::abi::{Errno, Info, Result};
use crate::credentials::Credentials;

/// The most knocks for one connection. Another method or a new session costs one each, and so does
/// a busy listener that hangs up.
const MAX_KNOCKS: u8 = 8;

/// One connection to authorize. It always replies, even if it is dropped by a panic.
pub struct Task {
    id: ErrandId,
    pattern: Arc<Info>,
    dial: Dial,
    plan: Plan,
    knocks: u8,
    reply: Option<Reply>,
}

impl Task {
    pub fn new(id: ErrandId, pattern: Arc<Info>, dial: Dial, reply: Reply) -> Self {
        Self { id, pattern, dial, plan: Plan::First, knocks: 0, reply: Some(reply) }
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
    Relaying(Relay),
}

enum Next {
    Wait(Stage),
    Knock(Plan),
    Finish(Outcome),
}

pub struct Dials {
    credentials: &'static Credentials,
    active: HashMap<Link, (Box<Task>, Stage)>,
    links: HashMap<ErrandId, Link>,
}

impl Dials {
    pub fn new(credentials: &'static Credentials) -> Self {
        Self { credentials, active: HashMap::new(), links: HashMap::new() }
    }

    pub fn owns(&self, link: Link) -> bool {
        self.active.contains_key(&link)
    }

    pub fn knock(&mut self, quarantine: &mut Quarantine, mut task: Box<Task>) {
        task.knocks += 1;
        if task.knocks > MAX_KNOCKS {
            return task.finish(Outcome::Failed(Errno::CONNRESET));
        }
        match self.send_knock(quarantine, &task) {
            Ok((link, knocking)) => self.wait(link, task, Stage::Knocking(Box::new(knocking))),
            Err(outcome) => task.finish(outcome),
        }
    }

    pub fn give_up(&mut self, quarantine: &mut Quarantine, errand: ErrandId) {
        if let Some(link) = self.links.remove(&errand)
            && let Some((mut task, _)) = self.active.remove(&link)
        {
            task.reply = None;
            quarantine.close(link);
        }
    }

    pub fn hear(&mut self, quarantine: &mut Quarantine, link: Link, news: News) {
        let Some((mut task, stage)) = self.active.remove(&link) else { return };
        self.links.remove(&task.id);
        let next = match (stage, news) {
            (Stage::Knocking(knocking), News::Connected(data)) => {
                self.answered(quarantine, link, *knocking, &data).unwrap_or_else(|errno| {
                    quarantine.close(link);
                    Next::Finish(Outcome::Failed(errno))
                })
            }
            (Stage::Knocking(knocking), News::Ended(errno, data)) => {
                match knocking.refused(self.credentials, &data) {
                    Some(denial) => Next::Finish(Outcome::Denied(denial)),
                    // A listener with too many guests hangs up on some.
                    None if matches!(errno, Errno::IO | Errno::CONNRESET) => Next::Knock(task.plan),
                    None => Next::Finish(Outcome::Failed(errno)),
                }
            }
            (Stage::Relaying(mut relay), News::Received(message)) => {
                let end = relay.hear(quarantine, link, &message);
                after_turn(relay, end)
            }
            (Stage::Relaying(_), News::Ended(..)) => Next::Knock(Plan::First),
            (stage, _) => Next::Wait(stage),
        };
        match next {
            Next::Wait(stage) => self.wait(link, task, stage),
            Next::Knock(plan) => {
                task.plan = plan;
                self.knock(quarantine, task);
            }
            Next::Finish(outcome) => task.finish(outcome),
        }
    }

    fn wait(&mut self, link: Link, task: Box<Task>, stage: Stage) {
        self.links.insert(task.id, link);
        self.active.insert(link, (task, stage));
    }

    fn send_knock(
        &self,
        quarantine: &mut Quarantine,
        task: &Task,
    ) -> std::result::Result<(Link, Knocking), Outcome> {
        let nonce = host::random().map_err(|error| Outcome::Failed(error.into()))?;
        let (knocking, data) = Knocking::start(self.credentials, &task.dial, task.plan, nonce)
            .map_err(Outcome::Denied)?;
        let link = quarantine
            .dial(&task.pattern, task.dial.source, task.dial.listener, &data)
            .map_err(Outcome::Failed)?;
        Ok((link, knocking))
    }

    fn answered(
        &self,
        quarantine: &mut Quarantine,
        link: Link,
        knocking: Knocking,
        data: &[u8],
    ) -> Result<Next> {
        let next =
            match knocking.accepted(self.credentials, quarantine.name(link)?, data, Instant::now())
            {
                Ok(caller::Reply::Handshake(attempt)) => {
                    let mut relay = Relay::new(self.credentials, attempt);
                    let end = relay.advance(quarantine, link, &[]);
                    return Ok(after_turn(relay, end));
                }
                Ok(caller::Reply::Proved(answered)) => Next::Finish(Outcome::Proved(answered)),
                Ok(caller::Reply::Again(plan)) => Next::Knock(plan),
                Err(denial) => Next::Finish(Outcome::Denied(denial)),
            };
        quarantine.close(link);
        Ok(next)
    }
}

fn after_turn(relay: Relay, end: Option<End>) -> Next {
    match end {
        None => Next::Wait(Stage::Relaying(relay)),
        Some(End::Established(session)) => Next::Knock(Plan::Session(session)),
        Some(End::Denied(denial)) => Next::Finish(Outcome::Denied(denial)),
        Some(End::Dropped) => Next::Knock(Plan::First),
    }
}
