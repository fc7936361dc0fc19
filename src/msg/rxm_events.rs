//! Turns the events of rxm's connections into those that are safe for rxm.
//!
//! rxm frees a connection when that fails or ends. Once a connection may have carried a message, the
//! [tracker](crate::tracker) decides when that can be.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use libfabric::{Errno, Event, Failure, Id};

use super::connector::Connector;
use super::rxm_data::ConnectData;
use super::rxm_requests::RxmRequests;
use crate::log;
use crate::tracker::{Notice, Tracker};

/// The errors with which this host fails to dial, whoever the peer is.
const SHORTAGES: [(i32, &str); 6] = [
    (libc::EMFILE, "this process has run out of descriptors; raise `ulimit -n`"),
    (libc::ENFILE, "this host has run out of descriptors; raise fs.file-max"),
    (libc::EADDRINUSE, NO_PORT),
    (libc::EADDRNOTAVAIL, NO_PORT),
    (libc::ENOMEM, NO_MEMORY),
    (libc::ENOBUFS, NO_MEMORY),
];
const NO_PORT: &str =
    "this host has no free port at its address; widen net.ipv4.ip_local_port_range";
const NO_MEMORY: &str = "there is no memory for it; check `ulimit -l` and the job's memory limit";

pub struct RxmEvents {
    pub requests: RxmRequests,
    endpoints: HashMap<Id, Endpoint>,
    tracker: Arc<Tracker>,
}

struct Endpoint {
    stage: Stage,
    peer: Option<SocketAddr>,
    is_dialling: bool,
}

/// What rxm takes its connection to be doing.
#[derive(PartialEq)]
enum Stage {
    Connecting,
    Accepting,
    Connected,
}

impl RxmEvents {
    pub fn new(tracker: Arc<Tracker>) -> Self {
        Self {
            requests: RxmRequests::new(tracker.hook.clone()),
            endpoints: HashMap::new(),
            tracker,
        }
    }

    /// Notes rxm's `fi_connect`, or the one that stands in for its `fi_accept`.
    pub fn dialling(&mut self, endpoint: Id, peer: SocketAddr, data: &[u8]) {
        self.requests.sample = ConnectData::parse(data);
        let mut stage = Stage::Connecting;
        if let Some(accepting) = self.endpoints.remove(&endpoint) {
            stage = accepting.stage;
            self.requests.redials.insert(endpoint, peer);
        }
        self.endpoints.insert(endpoint, Endpoint { stage, peer: Some(peer), is_dialling: true });
    }

    /// Notes rxm's `fi_accept` for `peer`, whose request had `data` if it was a real one.
    pub fn accepting(&mut self, endpoint: Id, peer: Option<SocketAddr>, data: Option<&[u8]>) {
        self.requests.sample = data.and_then(ConnectData::parse).or(self.requests.sample);
        self.endpoints
            .insert(endpoint, Endpoint { stage: Stage::Accepting, peer, is_dialling: false });
    }

    pub fn remove(&mut self, endpoint: Id) {
        self.endpoints.remove(&endpoint);
        self.requests.redials.remove(&endpoint);
    }

    /// What rxm gets now for `event`.
    pub fn translate(&mut self, event: Event, connector: &mut Connector) -> Option<Event> {
        if matches!(event, Event::Request { .. }) {
            self.requests.waiting.push_back(event);
            return None;
        }
        let Some((id, endpoint)) =
            event.subject().and_then(|id| Some((id, self.endpoints.get_mut(&id)?)))
        else {
            return Some(event);
        };
        self.requests.redials.remove(&id);
        let dialled = endpoint.peer.filter(|_| endpoint.is_dialling);
        endpoint.is_dialling = false;
        let is_connecting = endpoint.stage == Stage::Connecting;
        match &event {
            Event::Connected { .. } => {
                endpoint.stage = Stage::Connected;
                return Some(event);
            }
            // A reject with data is rxm's own, after which the peer's connection is used.
            Event::Failed(Failure { errno, data, .. }) if data.is_empty() => {
                if let Some(peer) = dialled {
                    self.report_failed_dial(peer, *errno);
                }
            }
            _ => {}
        }
        if is_connecting { Some(event) } else { self.end(id, connector) }
    }

    /// What rxm gets next, now that it has acted on all its earlier events.
    pub fn next(&mut self, connector: &mut Connector) -> Option<Event> {
        while let Some(notice) = self.tracker.next_notice() {
            let event = match notice {
                Notice::Broken(endpoint) => self.end(endpoint, connector),
                Notice::Released(endpoint) => Some(Event::Shutdown { endpoint }),
                Notice::Wanted(endpoint) => self.redial(endpoint, connector),
            };
            if event.is_some() {
                return event;
            }
        }
        self.requests.next()
    }

    /// Leaves a connection to the tracker. If rxm is accepting it, rxm is told that this is done.
    fn end(&mut self, id: Id, connector: &mut Connector) -> Option<Event> {
        connector.abandon(id)?.hand_to_tracker();
        self.requests.redials.remove(&id);
        let endpoint =
            self.endpoints.get_mut(&id).filter(|endpoint| endpoint.stage == Stage::Accepting)?;
        endpoint.stage = Stage::Connected;
        Some(Event::Connected { endpoint: id, data: Vec::new() })
    }

    fn redial(&mut self, endpoint: Id, connector: &mut Connector) -> Option<Event> {
        let peer = self.endpoints.get(&endpoint)?.peer?;
        let domain = connector.abandon(endpoint)?.domain().ok()?;
        self.requests
            .redial(&domain, peer)
            .inspect_err(|errno| self.report_failed_dial(peer, *errno))
            .ok()
    }

    /// rxm would dial again and again, and the application would see only `FI_EAGAIN`. That is
    /// right only for a peer that has yet to start, or that was too busy to answer.
    fn report_failed_dial(&self, peer: SocketAddr, mut errno: Errno) {
        let hook = &self.tracker.hook;
        if let Some((_, why)) = SHORTAGES.iter().find(|(shortage, _)| *shortage == errno.0) {
            log::once(format_args!("a connection could not be made, because {why}"));
        } else if errno == Errno::CONNRESET || hook.peer_at(peer).is_none() {
            return;
        } else {
            // The cores have various errors for an address at which nobody is.
            errno = Errno::CONNREFUSED;
        }
        hook.report_failed_dial(peer, errno);
        hook.connections_changed();
    }
}
