//! The end that accepts connections.

use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use crate::wire::{Knock, Message, NO_SESSION_ID};
use crate::{
    Attempt, Authorized, Denial, DenyReason, Key, Mac, Method, Proved, Prover, ProverError, Role,
    Statement, Step, Ticket,
};

/// How long a ticket is valid. A core may send the connect only when the caller next polls.
pub const TICKET_LIFETIME: Duration = Duration::from_secs(600);
/// How many of the newest tickets a listener remembers.
pub const MAX_TICKETS: usize = 16_384;

/// The protocol's state for one listening address.
#[derive(Debug)]
pub struct Listener {
    core: String,
    key: Key,
    /// Each unused ticket's answer, and the proof of it.
    tickets: HashMap<Ticket, Box<(Statement, Mac)>>,
    /// When each ticket expires, oldest first.
    issued: VecDeque<(Ticket, Instant)>,
    /// How many of the unused tickets each IP has.
    holders: HashMap<IpAddr, usize>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum KnockReply {
    /// Send this data, then close the connection.
    Last(Vec<u8>),
    /// Send this data, then relay the agents' handshake.
    Handshake(Vec<u8>, Attempt),
}

/// Whether connect data is for [`Listener::on_knock`] rather than [`Listener::on_connect`].
pub fn is_knock(data: &[u8]) -> bool {
    data.first() == Some(&(Step::Knock as u8))
}

impl Listener {
    /// A listener on `core` for peers that have a right to `key`.
    pub fn new(core: String, key: Key) -> Self {
        Self {
            core,
            key,
            tickets: HashMap::new(),
            issued: VecDeque::new(),
            holders: HashMap::new(),
        }
    }

    /// How many connects may yet come from `ip`.
    pub fn unused_tickets(&mut self, ip: IpAddr, now: Instant) -> usize {
        self.remove_old_tickets(now);
        self.holders.get(&ip).copied().unwrap_or(0)
    }

    /// Audits the denial of a request, whatever it holds, and gives the data to reject it with.
    pub fn deny(
        &self,
        prover: &impl Prover,
        (caller, listener): (SocketAddr, SocketAddr),
        reason: DenyReason,
    ) -> Vec<u8> {
        audit_denial(prover, &self.attempt(caller, listener), reason);
        Message::Denied(reason).encode()
    }

    /// Replies to a knock from `caller` on `listener`, with a `ticket` that is new and random.
    pub fn on_knock(
        &mut self,
        prover: &impl Prover,
        (caller, listener): (SocketAddr, SocketAddr),
        data: &[u8],
        ticket: Ticket,
        now: Instant,
    ) -> KnockReply {
        let mut attempt = self.attempt(caller, listener);
        let knock = match Message::decode(data) {
            Ok(Message::Knock(knock)) => knock,
            other => {
                let reason = other.err().unwrap_or(DenyReason::Malformed);
                audit_denial(prover, &attempt, reason);
                return KnockReply::Last(Message::Denied(reason).encode());
            }
        };
        attempt.method = Some(knock.method);
        attempt.nonce = Some(knock.nonce);

        // The knock's proof covers the offer, so nobody can downgrade two ends to a weaker method.
        let ours = self.key.methods(prover.methods());
        let common = ours.strongest_common(knock.offered);
        if common != Some(knock.method) {
            if common.is_none() {
                audit_denial(prover, &attempt, DenyReason::NoCommonMethod);
            }
            return KnockReply::Last(Message::OtherMethods(ours).encode());
        }
        match self.answer(prover, attempt, &knock, ticket, now) {
            Ok(mac) => KnockReply::Last(Message::Answer(ticket, mac).encode()),
            Err(ProverError::Denied(reason)) => KnockReply::Last(Message::Denied(reason).encode()),
            Err(ProverError::NoSession) => {
                KnockReply::Handshake(Message::NoSession.encode(), attempt)
            }
        }
    }

    /// Checks a request for an application's connection, and gives the application's part of its
    /// data. The error has been audited already.
    pub fn on_connect<'a>(
        &mut self,
        prover: &impl Prover,
        (caller, listener): (SocketAddr, SocketAddr),
        data: &'a [u8],
        now: Instant,
    ) -> Result<(Admitted, &'a [u8]), DenyReason> {
        let unproved = self.attempt(caller, listener);
        let (ticket, mac, user_data) = match Message::decode(data) {
            Ok(Message::Connect(ticket, mac, user_data)) => (ticket, mac, user_data),
            other => {
                let reason = other.err().unwrap_or(DenyReason::Malformed);
                return Err(audit_denial(prover, &unproved, reason));
            }
        };
        self.remove_old_tickets(now);
        let Some((answer, answer_mac)) = self.take_ticket(&ticket) else {
            return Err(audit_denial(prover, &unproved, DenyReason::UnknownTicket));
        };
        let mut connect = answer.next(Step::Connect, answer_mac, user_data);
        // From any IP but the knock's, the proof now fails.
        connect.attempt.caller = caller;
        match prover.verify(&connect, &mac) {
            Ok(peer) => {
                let proved = Proved { attempt: connect.attempt, peer };
                Ok((Admitted { connect, mac, proved }, user_data))
            }
            Err(ProverError::Denied(reason)) => Err(reason),
            Err(ProverError::NoSession) => {
                Err(audit_denial(prover, &connect.attempt, DenyReason::UnknownTicket))
            }
        }
    }

    fn attempt(&self, caller: SocketAddr, listener: SocketAddr) -> Attempt {
        Attempt { role: Role::Listener, caller, listener, key: self.key, method: None, nonce: None }
    }

    fn answer(
        &mut self,
        prover: &impl Prover,
        attempt: Attempt,
        knock: &Knock,
        ticket: Ticket,
        now: Instant,
    ) -> Result<Mac, ProverError> {
        if knock.method == Method::Tpm && knock.session == NO_SESSION_ID {
            return Err(ProverError::NoSession);
        }
        let statement = Statement::knock(attempt, knock.offered, knock.session, &self.core);
        prover.verify(&statement, &knock.mac)?;
        let answer = Statement { ticket, ..statement.next(Step::Answer, knock.mac, &[]) };
        let mac = prover.prove(&answer)?;

        self.issued.push_back((ticket, now + TICKET_LIFETIME));
        self.tickets.insert(ticket, Box::new((answer, mac)));
        *self.holders.entry(attempt.caller.ip()).or_default() += 1;
        self.remove_old_tickets(now);
        Ok(mac)
    }

    fn remove_old_tickets(&mut self, now: Instant) {
        while let Some(&(ticket, expires)) = self.issued.front()
            && (expires <= now || self.issued.len() > MAX_TICKETS)
        {
            self.issued.pop_front();
            self.take_ticket(&ticket);
        }
    }

    fn take_ticket(&mut self, ticket: &Ticket) -> Option<(Statement, Mac)> {
        let (answer, mac) = *self.tickets.remove(ticket)?;
        let ip = answer.attempt.caller.ip();
        if let Some(count @ 2..) = self.holders.remove(&ip) {
            self.holders.insert(ip, count - 1);
        }
        Some((answer, mac))
    }
}

fn audit_denial(prover: &impl Prover, attempt: &Attempt, reason: DenyReason) -> DenyReason {
    prover.denied(attempt, Denial::ours(reason));
    reason
}

/// A caller that has proved itself, and waits for the application's yes or no.
#[derive(Debug)]
pub struct Admitted {
    connect: Statement,
    mac: Mac,
    proved: Proved,
}

impl Admitted {
    pub fn proved(&self) -> &Proved {
        &self.proved
    }

    /// The permission to accept, and the data to accept with.
    pub fn accept(
        &self,
        prover: &impl Prover,
        data: &[u8],
    ) -> Result<(Authorized, Vec<u8>), ProverError> {
        let mac = prover.prove(&self.connect.next(Step::Accept, self.mac, data))?;
        Ok((Authorized(()), Message::Accept(mac, data).encode()))
    }

    /// The data to reject with.
    pub fn reject(&self, prover: &impl Prover, data: &[u8]) -> Vec<u8> {
        match prover.prove(&self.connect.next(Step::Reject, self.mac, data)) {
            Ok(mac) => Message::Reject(mac, data),
            Err(ProverError::Denied(reason)) => Message::Denied(reason),
            Err(ProverError::NoSession) => Message::Denied(DenyReason::UnknownTicket),
        }
        .encode()
    }
}
