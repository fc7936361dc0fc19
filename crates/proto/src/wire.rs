//! The bytes of each message, as `docs/protocol.md` specifies them.

use crate::{DenyReason, Method, Methods};

/// HMAC-SHA-256, truncated to its first 16 bytes.
pub type Mac = [u8; 16];
/// The caller's random contribution.
pub type Nonce = [u8; 16];
/// The listener's random contribution, which also admits one connection.
pub type Ticket = [u8; 14];
/// The public name of a session between two agents.
pub type SessionId = [u8; 16];

/// The protocol version that a knock announces.
pub const VERSION: u8 = 1;
/// The most that authkey puts in front of an application's connection data.
pub const MAX_PREFIX: usize = 1 + size_of::<Ticket>() + size_of::<Mac>();
/// The most of a message that one [`Fragment`] holds: it must fit tcp's 256 bytes of connection data.
pub const MAX_FRAGMENT: usize = 256 - 2 - size_of::<Nonce>();
/// The most TLS that one [`Message::Flight`] carries.
pub const MAX_FLIGHT: usize = MAX_MESSAGE - 1;
pub const MAX_MESSAGE: usize = 8192;

pub(crate) const KNOCK: u8 = 0xa1;
pub(crate) const ANSWER: u8 = 0xa2;
const NO_SESSION: u8 = 0xa3;
const OTHER_METHODS: u8 = 0xa4;
const DENIED: u8 = 0xa5;
pub(crate) const CONNECT: u8 = 0xa6;
pub(crate) const ACCEPT: u8 = 0xa7;
pub(crate) const REJECT: u8 = 0xa8;
const FLIGHT: u8 = 0xa9;
const FRAGMENT: u8 = 0xaa;

pub const NO_SESSION_ID: SessionId = [0; 16];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Knock {
    /// Every method that the caller accepts.
    pub offered: Methods,
    /// The method that made `mac`.
    pub method: Method,
    /// The session that made `mac`, under `tpm`.
    pub session: SessionId,
    pub nonce: Nonce,
    /// The proof; zero under `tpm` with no session.
    pub mac: Mac,
}

/// Part of a message, sent as connect or reject data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fragment<'a> {
    /// The nonce of the knock that began the exchange.
    pub nonce: Nonce,
    /// Whether it completes a message.
    pub last: bool,
    /// Empty when it is the other end's turn.
    pub bytes: &'a [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message<'a> {
    /// Connect data from a throwaway endpoint.
    Knock(Knock),
    /// The listener's ticket and proof.
    Answer(Ticket, Mac),
    /// The listener wants a handshake between the agents first.
    NoSession,
    /// The listener's methods, when the knock didn't use the strongest common one.
    OtherMethods(Methods),
    /// A refusal, which nothing proves.
    Denied(DenyReason),
    /// Connect data on an application's endpoint, with the application's own behind it.
    Connect(Ticket, Mac, &'a [u8]),
    /// Accept data, with the application's own behind it.
    Accept(Mac, &'a [u8]),
    /// Reject data, with the application's own behind it.
    Reject(Mac, &'a [u8]),
    /// One turn of the agents' handshake.
    Flight(&'a [u8]),
    /// Part of a flight or a denial.
    Fragment(Fragment<'a>),
}

impl<'a> Message<'a> {
    /// Parses what a peer sent. The error is the reason to deny it.
    pub fn decode(bytes: &'a [u8]) -> Result<Self, DenyReason> {
        let Some((&kind, rest)) = bytes.split_first() else {
            return Err(DenyReason::NotAuthkey);
        };
        let mut reader = Reader(rest);
        let message = match kind {
            KNOCK => Self::Knock(reader.knock()?),
            ANSWER => Self::Answer(reader.array()?, reader.array()?),
            NO_SESSION => Self::NoSession,
            OTHER_METHODS => Self::OtherMethods(Methods(reader.byte()?)),
            DENIED => Self::Denied(DenyReason::from_code(reader.byte()?)),
            CONNECT => Self::Connect(reader.array()?, reader.array()?, reader.rest()),
            ACCEPT => Self::Accept(reader.array()?, reader.rest()),
            REJECT => Self::Reject(reader.array()?, reader.rest()),
            FLIGHT => Self::Flight(reader.rest()),
            FRAGMENT => Self::Fragment(Fragment {
                nonce: reader.array()?,
                last: reader.flag()?,
                bytes: reader.rest(),
            }),
            _ => return Err(DenyReason::NotAuthkey),
        };
        if !reader.0.is_empty() || bytes.len() > MAX_MESSAGE {
            return Err(DenyReason::Malformed);
        }
        Ok(message)
    }

    pub fn encode(&self) -> Vec<u8> {
        match self {
            Self::Knock(knock) => {
                let head = [KNOCK, VERSION, knock.offered.0, knock.method as u8];
                [&head[..], &knock.session, &knock.nonce, &knock.mac].concat()
            }
            Self::Answer(ticket, mac) => [&[ANSWER][..], ticket, mac].concat(),
            Self::NoSession => vec![NO_SESSION],
            Self::OtherMethods(methods) => vec![OTHER_METHODS, methods.0],
            Self::Denied(reason) => vec![DENIED, *reason as u8],
            Self::Connect(ticket, mac, data) => [&[CONNECT][..], ticket, mac, data].concat(),
            Self::Accept(mac, data) => [&[ACCEPT][..], mac, data].concat(),
            Self::Reject(mac, data) => [&[REJECT][..], mac, data].concat(),
            Self::Flight(bytes) => [&[FLIGHT][..], bytes].concat(),
            Self::Fragment(fragment) => {
                [&[FRAGMENT][..], &fragment.nonce, &[fragment.last.into()], fragment.bytes].concat()
            }
        }
    }
}

/// Takes fields from the front of a message, and fails where it ends.
struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn array<const N: usize>(&mut self) -> Result<[u8; N], DenyReason> {
        let (field, rest) = self.0.split_first_chunk().ok_or(DenyReason::Malformed)?;
        self.0 = rest;
        Ok(*field)
    }

    fn byte(&mut self) -> Result<u8, DenyReason> {
        self.array().map(|[byte]| byte)
    }

    fn flag(&mut self) -> Result<bool, DenyReason> {
        match self.byte()? {
            byte @ (0 | 1) => Ok(byte == 1),
            _ => Err(DenyReason::Malformed),
        }
    }

    fn rest(&mut self) -> &'a [u8] {
        std::mem::take(&mut self.0)
    }

    fn knock(&mut self) -> Result<Knock, DenyReason> {
        if self.byte()? != VERSION {
            return Err(DenyReason::Version);
        }
        Ok(Knock {
            offered: Methods(self.byte()?),
            method: Method::from_bit(self.byte()?).ok_or(DenyReason::NoCommonMethod)?,
            session: self.array()?,
            nonce: self.array()?,
            mac: self.array()?,
        })
    }
}
