//! Replies to knocks by accepting them into quarantine. See `ReplyVia::Accept`.

use std::collections::HashMap;
use std::mem;
use std::net::SocketAddr;
use std::time::Instant;

use authkey_io::host;
use authkey_proto::listener::{KnockReply, Listener};
use authkey_proto::wire::Message;
use libfabric::pep::Incoming;
use libfabric::{Errno, Result};

use crate::credentials::Credentials;
use crate::handshake::listener::ListenerEntry;
use crate::handshake::quarantine::{ConnEvent, ConnId, Quarantine};
use crate::handshake::relay::{Relay, Step};

/// The callers in quarantine whose agents are in a handshake with ours.
pub struct ViaAccept {
    credentials: &'static Credentials,
    relays: HashMap<ConnId, Relay>,
}

impl ViaAccept {
    pub fn new(credentials: &'static Credentials) -> Self {
        Self { credentials, relays: HashMap::new() }
    }

    pub fn reply(
        &mut self,
        quarantine: &mut Quarantine,
        entry: &mut ListenerEntry,
        mut incoming: Incoming,
    ) -> Result<()> {
        let caller = incoming.info.view().destination();
        let knock = mem::take(&mut incoming.data);
        let id = quarantine.take_request(incoming)?;
        self.accept(quarantine, id, &mut entry.protocol, caller, &knock)
            .inspect_err(|_| quarantine.close(id))
    }

    fn accept(
        &mut self,
        quarantine: &mut Quarantine,
        id: ConnId,
        protocol: &mut Listener,
        caller: Option<SocketAddr>,
        knock: &[u8],
    ) -> Result<()> {
        // Only the accepting endpoint knows which address of a wildcard listener was dialled.
        let ends = (caller.ok_or(Errno::INVAL)?, quarantine.name(id)?);
        match protocol.on_knock(self.credentials, ends, knock, host::random()?, Instant::now()) {
            KnockReply::Last(data) => quarantine.accept(id, &data, true),
            KnockReply::Handshake(data, attempt) => {
                quarantine.receive(id)?;
                quarantine.accept(id, &data, false)?;
                self.relays.insert(id, Relay::new(self.credentials, attempt));
                Ok(())
            }
        }
    }

    pub fn handle_event(&mut self, quarantine: &mut Quarantine, id: ConnId, event: ConnEvent) {
        let message = match event {
            ConnEvent::Connected(_) => return,
            ConnEvent::Received(message) => Some(message),
            ConnEvent::Rejected(..) | ConnEvent::Ended(_) => None,
        };
        let (Some(mut relay), Some(message)) = (self.relays.remove(&id), message) else { return };
        match relay.receive(Message::decode(&message)) {
            Step::Send(reply) => {
                if quarantine.exchange(id, &reply).is_ok() {
                    self.relays.insert(id, relay);
                }
            }
            Step::Finish(_, last) => quarantine.finish(id, last),
        }
    }
}
