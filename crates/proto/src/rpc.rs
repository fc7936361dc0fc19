//! The provider's interface to its agent.
//!
//! Each [`Request`] gets one [`Response`], in order, over a unix stream socket. A connection opens
//! with [`Request::Hello`], [`Request::Watch`] or [`Request::Manage`], which a node's agent answers
//! first with a [`Response::Challenge`]. Variants are encoded by position: add new ones at the end.
//!
//! The agent takes nothing on trust from a process except the addresses of its connections, and
//! checks those against certificates. It audits every denial that it answers.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::os::fd::RawFd;
use std::time::SystemTime;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::shared::{KeyError, KeyRequest, KeyResponse};
use crate::{
    Attempt, Denial, DenyReason, Epoch, Identity, JobId, Key, Lease, Mac, Nonce, ProverError,
    SessionId, Statement,
};

/// The version of this interface. A later one only adds requests.
pub const VERSION: u32 = 2;
/// An agent serves all of these, because running jobs keep their plugin when it is upgraded.
pub const SERVED_VERSIONS: RangeInclusive<u32> = 1..=VERSION;
/// The longest encoded request or response.
pub const MAX_LEN: usize = 16 * 1024;
/// The most characters of a text that a process gives for the audit trail.
pub const MAX_DETAIL: usize = 500;

/// Names a handshake within one connection to the agent. The provider picks it.
pub type HandshakeId = u64;
/// Names a delegation in the same way.
pub type DelegationId = u64;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    /// Opens a connection to the agent. Gives [`Response::Welcome`], and an `open` audit record; or a
    /// denial for another version, another user or a grant that is not live.
    Hello { version: u32 },
    /// Asks for a session whose peer owns the listener's IP and has a right to the key, and that will
    /// last long enough to connect. Gives [`Response::Session`] or [`ProverError::NoSession`]. Where
    /// several jobs share the IP it is a guess, and asking again with that nonce gives the next.
    FindSession(Attempt),
    /// Asks for the proof of a `tpm` statement that our role sends. Gives [`Response::Proof`].
    ///
    /// Both grants must be live and both IPs in their nodes' certificates. The caller's own IP is
    /// exempt in its knock, where it may be unspecified.
    Prove(Statement),
    /// Asks to check a `tpm` statement that the other role sends, under the same conditions. Gives
    /// [`Response::Verified`], after an `allow` record if the step is decisive.
    Verify(Statement, Mac),
    /// Starts a handshake with the peer's agent. A caller passes no bytes, and a listener the
    /// caller's first flight. Gives [`Response::Flight`], or [`ProverError::NoSession`] if too many are
    /// under way.
    StartHandshake(HandshakeId, Attempt, Vec<u8>),
    /// Passes the peer's next flight. Gives [`Response::Flight`] or [`Response::Established`]. Any
    /// response but a flight ends the handshake; one that has expired gives [`ProverError::NoSession`].
    ContinueHandshake(HandshakeId, Vec<u8>),
    /// Forgets a handshake. Gives [`Response::Done`].
    AbandonHandshake(HandshakeId),
    /// Audits a connection that the provider allowed by itself, under a method other than `tpm`.
    /// Gives [`Response::Done`].
    Allowed(Attempt),
    /// Audits a denial that the agent didn't decide. Gives [`Response::Done`].
    Denied(Attempt, Denial),
    /// Opens a connection in place of [`Request::Hello`], with no audit record. The process
    /// sends nothing more. The agent sends [`Response::Epoch`] at once, and again whenever a lease
    /// that it gave may have ended early.
    Watch { version: u32 },
    /// Asks whether this job may open an endpoint with a key. Gives [`Response::Lease`].
    Use(Key),
    /// Asks whether this job still has a right to a key, and so does the peer if one is named.
    /// Gives [`Response::Lease`], or a denial that is not audited: [`Request::Cut`] follows.
    Renew(Key, Option<Identity>),
    /// Audits an established connection that the provider has cut. Gives [`Response::Done`].
    Cut(Attempt, Option<Identity>, DenyReason),
    /// Manages shared keys as the job's user. Gives [`Response::Keys`].
    Keys(KeyRequest),
    /// Opens a connection as [`Request::Hello`] does, for a process that will send only
    /// [`Request::Keys`] or [`Request::Unprotected`]. It gives no `open` record, since the provider
    /// is not in use.
    Manage { version: u32 },
    /// Audits the end of a connection that this client of the agent had allowed. Gives
    /// [`Response::Done`].
    Closed(Attempt),
    /// Repeats a [`Response::Challenge`], with the job that the process believes it is in. That
    /// picks among its user's own jobs, and never puts it in a scheduler's.
    Echo(Nonce, Option<JobId>),
    /// Opens a connection for the control messages of a node. Gives [`Response::Done`].
    Control { version: u32 },
    /// As [`Request::StartHandshake`] for a caller, but gives [`Response::Wait`] if another handshake
    /// with that IP is under way or has only just ended. Its session is likely to serve this too.
    OfferHandshake(HandshakeId, Attempt),
    /// Gives [`Response::Wait`] while an offered handshake with this IP is under way, and
    /// [`Response::Done`] after it.
    AwaitHandshake(IpAddr),
    /// Anyone may send this, as the only request of a connection. Gives [`Response::Addresses`].
    Addresses,
    /// After [`Request::Manage`], audits that traffic of the job is unprotected, as this text of at
    /// most [`MAX_DETAIL`] characters says. Gives [`Response::Done`].
    Unprotected(String),
    /// Opens a connection as [`Request::Hello`] does, for a process's second connection, which will
    /// carry only [`Request::Renew`]. It gives no `open` record, since the first connection has.
    Renewals { version: u32 },
    /// Opens a connection as [`Request::Renewals`] does, which will carry only the next two requests.
    /// They get no response, and the agent sends [`Response::Cut`] unasked. Its end withdraws all.
    Delegations { version: u32 },
    /// Has the agent cut a connection if its right ends and the process does not withdraw it soon
    /// after, as a stopped process can't.
    Delegate(DelegationId, Delegation),
    /// Says that a delegated connection has been shut down or closed.
    Withdraw(DelegationId),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Response {
    /// Any request may be refused.
    Refused(ProverError),
    /// The process belongs to this job.
    Welcome(JobId),
    Session(SessionId),
    Proof(Mac),
    /// Bytes for the peer's agent, which will reply.
    Flight(Vec<u8>),
    /// The handshake made this session. A listener has one last flight to send; a caller's is
    /// empty.
    Established(SessionId, Vec<u8>),
    Done,
    /// The proof is valid. It comes from this peer, whose right to the key lasts this long.
    Verified(Identity, Lease),
    Epoch(Epoch),
    Lease(Lease),
    Keys(Result<KeyResponse, KeyError>),
    /// The process must send this back, which shows that its pid is still its own.
    Challenge(Nonce),
    /// The process may manage keys, as a user outside any job.
    OutsideJob,
    /// Another handshake may make this one needless.
    Wait,
    /// The addresses in the node's certificate, or only those that IPsec protects if it protects any.
    Addresses(Vec<IpAddr>),
    /// The agent has cut the delegated connections with this key and peer, as far as it could.
    Cut(Key, Option<Identity>, DenyReason),
}

/// An established connection that the agent may have to cut.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Delegation {
    pub attempt: Attempt,
    pub peer: Option<Identity>,
    /// The end of the connection's first lease, which holds if the agent can't renew it.
    pub until: SystemTime,
    pub transport: Transport,
}

/// What carries a connection. Descriptors have the numbers that they have in the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Transport {
    /// The descriptor of the device context comes with the first request that names it.
    QueuePair { context: RawFd, handle: u32 },
    /// The descriptor of the TCP socket comes with the request.
    Socket(RawFd),
    /// The agent can only audit that the connection was not cut.
    Unknown,
}

impl From<DenyReason> for Response {
    fn from(reason: DenyReason) -> Self {
        Self::Refused(ProverError::Denied(reason))
    }
}

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_allocvec(message).expect("every message has a postcard encoding")
}

/// Decodes a request or a response, which must fill `bytes`.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    match postcard::take_from_bytes(bytes) {
        Ok((message, [])) => Some(message),
        _ => None,
    }
}
