//! The end that connects. Each state is a type, consumed by the message that ends it.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use crate::wire::{Knock, Message, NO_SESSION_ID};
use crate::{
    Attempt, Authorized, Denial, DenyReason, Key, Mac, Method, Nonce, Proved, Prover, ProverError,
    Role, SessionId, Statement, Step,
};

/// How long an answer vouches for whoever listens on its port.
pub const ANSWER_LIFETIME: Duration = Duration::from_secs(1);
/// The same, counted from the knock: an answer may have waited long to be read.
pub const KNOCK_LIFETIME: Duration = Duration::from_secs(5);

/// A connection that an application asked for.
#[derive(Clone, Debug)]
pub struct ConnectParams {
    pub core: String,
    /// The endpoint's IP, unspecified if it isn't bound, and any port that the application chose.
    pub source: SocketAddr,
    pub listener: SocketAddr,
    pub key: Key,
    pub user_data: Vec<u8>,
}

/// What to put in a knock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum KnockPlan {
    /// Our strongest method, with whatever session the agent suggests.
    #[default]
    First,
    /// The strongest method that the listener says it shares with us.
    Method(Method),
    /// `tpm`, with this session.
    Session(SessionId),
}

/// A knock has been sent, and its reply is awaited.
#[derive(Debug)]
pub struct Knocking {
    knock: Statement,
    mac: Mac,
    plan: KnockPlan,
    sent: Instant,
    user_data: Vec<u8>,
}

#[derive(Debug)]
pub enum KnockOutcome {
    Proved(Box<Answered>),
    /// Nothing is decided; knock again.
    Again(KnockPlan),
    /// Relay the agents' handshake, then knock with its session.
    Handshake(Attempt),
}

impl Knocking {
    /// Makes a knock, with a `nonce` that was never used before.
    pub fn start(
        prover: &impl Prover,
        params: &ConnectParams,
        plan: KnockPlan,
        nonce: Nonce,
        now: Instant,
    ) -> Result<(Self, Vec<u8>), Denial> {
        let offered = params.key.methods(prover.methods());
        let method = match plan {
            KnockPlan::First => offered.iter().next().unwrap_or(Method::Tpm),
            KnockPlan::Method(method) => method,
            KnockPlan::Session(_) => Method::Tpm,
        };
        let attempt = Attempt {
            role: Role::Caller,
            caller: params.source,
            listener: params.listener,
            key: params.key,
            method: Some(method),
            nonce: Some(nonce),
        };
        let session = match (plan, method) {
            (KnockPlan::Session(session), _) => Some(session),
            (_, Method::Tpm) => unless_denied(prover.find_session(&attempt))?,
            _ => Some(NO_SESSION_ID),
        };
        let mut knock =
            Statement::knock(attempt, offered, session.unwrap_or(NO_SESSION_ID), &params.core);
        let mac = match session {
            Some(_) => unless_denied(prover.prove(&knock))?,
            None => None,
        };
        if mac.is_none() {
            knock.session = NO_SESSION_ID;
        }
        let mac = mac.unwrap_or_default();

        let bytes =
            Message::Knock(Knock { offered, method, session: knock.session, nonce, mac }).encode();
        let user_data = params.user_data.clone();
        Ok((Self { knock, mac, plan, sent: now, user_data }, bytes))
    }

    /// The listener replied with `data`. `local` is the knocking endpoint's address.
    pub fn on_reply(
        mut self,
        prover: &impl Prover,
        local: SocketAddr,
        data: &[u8],
        now: Instant,
    ) -> Result<KnockOutcome, Denial> {
        self.knock.attempt.caller = local;
        let attempt = self.knock.attempt;
        match Message::decode(data) {
            Ok(Message::Answer(ticket, mac)) => {
                let answer = Statement { ticket, ..self.knock.next(Step::Answer, self.mac, &[]) };
                self.on_answer(prover, &answer, mac, now)
            }
            Ok(Message::NoSession) if attempt.method == Some(Method::Tpm) => {
                // Another rank of this node may have made a session since we knocked.
                Ok(match unless_denied(prover.find_session(&attempt))? {
                    Some(session)
                        if session != self.knock.session && self.plan == KnockPlan::First =>
                    {
                        KnockOutcome::Again(KnockPlan::Session(session))
                    }
                    _ => KnockOutcome::Handshake(attempt),
                })
            }
            Ok(Message::OtherMethods(theirs)) if self.plan == KnockPlan::First => {
                let ours = self.knock.offered;
                if let Some(method) = ours.strongest_common(theirs) {
                    return Ok(KnockOutcome::Again(KnockPlan::Method(method)));
                }
                let methods = Some((ours, theirs));
                let denial = Denial { methods, ..Denial::theirs(DenyReason::NoCommonMethod) };
                prover.denied(&attempt, denial);
                Err(denial)
            }
            other => Err(unexpected(prover, &attempt, other)),
        }
    }

    fn on_answer(
        self,
        prover: &impl Prover,
        answer: &Statement,
        answer_mac: Mac,
        now: Instant,
    ) -> Result<KnockOutcome, Denial> {
        let connect = answer.next(Step::Connect, answer_mac, &self.user_data);
        let proof = prover.verify(answer, &answer_mac).and_then(|_| prover.prove(&connect));
        Ok(match unless_denied(proof)? {
            // The answer is already too old. Another knock counts against the caller's limit.
            Some(_) if now >= self.sent + KNOCK_LIFETIME => KnockOutcome::Again(self.plan),
            Some(mac) => KnockOutcome::Proved(Box::new(Answered {
                connect,
                mac,
                expires: (now + ANSWER_LIFETIME).min(self.sent + KNOCK_LIFETIME),
            })),
            None => KnockOutcome::Again(KnockPlan::First),
        })
    }
}

/// The listener has proved itself, and the application's endpoint may soon connect.
#[derive(Debug)]
pub struct Answered {
    connect: Statement,
    mac: Mac,
    expires: Instant,
}

impl Answered {
    /// The permission to connect and the data to connect with, unless the answer is too old.
    pub fn connect(self, now: Instant) -> Option<(Authorized, Vec<u8>, Connecting)> {
        let Self { connect, mac, expires } = self;
        let bytes = Message::Connect(connect.ticket, mac, &connect.user_data).encode();
        (now < expires).then_some((Authorized(()), bytes, Connecting { connect, mac }))
    }
}

/// The application's endpoint is connecting.
#[derive(Debug)]
pub struct Connecting {
    connect: Statement,
    mac: Mac,
}

impl Connecting {
    /// Sets the port that the audit record names: until now it was the knock's.
    pub fn set_local_port(&mut self, port: u16) {
        self.connect.attempt.caller.set_port(port);
    }

    /// Checks the accept data, and gives what it proves and the listening application's part of it.
    ///
    /// `Ok(None)` means that the session ended meanwhile: drop the connection, but deny nothing.
    pub fn on_accept<'a>(
        self,
        prover: &impl Prover,
        data: &'a [u8],
    ) -> Result<Option<(Proved, &'a [u8])>, Denial> {
        match Message::decode(data) {
            Ok(Message::Accept(mac, data)) => self.check(prover, Step::Accept, &mac, data),
            other => Err(unexpected(prover, &self.connect.attempt, other)),
        }
    }

    /// Checks the reject data, and gives the listening application's part of it, if any.
    pub fn on_reject<'a>(
        self,
        prover: &impl Prover,
        data: &'a [u8],
    ) -> Result<Option<&'a [u8]>, Denial> {
        match Message::decode(data) {
            Ok(Message::Reject(mac, data)) => {
                Ok(self.check(prover, Step::Reject, &mac, data)?.map(|(_, data)| data))
            }
            // We were slow, or the listener restarted: a new knock would succeed.
            Ok(Message::Denied(DenyReason::UnknownTicket)) => Ok(None),
            _ if data.is_empty() => Ok(None),
            other => Err(unexpected(prover, &self.connect.attempt, other)),
        }
    }

    fn check<'a>(
        self,
        prover: &impl Prover,
        step: Step,
        mac: &Mac,
        data: &'a [u8],
    ) -> Result<Option<(Proved, &'a [u8])>, Denial> {
        let statement = self.connect.next(step, self.mac, data);
        let peer = unless_denied(prover.verify(&statement, mac))?;
        Ok(peer.map(|peer| (Proved { attempt: statement.attempt, peer }, data)))
    }
}

/// Gives `None` for a missing session, which is not a denial.
fn unless_denied<T>(result: Result<T, ProverError>) -> Result<Option<T>, Denial> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(ProverError::NoSession) => Ok(None),
        Err(ProverError::Denied(reason)) => Err(Denial::ours(reason)),
    }
}

/// Audits and gives the denial for a message that is not expected in this state.
pub fn unexpected(
    prover: &impl Prover,
    attempt: &Attempt,
    message: Result<Message<'_>, DenyReason>,
) -> Denial {
    let denial = match message {
        Ok(Message::Denied(reason)) => Denial::theirs(reason),
        Ok(_) => Denial::ours(DenyReason::Malformed),
        Err(reason) => Denial::ours(reason),
    };
    prover.denied(attempt, denial);
    denial
}
