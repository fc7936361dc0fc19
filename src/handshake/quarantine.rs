//! Throwaway connections, in domains that hold none of the application's memory. Whoever is at the
//! other end has proved nothing, so what they can make us hold is bounded in number and in time.

use std::collections::{HashMap, VecDeque};
use std::ffi::CString;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use authkey_proto::wire::MAX_MESSAGE;
use authkey_proto::{PeerTable, PendingPeer};
use libfabric::domain::DomainRequest;
use libfabric::ep::EpOrigin;
use libfabric::eq::Eq;
use libfabric::message_queue::{Completion, MessageEndpoint, MessageQueue};
use libfabric::pep::{ConnRequest, Incoming};
use libfabric::{AsFid, Errno, Event, Fabric, Id, Info, Result};

use crate::core_provider::Quirks;
use crate::sockets::Socket;

/// The most strangers that can have a connection or a handshake. One more evicts another.
pub const MAX_STRANGERS: usize = 256;
/// How long each may keep it.
pub const STRANGER_TIMEOUT: Duration = Duration::from_secs(10);
/// The operations that a connection has posted at once in each direction, with room to spare.
const QUEUE_DEPTH: usize = 4;

/// Names a connection in quarantine. No id is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ConnId(u64);

pub enum ConnEvent {
    /// The peer accepted, with this data.
    Connected(Vec<u8>),
    Received(Vec<u8>),
    /// The peer rejected with this data. The connection, which had this address, is closed.
    Rejected(Vec<u8>, SocketAddr),
    /// The connection failed, and is closed.
    Ended(Errno),
}

struct Conn {
    endpoint: MessageEndpoint,
    peer: IpAddr,
    /// The request that it answers, until that is accepted.
    request: Option<ConnRequest>,
    /// How many of its sends and accepts have not yet left.
    unsent: usize,
    has_posted: bool,
    /// Whether its events go unreported, and it closes when everything has left.
    is_closing: bool,
    /// Whether it is connected from the port of the application's endpoint.
    has_borrowed_port: bool,
}

pub struct Quarantine {
    conns: HashMap<ConnId, Conn>,
    ids: HashMap<Id, ConnId>,
    /// The connections that a stranger could otherwise keep open.
    deadlines: PeerTable<ConnId, ()>,
    events: VecDeque<(ConnId, ConnEvent)>,
    /// There is one domain, with one queue, for each domain name.
    domains: HashMap<CString, Arc<MessageQueue>>,
    eq: Arc<Eq>,
    fabric: Arc<Fabric>,
    last_id: ConnId,
    shares_ports: bool,
    last_descriptor: RawFd,
}

impl Quarantine {
    pub fn new(fabric: &Arc<Fabric>, quirks: &Quirks) -> Result<Self> {
        Ok(Self {
            conns: HashMap::new(),
            ids: HashMap::new(),
            deadlines: PeerTable::new(MAX_STRANGERS),
            events: VecDeque::new(),
            domains: HashMap::new(),
            eq: Arc::new(Eq::pollable(fabric)?),
            fabric: fabric.clone(),
            last_id: ConnId(0),
            shares_ports: quirks.shares_ports,
            last_descriptor: 0,
        })
    }

    /// Connects from the IP of `from`, and if possible from its port, since a firewall may admit no
    /// other. Like the core's own connect, it waits for a silent peer for ever.
    pub fn connect(
        &mut self,
        info: &Info,
        mut from: SocketAddr,
        to: SocketAddr,
        data: &[u8],
    ) -> Result<ConnId> {
        if !self.shares_ports {
            from.set_port(0);
        }
        let has_port = from.port() != 0;
        let mut own_info = info.view().duplicate()?;
        own_info.set_addresses((has_port || !from.ip().is_unspecified()).then_some(from), to)?;
        let id = match self.open(own_info, EpOrigin::Nothing) {
            // Something has begun to listen on the port since the application's endpoint bound it.
            Err(Errno::ADDRINUSE) if has_port => {
                from.set_port(0);
                return self.connect(info, from, to, data);
            }
            result => result?,
        };
        #[expect(clippy::disallowed_methods, reason = "this endpoint is not the application's")]
        let result = self.conn(id)?.endpoint.lower.connect(to, data);
        result.inspect_err(|_| self.close(id))?;
        self.conn(id)?.has_borrowed_port = has_port;
        Ok(id)
    }

    /// Opens an endpoint for a request, which [`accept`](Self::accept) can then answer.
    pub fn take_request(&mut self, Incoming { request, info, .. }: Incoming) -> Result<ConnId> {
        let id = self.open(info, EpOrigin::Request(&request)).inspect_err(|_| {
            let _ = request.reject(&[]);
        })?;
        self.conn(id)?.request = Some(request);
        self.set_deadline(id);
        Ok(id)
    }

    /// Accepts the connection's request with `data`. If that `is_last`, the connection then closes.
    pub fn accept(&mut self, id: ConnId, data: &[u8], is_last: bool) -> Result<()> {
        let conn = self.conn(id)?;
        #[expect(clippy::disallowed_methods, reason = "this endpoint is not the application's")]
        conn.endpoint.lower.accept(conn.request.as_ref().ok_or(Errno::BADSTATE)?, data)?;
        conn.request = None;
        if is_last {
            conn.unsent = 1;
            conn.is_closing = true;
        }
        Ok(())
    }

    /// Our address on the connection.
    pub fn name(&mut self, id: ConnId) -> Result<SocketAddr> {
        self.conn(id)?.endpoint.lower.name()
    }

    /// Posts a receive for one message.
    pub fn receive(&mut self, id: ConnId) -> Result<()> {
        self.post(id, None)
    }

    /// Sends `message`, and posts a receive for the reply. If that fails, the connection is closed.
    pub fn exchange(&mut self, id: ConnId, message: &[u8]) -> Result<()> {
        self.receive(id).and_then(|()| self.post(id, Some(message))).inspect_err(|_| self.close(id))
    }

    /// Sends a last message, if there is one, and closes the connection when that has left.
    pub fn finish(&mut self, id: ConnId, last: Option<Vec<u8>>) {
        if last.is_some_and(|message| self.post(id, Some(&message)).is_ok()) {
            self.close_when_sent(id);
        } else {
            self.close(id);
        }
    }

    /// Lets what is under way on the connection finish, and reports none of it.
    pub fn close_when_sent(&mut self, id: ConnId) {
        if let Ok(conn) = self.conn(id) {
            conn.is_closing = true;
            self.set_deadline(id);
        }
    }

    /// Closes the connection at once, and drops its events.
    pub fn close(&mut self, id: ConnId) {
        self.events.retain(|(subject, _)| *subject != id);
        self.remove(id);
    }

    /// Closes the connection, unless it is still sending its last message.
    pub fn close_unless_sending(&mut self, id: ConnId) {
        if !self.conn(id).is_ok_and(|conn| conn.is_closing) {
            self.close(id);
        }
    }

    /// Asks the core for events, and tells whether there may be more.
    pub fn poll(&mut self) -> Result<bool> {
        let event = self.eq.next()?;
        let has_more = event.is_some();
        let id = event.as_ref().and_then(|event| self.ids.get(&event.subject()?)).copied();
        match (id, event) {
            (Some(id), Some(Event::Connected { data, .. })) => {
                self.report(id, ConnEvent::Connected(data))
            }
            (Some(id), Some(Event::Failed(failure))) => {
                self.peer_closed(id, failure.errno, failure.data)?
            }
            (Some(id), Some(Event::Shutdown { .. })) => {
                self.peer_closed(id, Errno::CONNRESET, Vec::new())?
            }
            _ => {
                for queue in self.domains.values().cloned().collect::<Vec<_>>() {
                    self.complete(queue.drain()?);
                }
            }
        }
        let now = Instant::now();
        while let Some(overdue) = self.deadlines.pop_expired(now) {
            self.end(overdue.key, Errno::TIMEDOUT);
        }
        Ok(has_more)
    }

    /// The next event that [`poll`](Self::poll) has found.
    pub fn next_event(&mut self) -> Option<(ConnId, ConnEvent)> {
        self.events.pop_front()
    }

    /// The descriptors to sleep on, or `FI_EAGAIN` if there are events already.
    pub fn try_wait(&self) -> Result<Vec<RawFd>> {
        if !self.events.is_empty() {
            return Err(Errno::AGAIN);
        }
        self.fabric.try_wait(self.eq.as_fid()?)?;
        let mut fds = vec![self.eq.wait_fd()?.as_raw_fd()];
        for queue in self.domains.values() {
            self.fabric.try_wait(queue.as_fid()?)?;
            fds.push(queue.wait_fd()?.as_raw_fd());
        }
        Ok(fds)
    }

    /// When the next connection runs out of time.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadlines.next_deadline()
    }

    fn conn(&mut self, id: ConnId) -> Result<&mut Conn> {
        self.conns.get_mut(&id).ok_or(Errno::CONNRESET)
    }

    fn open(&mut self, mut info: Info, origin: EpOrigin<'_>) -> Result<ConnId> {
        info.restrict_to_messages(QUEUE_DEPTH);
        let peer = info.view().destination().map_or(Ipv4Addr::UNSPECIFIED.into(), |peer| peer.ip());
        let endpoint = self.queue_for(&info)?.open_endpoint(info, origin)?;
        endpoint.lower.bind(self.eq.clone(), 0)?;
        endpoint.lower.enable()?;

        self.last_id.0 += 1;
        self.ids.insert(endpoint.lower.id(), self.last_id);
        let conn = Conn {
            endpoint,
            peer,
            request: None,
            unsent: 0,
            has_posted: false,
            is_closing: false,
            has_borrowed_port: false,
        };
        self.conns.insert(self.last_id, conn);
        Ok(self.last_id)
    }

    fn queue_for(&mut self, info: &Info) -> Result<Arc<MessageQueue>> {
        let name = info.view().domain_name();
        if let Some(queue) = self.domains.get(name) {
            return Ok(queue.clone());
        }
        let domain = DomainRequest::default().open_in(&self.fabric, info)?;
        let queue = MessageQueue::open(domain, 4 * QUEUE_DEPTH * MAX_STRANGERS, MAX_MESSAGE)?;
        self.domains.insert(name.to_owned(), queue.clone());
        Ok(queue)
    }

    fn post(&mut self, id: ConnId, message: Option<&[u8]>) -> Result<()> {
        let conn = self.conn(id)?;
        conn.endpoint.post(message)?;
        conn.has_posted = true;
        conn.unsent += usize::from(message.is_some());
        Ok(())
    }

    fn set_deadline(&mut self, id: ConnId) {
        if let Some(conn) = self.conns.get(&id)
            && let Some(evicted) = start_timeout(&mut self.deadlines, id, conn.peer, Instant::now())
        {
            self.end(evicted, Errno::TIMEDOUT);
        }
    }

    fn peer_closed(&mut self, id: ConnId, errno: Errno, reject_data: Vec<u8>) -> Result<()> {
        let conn = self.conn(id)?;
        let name = conn.endpoint.lower.name();
        // The peer's last message may be waiting in the completion queue, and must be reported first.
        let completions =
            if conn.has_posted { conn.endpoint.queue().drain() } else { Ok(Vec::new()) };
        let result = completions.map(|completions| self.complete(completions));
        match name {
            Ok(name) if !reject_data.is_empty() => {
                self.report(id, ConnEvent::Rejected(reject_data, name))
            }
            _ => self.report(id, ConnEvent::Ended(errno)),
        }
        self.remove(id);
        result
    }

    fn complete(&mut self, completions: Vec<Completion>) {
        for Completion { endpoint, result } in completions {
            let Some(&id) = self.ids.get(&endpoint) else { continue };
            match result {
                Ok(Some(message)) => self.report(id, ConnEvent::Received(message)),
                Ok(None) => self.sent(id),
                Err(errno) => self.end(id, errno),
            }
        }
    }

    fn report(&mut self, id: ConnId, event: ConnEvent) {
        let Some(conn) = self.conns.get(&id) else { return };
        if !conn.is_closing {
            self.events.push_back((id, event));
        } else if !conn.has_posted && matches!(event, ConnEvent::Connected(_)) {
            self.sent(id);
        }
    }

    /// Notes that a send or an accept has left.
    fn sent(&mut self, id: ConnId) {
        if let Ok(conn) = self.conn(id) {
            conn.unsent = conn.unsent.saturating_sub(1);
            if conn.is_closing && conn.unsent == 0 {
                self.remove(id);
            }
        }
    }

    fn end(&mut self, id: ConnId, errno: Errno) {
        self.report(id, ConnEvent::Ended(errno));
        self.remove(id);
    }

    fn remove(&mut self, id: ConnId) {
        self.deadlines.remove(&id);
        let Some(Conn { endpoint, request, has_borrowed_port, .. }) = self.conns.remove(&id) else {
            return;
        };
        self.ids.remove(&endpoint.lower.id());
        // The next connection has the same two addresses, which an orderly close would keep in use.
        if has_borrowed_port
            && let (Ok(local), Ok(peer)) = (endpoint.lower.name(), endpoint.lower.peer_name())
            && let Some(socket) = Socket::find(&mut self.last_descriptor, |socket| {
                socket.local == local && socket.peer == peer
            })
        {
            socket.reset_at_close();
        }
        let completions = endpoint.close();
        if let Some(request) = request {
            // The endpoint took the request's connection with it, and this frees the rest.
            let _ = request.reject(&[]);
        }
        self.complete(completions);
    }
}

/// Starts a connection's time, unless it has started. Gives the connection that is evicted for it.
fn start_timeout(
    table: &mut PeerTable<ConnId, ()>,
    id: ConnId,
    peer: IpAddr,
    now: Instant,
) -> Option<ConnId> {
    if table.contains(&id) {
        return None;
    }
    let entry = PendingPeer { key: id, source: peer, expires: now + STRANGER_TIMEOUT, value: () };
    table.insert(entry).map(|evicted| evicted.key)
}

#[cfg(test)]
mod tests {
    use super::*;

    const FULL: u64 = MAX_STRANGERS as u64;

    /// Connection 0 is from one host, and all the others are from a second.
    fn full(now: Instant) -> PeerTable<ConnId, ()> {
        let mut table = PeerTable::new(MAX_STRANGERS);
        for number in 0..FULL {
            let host = [192, 0, 2, (number > 0).into()].into();
            assert_eq!(start_timeout(&mut table, ConnId(number), host, now), None);
        }
        table
    }

    #[test]
    fn a_flood_evicts_its_own_oldest() {
        let now = Instant::now();
        let mut table = full(now);
        for number in 1..2 * FULL {
            let evicted =
                start_timeout(&mut table, ConnId(FULL - 1 + number), [192, 0, 2, 1].into(), now);
            assert_eq!(evicted, Some(ConnId(number)));
        }
    }

    #[test]
    fn a_second_start_evicts_nothing_and_gains_no_time() {
        let now = Instant::now();
        let mut table = full(now);
        let later = now + STRANGER_TIMEOUT / 2;
        assert_eq!(start_timeout(&mut table, ConnId(0), [192, 0, 2, 0].into(), later), None);
        assert!(table.pop_expired(later).is_none());
        assert_eq!(table.pop_expired(now + STRANGER_TIMEOUT).unwrap().key, ConnId(0));
    }
}
