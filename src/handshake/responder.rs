//! The listener's side of a handshake. It replies to knocks, and allows or denies each request.

mod via_accept;
mod via_reject;

use std::io;
use std::time::Instant;

use authkey_proto::DenyReason;
use authkey_proto::listener;
use authkey_proto::wire::Message;
use libfabric::pep::Incoming;
use libfabric::{Errno, Result};

use self::via_accept::ViaAccept;
use self::via_reject::ViaReject;
use super::listener::{Authorization, ListenerEntry};
use super::quarantine::{ConnEvent, ConnId, Quarantine};
use crate::core_provider::ReplyVia;
use crate::credentials::Credentials;
use crate::log;

pub struct Responder {
    credentials: &'static Credentials,
    strangers: Strangers,
}

/// The callers that have yet to prove themselves.
enum Strangers {
    ViaAccept(ViaAccept),
    ViaReject(Box<ViaReject>),
}

impl Responder {
    pub fn new(credentials: &'static Credentials, reply_via: ReplyVia) -> Self {
        let strangers = match reply_via {
            ReplyVia::Accept => Strangers::ViaAccept(ViaAccept::new(credentials)),
            ReplyVia::Reject => Strangers::ViaReject(Box::new(ViaReject::new(credentials))),
        };
        Self { credentials, strangers }
    }

    /// Acts on a connection request that the core has reported.
    pub fn handle_request(
        &mut self,
        quarantine: &mut Quarantine,
        entry: &mut ListenerEntry,
        incoming: Incoming,
    ) {
        let is_knock = listener::is_knock(&incoming.data);
        let result = match (&mut self.strangers, Message::decode(&incoming.data)) {
            (Strangers::ViaAccept(strangers), _) if is_knock => {
                strangers.reply(quarantine, entry, incoming)
            }
            (Strangers::ViaReject(strangers), _) if is_knock => {
                let reply = strangers.reply(entry, &incoming);
                incoming.request.reject(reply.as_deref().unwrap_or_default()).and(reply.map(drop))
            }
            (Strangers::ViaReject(strangers), Ok(Message::Fragment(fragment))) => {
                incoming.request.reject(&strangers.handle_fragment(incoming.info.view(), fragment))
            }
            _ => self.allow_or_deny(quarantine, entry, incoming),
        };
        match result {
            Ok(()) => {}
            Err(errno @ (Errno::MFILE | Errno::NFILE)) => report_shortage(errno),
            Err(errno) => log::debug(format_args!("a connection request was dropped: {errno:?}")),
        }
    }

    pub fn handle_event(&mut self, quarantine: &mut Quarantine, id: ConnId, event: ConnEvent) {
        if let Strangers::ViaAccept(strangers) = &mut self.strangers {
            strangers.handle_event(quarantine, id, event);
        }
    }

    /// Refuses a request that anyone could have made, with `data` where that is safe.
    pub fn refuse_stranger(
        &self,
        quarantine: &mut Quarantine,
        incoming: Incoming,
        data: &[u8],
    ) -> Result<()> {
        match self.strangers {
            Strangers::ViaReject(_) => incoming.request.reject(data),
            // A reject would leak. Closing an endpoint that has taken the request refuses it too.
            Strangers::ViaAccept(_) => {
                quarantine.take_request(incoming).map(|id| quarantine.close(id))
            }
        }
    }

    /// Denies a request, whatever it holds, because the process has no descriptor for a connection.
    pub fn deny_for_shortage(&self, entry: &ListenerEntry, incoming: &Incoming) -> Result<()> {
        let ends = (incoming.info.view().destination().ok_or(Errno::INVAL)?, entry.pep.name()?);
        let data = entry.protocol.deny(self.credentials, ends, DenyReason::NoDescriptors);
        incoming.request.reject(&data)
    }

    /// Checks the proof in a request for one of the application's endpoints.
    fn allow_or_deny(
        &self,
        quarantine: &mut Quarantine,
        entry: &mut ListenerEntry,
        incoming: Incoming,
    ) -> Result<()> {
        use DenyReason::{Malformed, NotAuthkey, UnknownTicket};

        let (Some(caller), Ok(local)) = (incoming.info.view().destination(), entry.pep.name())
        else {
            return self.refuse_stranger(quarantine, incoming, &[]);
        };
        match entry.protocol.on_connect(
            self.credentials,
            (caller, local),
            &incoming.data,
            Instant::now(),
        ) {
            Ok((admitted, data)) => {
                let incoming = Incoming { data: data.to_vec(), ..incoming };
                (entry.deliver)(Authorization { admitted, incoming })
            }
            Err(reason @ (NotAuthkey | Malformed | UnknownTicket)) => {
                self.refuse_stranger(quarantine, incoming, &Message::Denied(reason).encode())
            }
            // This caller had a ticket, so it knocked with proof. It redials until it is told why not.
            Err(reason) => incoming.request.reject(&Message::Denied(reason).encode()),
        }
    }
}

/// Says that no connection can be accepted, since opening a descriptor fails with `errno`.
pub fn report_shortage(errno: Errno) {
    let cause = io::Error::from_raw_os_error(errno.0);
    let remedy = match errno {
        Errno::MFILE => "raise its limit with `ulimit -n`",
        Errno::NFILE => "have the administrator raise fs.file-max",
        _ => "give it more memory",
    };
    log::once(format_args!("this process can't accept connections: {cause}; {remedy}"));
}
