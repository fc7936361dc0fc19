//! The door's side of other processes' connections: answers knocks, and judges requests.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use authkey_io::host;
use authkey_proto::listener::{self, Listener, Reply};
use authkey_proto::wire::Message;

use super::quarantine::{Link, News, Quarantine};
use super::relay::Relay;
use super::{Admission, Deliver, Port};
use crate::abi::{Errno, Info, Result};
use crate::credentials::Credentials;
use crate::report;

/// One listener, as the door sees it.
pub struct Station {
    pub port: Arc<Port>,
    pub protocol: Listener,
    pub deliver: Deliver,
}

/// The callers in quarantine whose agents are shaking hands with ours.
pub struct Guests {
    credentials: &'static Credentials,
    relays: HashMap<Link, Relay>,
}

impl Guests {
    pub fn new(credentials: &'static Credentials) -> Self {
        Self { credentials, relays: HashMap::new() }
    }

    /// Acts on a connection request that the core reported.
    pub fn receive(
        &mut self,
        quarantine: &mut Quarantine,
        station: &mut Station,
        info: Info,
        data: &[u8],
    ) {
        let result = match listener::is_knock(data) {
            true => self.answer(quarantine, station, info, data),
            false => self.judge(quarantine, station, info, data),
        };
        if let Err(errno) = result {
            report::trace(format_args!("a connection request was dropped: {errno:?}"));
        }
    }

    pub fn hear(&mut self, quarantine: &mut Quarantine, link: Link, news: News) {
        let ended = match (self.relays.get_mut(&link), news) {
            (Some(relay), News::Received(message)) => {
                relay.hear(quarantine, link, &message).is_some()
            }
            (_, news) => matches!(news, News::Ended(..)),
        };
        if ended {
            self.relays.remove(&link);
        }
    }

    fn answer(
        &mut self,
        quarantine: &mut Quarantine,
        station: &mut Station,
        info: Info,
        data: &[u8],
    ) -> Result<()> {
        let caller = info.view().destination();
        let link = quarantine.admit(&station.port, info)?;
        let mut reply = || {
            // Only the accepting endpoint knows which address of a wildcard listener was dialled.
            let ends = (caller.ok_or(Errno::INVAL)?, quarantine.name(link)?);
            match station.protocol.knocked(
                self.credentials,
                ends,
                data,
                host::random()?,
                Instant::now(),
            ) {
                Reply::Last(data) => quarantine.accept(link, &data, true),
                Reply::Handshake(data, attempt) => {
                    quarantine.expect(link)?;
                    quarantine.accept(link, &data, false)?;
                    self.relays.insert(link, Relay::new(self.credentials, attempt));
                    Ok(())
                }
            }
        };
        reply().inspect_err(|_| quarantine.close(link))
    }

    fn judge(
        &self,
        quarantine: &mut Quarantine,
        station: &mut Station,
        info: Info,
        data: &[u8],
    ) -> Result<()> {
        let (Some(caller), Ok(local)) = (info.view().destination(), station.port.name()) else {
            quarantine.turn_away(&station.port, info, &[]);
            return Err(Errno::INVAL);
        };
        match station.protocol.called(self.credentials, (caller, local), data, Instant::now()) {
            Ok((admitted, data)) => {
                (station.deliver)(Admission { admitted, info, data: data.to_vec() })
            }
            Err(reason) => {
                quarantine.turn_away(&station.port, info, &Message::Denied(reason).encode());
                Ok(())
            }
        }
    }
}
