//! Answers knocks by accepting them into quarantine: see [`Manner`](crate::door::Manner).

use std::collections::HashMap;
use std::time::Instant;

use authkey_io::host;
use authkey_proto::listener::KnockReply;
use authkey_proto::wire::Message;

use super::Station;
use crate::abi::{Errno, Info, Result};
use crate::credentials::Credentials;
use crate::door::quarantine::{Link, News, Quarantine};
use crate::door::relay::{Relay, Turn};

/// The callers in quarantine whose agents are shaking hands with ours.
pub struct Guests {
    credentials: &'static Credentials,
    relays: HashMap<Link, Relay>,
}

impl Guests {
    pub fn new(credentials: &'static Credentials) -> Self {
        Self { credentials, relays: HashMap::new() }
    }

    pub fn answer(
        &mut self,
        quarantine: &mut Quarantine,
        station: &mut Station,
        request: Info,
        knock: &[u8],
    ) -> Result<()> {
        let caller = request.view().destination();
        let link = quarantine.admit(&station.port, request)?;
        let mut reply = || {
            // Only the accepting endpoint knows which address of a wildcard listener was dialled.
            let ends = (caller.ok_or(Errno::INVAL)?, quarantine.name(link)?);
            match station.protocol.on_knock(
                self.credentials,
                ends,
                knock,
                host::random()?,
                Instant::now(),
            ) {
                KnockReply::Last(data) => quarantine.accept(link, &data, true),
                KnockReply::Handshake(data, attempt) => {
                    quarantine.expect(link)?;
                    quarantine.accept(link, &data, false)?;
                    self.relays.insert(link, Relay::new(self.credentials, attempt));
                    Ok(())
                }
            }
        };
        reply().inspect_err(|_| quarantine.close(link))
    }

    pub fn hear(&mut self, quarantine: &mut Quarantine, link: Link, news: News) {
        let goes_on = match (self.relays.get_mut(&link), news) {
            (Some(relay), News::Received(message)) => match relay.hear(Message::decode(&message)) {
                Turn::Reply(message) => quarantine.ask(link, &message).is_ok(),
                Turn::Over(_, last) => {
                    quarantine.part(link, last);
                    false
                }
            },
            (_, news) => matches!(news, News::Connected(_)),
        };
        if !goes_on {
            self.relays.remove(&link);
        }
    }
}
