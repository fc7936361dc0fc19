//! The door's side of other processes' connections: answers knocks, and judges requests.

mod by_accept;
mod by_reject;

use std::sync::Arc;
use std::time::Instant;

use authkey_proto::DenyReason;
use authkey_proto::listener::{self, Listener};
use authkey_proto::wire::Message;

use self::by_accept::Guests;
use self::by_reject::Callers;
use super::quarantine::{Link, News, Quarantine};
use super::{Admission, Deliver, Manner, Port};
use crate::abi::{Errno, Info, Result};
use crate::credentials::Credentials;
use crate::report;

/// One listener, as the door sees it.
pub struct Station {
    pub port: Arc<Port>,
    pub protocol: Listener,
    pub deliver: Deliver,
}

pub struct Answering {
    credentials: &'static Credentials,
    strangers: Strangers,
}

/// The callers that have yet to prove themselves.
enum Strangers {
    ByAccept(Guests),
    ByReject(Box<Callers>),
}

impl Answering {
    pub fn new(credentials: &'static Credentials, manner: Manner) -> Self {
        let strangers = match manner {
            Manner::ByAccept => Strangers::ByAccept(Guests::new(credentials)),
            Manner::ByReject => Strangers::ByReject(Callers::new(credentials).into()),
        };
        Self { credentials, strangers }
    }

    /// Acts on a connection request that the core reported.
    pub fn receive(
        &mut self,
        quarantine: &mut Quarantine,
        station: &mut Station,
        info: Info,
        data: &[u8],
    ) {
        let result = match (&mut self.strangers, listener::is_knock(data), Message::decode(data)) {
            (Strangers::ByAccept(guests), true, _) => {
                guests.answer(quarantine, station, info, data)
            }
            (Strangers::ByReject(callers), true, _) => {
                let answer = callers.answer(station, info.view(), data);
                reject(&station.port, &info, answer.as_deref().unwrap_or_default())
                    .and(answer.map(drop))
            }
            (Strangers::ByReject(callers), _, Ok(Message::Fragment(piece))) => {
                reject(&station.port, &info, &callers.converse(info.view(), piece))
            }
            _ => self.judge(quarantine, station, info, data),
        };
        if let Err(errno) = result {
            report::trace(format_args!("a connection request was dropped: {errno:?}"));
        }
    }

    pub fn hear(&mut self, quarantine: &mut Quarantine, link: Link, news: News) {
        if let Strangers::ByAccept(guests) = &mut self.strangers {
            guests.hear(quarantine, link, news);
        }
    }

    /// Refuses a request that anyone could have made, with `data` where that is safe.
    pub fn turn_away(
        &self,
        quarantine: &mut Quarantine,
        port: &Arc<Port>,
        info: Info,
        data: &[u8],
    ) -> Result<()> {
        match self.strangers {
            Strangers::ByReject(_) => reject(port, &info, data),
            // verbs 1.17 leaks a connection id at every reject. Closing an endpoint that has taken
            // the request refuses it too, without the data.
            Strangers::ByAccept(_) => {
                quarantine.admit(port, info).map(|link| quarantine.close(link))
            }
        }
    }

    fn judge(
        &self,
        quarantine: &mut Quarantine,
        station: &mut Station,
        info: Info,
        data: &[u8],
    ) -> Result<()> {
        let (Some(caller), Ok(local)) = (info.view().destination(), station.port.name()) else {
            return self.turn_away(quarantine, &station.port, info, &[]);
        };
        use DenyReason::{Malformed, NotAuthkey, UnknownTicket};
        match station.protocol.on_connect(self.credentials, (caller, local), data, Instant::now()) {
            Ok((admitted, data)) => {
                (station.deliver)(Admission { admitted, info, data: data.to_vec() })
            }
            Err(reason @ (NotAuthkey | Malformed | UnknownTicket)) => {
                self.turn_away(quarantine, &station.port, info, &Message::Denied(reason).encode())
            }
            // It had a ticket, so it knocked with proof, and will redial for ever unless told why.
            Err(reason) => reject(&station.port, &info, &Message::Denied(reason).encode()),
        }
    }
}

/// `request` must be one that the core has just reported on `port`.
fn reject(port: &Port, request: &Info, data: &[u8]) -> Result<()> {
    // SAFETY: nobody has accepted or rejected it yet.
    unsafe { port.reject(request.view().handle().ok_or(Errno::INVAL)?, data) }
}
