//! What a proof covers, and who makes it.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use hmac::{Hmac, KeyInit, Mac as _};
use serde::{Deserialize, Serialize};
use sha2::Sha256;
use zeroize::Zeroizing;

use crate::wire::{self, Mac, Nonce, SessionId, Ticket};
use crate::{Denial, DenyReason, Identity, Key, Lease, Method, Methods};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Caller,
    Listener,
}

/// One end's view of an attempt to connect: what its audit record will say.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attempt {
    /// Our end.
    pub role: Role,
    /// The caller's address. The caller itself may not know it until its knock is answered, and
    /// leaves the IP unspecified until then.
    pub caller: SocketAddr,
    /// The address that the caller connected to.
    pub listener: SocketAddr,
    pub key: Key,
    /// The method in use, once known.
    pub method: Option<Method>,
    /// The knock's nonce, once known. Both ends' records name the connection by it.
    pub nonce: Option<Nonce>,
}

impl Attempt {
    pub fn local(&self) -> SocketAddr {
        match self.role {
            Role::Caller => self.caller,
            Role::Listener => self.listener,
        }
    }

    pub fn peer(&self) -> SocketAddr {
        match self.role {
            Role::Caller => self.listener,
            Role::Listener => self.caller,
        }
    }
}

/// The message that a proof belongs to. The value is its type byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[repr(u8)]
pub enum Step {
    Knock = wire::KNOCK,
    Answer = wire::ANSWER,
    Connect = wire::CONNECT,
    Accept = wire::ACCEPT,
    Reject = wire::REJECT,
}

impl Step {
    pub fn sender(self) -> Role {
        match self {
            Self::Knock | Self::Connect => Role::Caller,
            Self::Answer | Self::Accept | Self::Reject => Role::Listener,
        }
    }

    /// Whether checking this message's proof allows the connection at the receiving end.
    pub fn is_decisive(self) -> bool {
        matches!(self, Self::Connect | Self::Accept)
    }
}

/// Everything that one proof vouches for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Statement {
    pub step: Step,
    pub attempt: Attempt,
    /// The methods that the caller listed.
    pub offered: Methods,
    /// The agents' session under `tpm`; zero otherwise.
    pub session: SessionId,
    pub core: String,
    /// The listener's ticket; zero in a knock.
    pub ticket: Ticket,
    /// The proof of the message before; zero in a knock.
    pub previous: Mac,
    /// The application's connection data in this message.
    pub user_data: Vec<u8>,
}

impl Statement {
    pub(crate) fn knock(
        attempt: Attempt,
        offered: Methods,
        session: SessionId,
        core: &str,
    ) -> Self {
        Self {
            step: Step::Knock,
            attempt,
            offered,
            session,
            core: core.to_owned(),
            ticket: Ticket::default(),
            previous: Mac::default(),
            user_data: Vec::new(),
        }
    }

    /// The statement of the message after this one, whose proof was `previous`.
    pub(crate) fn next(&self, step: Step, previous: Mac, user_data: &[u8]) -> Self {
        Self { step, previous, user_data: user_data.to_vec(), ..self.clone() }
    }

    fn absorb(&self, hmac: &mut Hmac<Sha256>) {
        let attempt = &self.attempt;
        let method = attempt.method.map_or(0, |method| method as u8);
        // A caller whose socket is not yet bound can't know its own IP.
        let caller = match self.step {
            Step::Knock => [0; 16],
            _ => octets(attempt.caller.ip()),
        };
        hmac.update(b"authkey 1 proof\0");
        hmac.update(&[self.step as u8, self.offered.0, method]);
        hmac.update(&self.session);
        hmac.update(&attempt.nonce.unwrap_or_default());
        hmac.update(&self.ticket);
        hmac.update(&self.previous);
        hmac.update(&octets(attempt.listener.ip()));
        hmac.update(&attempt.listener.port().to_be_bytes());
        hmac.update(&caller);
        for field in [self.core.as_bytes(), attempt.key.digest(), &self.user_data] {
            hmac.update(&(field.len() as u64).to_be_bytes());
            hmac.update(field);
        }
    }
}

fn octets(ip: IpAddr) -> [u8; 16] {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    }
}

#[derive(Clone)]
pub struct Secret(Zeroizing<[u8; 32]>);

impl Secret {
    /// Takes 32 uniformly random bytes.
    pub fn new(bytes: [u8; 32]) -> Self {
        Self(Zeroizing::new(bytes))
    }

    /// The "secret" of [`Method::None`], which everyone knows.
    pub fn public() -> Self {
        Self::new([0; 32])
    }

    pub fn prove(&self, statement: &Statement) -> Mac {
        let mut hmac = self.hmac();
        statement.absorb(&mut hmac);
        *hmac.finalize().into_bytes().first_chunk().expect("SHA-256 is longer than a proof")
    }

    /// Checks, in constant time, that `mac` proves `statement`.
    pub fn verify(&self, statement: &Statement, mac: &Mac) -> Result<(), DenyReason> {
        let mut hmac = self.hmac();
        statement.absorb(&mut hmac);
        hmac.verify_truncated_left(mac).map_err(|_| DenyReason::BadProof)
    }

    /// A name for `key` in audit records. Without this secret it doesn't help to guess the key.
    pub fn key_id(&self, key: &Key) -> String {
        match key {
            Key::Default => "default".to_owned(),
            Key::Shared(key) => key.id(),
            Key::Chosen(digest) => {
                let hmac = self.hmac().chain_update(b"authkey 1 key id\0").chain_update(digest);
                hex::encode(&hmac.finalize().into_bytes()[..8])
            }
        }
    }

    fn hmac(&self) -> Hmac<Sha256> {
        Hmac::new_from_slice(self.0.as_slice()).expect("HMAC takes a key of any length")
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ProverError {
    /// The session is unknown or over. Nothing is decided: a new handshake may make another.
    NoSession,
    /// The connection is denied, and the prover has audited that.
    Denied(DenyReason),
}

/// Holds a process's secrets, and writes its audit trail.
pub trait Prover {
    /// The methods that this process accepts: at least one.
    fn methods(&self) -> Methods;

    /// A session that a caller may try for this attempt under [`Method::Tpm`].
    fn find_session(&self, attempt: &Attempt) -> Result<SessionId, ProverError>;

    /// Proves one of our messages.
    fn prove(&self, statement: &Statement) -> Result<Mac, ProverError>;

    /// Checks one of the peer's. Success at a [decisive](Step::is_decisive) step is audited as
    /// `allow`. Only [`Method::Tpm`] says who the peer is, and gives a lease.
    fn verify(
        &self,
        statement: &Statement,
        mac: &Mac,
    ) -> Result<Option<(Identity, Lease)>, ProverError>;

    /// Audits a denial that the other calls didn't decide.
    fn denied(&self, attempt: &Attempt, denial: Denial);
}

/// What the last proof of a connection established.
#[derive(Clone, Debug)]
pub struct Proved {
    pub attempt: Attempt,
    /// Who the peer is and for how long it may stay connected, under `tpm`.
    pub peer: Option<(Identity, Lease)>,
}

/// Evidence that the peer has proved its right to a key. Only this crate's checks make one, and
/// the provider needs one to connect or accept an application's endpoint.
#[derive(Debug)]
pub struct Authorized(pub(crate) ());
