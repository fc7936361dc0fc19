//! Decides which connection requests rxm gets, and when.
//!
//! rxm has one connection for each address, and doesn't know that the [tracker](crate::tracker) has
//! kept one which has ended. So the choice between a request and an earlier connection is made here.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;

use libfabric::ep::{EpOrigin, EpRequest};
use libfabric::{Errno, Event, Id, Info, Result};

use super::rxm_data::{ALREADY_CONNECTING, AcceptData, ConnectData};
use crate::credentials::Credentials;
use crate::domain::Domain;
use crate::ep_hook::{EpHook, Peer, Process};
use crate::fabric::{Request, Requests};
use crate::log;

/// rxm's passive endpoint.
pub struct RxmListener {
    pub id: Id,
    pub address: SocketAddr,
    pub info: Arc<Info>,
    pub requests: Arc<Requests>,
    pub credentials: &'static Credentials,
}

pub struct RxmRequests {
    pub listener: Option<RxmListener>,
    /// The requests that rxm has yet to get.
    pub waiting: VecDeque<Event>,
    /// The data of any request that rxm has made or accepted. Most of it is the same for all.
    pub sample: Option<ConnectData>,
    /// The endpoints that are dialling a peer again, each with its address.
    pub redials: HashMap<Id, SocketAddr>,
    hook: Arc<EpHook>,
}

enum Verdict {
    Pass,
    /// rxm must give up the connection that it has.
    Replace,
    Wait,
    Reject(&'static [u8]),
}

impl RxmRequests {
    pub fn new(hook: Arc<EpHook>) -> Self {
        Self {
            listener: None,
            waiting: VecDeque::new(),
            sample: None,
            redials: HashMap::new(),
            hook,
        }
    }

    /// The next request for rxm, which must have acted on all its earlier events.
    pub fn next(&mut self) -> Option<Event> {
        let listener = self.listener.as_ref()?;
        let mut index = 0;
        while let Some(Event::Request { info, .. }) = self.waiting.get(index) {
            let handle = info.view().handle()?;
            let request = listener.requests.get(handle)?;
            match self.judge(listener, &request) {
                Verdict::Pass => return self.waiting.remove(index),
                Verdict::Replace => {
                    let Event::Request { listener, info, .. } = self.waiting.remove(index)? else {
                        return None;
                    };
                    let data = ConnectData::parse(&request.data)?.replacing(request.caller.port());
                    return Some(Event::Request { listener, info, data: data.0.to_vec() });
                }
                Verdict::Wait => index += 1,
                Verdict::Reject(data) => {
                    self.waiting.remove(index);
                    listener.requests.remove(handle);
                    let _ = request.reject(listener.credentials, data);
                }
            }
        }
        None
    }

    fn judge(&self, listener: &RxmListener, request: &Request) -> Verdict {
        let Some(data) = ConnectData::parse(&request.data) else { return Verdict::Reject(&[]) };
        let caller = request.caller;
        if self.redials.values().any(|address| *address == caller) {
            // The caller's rxm chooses between two crossed connections in this way too.
            let is_lower =
                (caller.ip(), caller.port()) < (listener.address.ip(), listener.address.port());
            return if is_lower { Verdict::Reject(&ALREADY_CONNECTING) } else { Verdict::Replace };
        }
        let Some(known) = self.hook.peer_at(caller) else { return Verdict::Pass };
        if known.has_left() {
            return Verdict::Replace;
        }
        if known.identity != Peer::new(request.admitted.proved(), caller).identity {
            // rxm would send that job's messages to this one.
            log::once(format_args!(
                "a caller was turned away: another job is connected as {caller}"
            ));
            return Verdict::Reject(&[]);
        }
        match known.process {
            // It has closed that connection, whose end comes behind messages that are still unread.
            Some(Process::Caller(process)) if process == data.process() => Verdict::Wait,
            Some(Process::Listener(process)) if process == data.process() => {
                Verdict::Reject(&ALREADY_CONNECTING)
            }
            _ => Verdict::Replace,
        }
    }

    /// A request in the name of `peer`, whose connection has ended. rxm opens a new endpoint for it,
    /// and when rxm accepts, that endpoint dials the peer.
    pub fn redial(&self, domain: &Domain, peer: SocketAddr) -> Result<Event> {
        let (Some(listener), Some(sample)) = (&self.listener, self.sample) else {
            return Err(Errno::BADSTATE);
        };
        if peer == listener.address {
            return Err(Errno::NOTCONN);
        }
        let mut info = listener.info.view().duplicate()?;
        let mut source = listener.address;
        source.set_port(0);
        info.set_addresses(Some(source), peer)?;
        // rxm would free the connection if it could not open the endpoint, so that is tried first.
        let trial = domain.fabric.core.provider.info_for(info.view())?;
        EpRequest::default().open_in(&domain.keys.lower, trial, EpOrigin::Nothing)?;
        let data = sample.replacing(peer.port()).0.to_vec();
        Ok(Event::Request { listener: listener.id, info, data })
    }

    /// The data with which such an endpoint dials.
    pub fn redial_data(&self, accept: &[u8]) -> Option<ConnectData> {
        let port = self.listener.as_ref()?.address.port();
        Some(self.sample?.reversed(port, &AcceptData::parse(accept)?))
    }
}
