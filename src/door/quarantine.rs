//! Throwaway connections, in domains that hold none of the application's memory. Whoever is at the
//! other end has proved nothing, so what they can make us hold is bounded in number and in time.

mod cell;

use std::collections::{HashMap, VecDeque};
use std::ffi::CString;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::Instant;

use authkey_proto::{PeerTable, PendingPeer};

use self::cell::{Cell, Completion, confine};
use super::{MAX_GUESTS, MAX_STAY, Port};
use crate::abi::object::Id;
use crate::abi::{Errno, Event, Info, Result, lower, sys};

/// Names a connection in quarantine. No name is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Link(u64);

pub enum News {
    /// The peer accepted, with this data.
    Connected(Vec<u8>),
    Received(Vec<u8>),
    /// The peer rejected it with this data. The link, which had this address, is closed.
    Rejected(Vec<u8>, SocketAddr),
    /// The link failed, and is closed.
    Ended(Errno),
}

struct Connection {
    endpoint: lower::Endpoint,
    cell: usize,
    peer: IpAddr,
    /// The request that it answers, until accepted.
    request: Option<(Arc<Port>, Id)>,
    /// Sends and accepts that have not yet left.
    unsent: usize,
    /// Operations that the cell may still hold.
    has_posted: bool,
    /// Nobody is listening for news of it, and it closes when all has left.
    parting: bool,
}

pub struct Quarantine {
    // Fields drop in this order: endpoints close before their queues and memory.
    connections: HashMap<Link, Connection>,
    links: HashMap<Id, Link>,
    /// When each link that a stranger could keep open is closed regardless.
    stays: PeerTable<Link, ()>,
    news: VecDeque<(Link, News)>,
    /// One for each domain name.
    cells: Vec<(CString, Cell)>,
    queue: lower::EventQueue,
    fabric: Arc<lower::Fabric>,
    last_link: Link,
}

impl Quarantine {
    pub fn new(fabric: &Arc<lower::Fabric>) -> Result<Self> {
        Ok(Self {
            connections: HashMap::new(),
            links: HashMap::new(),
            stays: PeerTable::new(MAX_GUESTS),
            news: VecDeque::new(),
            cells: Vec::new(),
            queue: lower::EventQueue::pollable(fabric)?,
            fabric: fabric.clone(),
            last_link: Link(0),
        })
    }

    /// Connects from `from`'s IP. Like the core's own connect, it waits for a silent peer for ever.
    pub fn dial(
        &mut self,
        pattern: &Info,
        mut from: SocketAddr,
        to: SocketAddr,
        data: &[u8],
    ) -> Result<Link> {
        from.set_port(0);
        let mut info = confine(pattern.view())?;
        info.set_addresses((!from.ip().is_unspecified()).then_some(from), to)?;
        let link = self.open(&info)?;
        self.connection(link)?.endpoint.connect(to, data).inspect_err(|_| self.close(link))?;
        Ok(link)
    }

    /// Takes a request of `port`'s, for [`accept`](Self::accept) to answer.
    pub fn admit(&mut self, port: &Arc<Port>, request: Info) -> Result<Link> {
        let handle = request.view().handle().ok_or(Errno::INVAL)?;
        let link = confine(request.view()).and_then(|info| self.open(&info)).inspect_err(|_| {
            // SAFETY: nobody has accepted it.
            let _ = unsafe { port.reject(handle, &[]) };
        })?;
        self.connection(link)?.request = Some((port.clone(), handle));
        self.limit_stay(link);
        Ok(link)
    }

    /// Accepts an admitted request with `data`, and hangs up if that is the `last` word.
    pub fn accept(&mut self, link: Link, data: &[u8], last: bool) -> Result<()> {
        let connection = self.connection(link)?;
        connection.endpoint.accept(data)?;
        connection.request = None;
        if last {
            (connection.unsent, connection.parting) = (1, true);
        }
        Ok(())
    }

    /// Our address on `link`.
    pub fn name(&mut self, link: Link) -> Result<SocketAddr> {
        self.connection(link)?.endpoint.name()
    }

    /// Makes ready for one message.
    pub fn expect(&mut self, link: Link) -> Result<()> {
        self.post(link, None)
    }

    /// Sends `message`, and makes ready for the reply. If it fails, the link is closed.
    pub fn ask(&mut self, link: Link, message: &[u8]) -> Result<()> {
        self.expect(link)
            .and_then(|()| self.post(link, Some(message)))
            .inspect_err(|_| self.close(link))
    }

    /// Sends a `last` message, if any, and closes the link when it has left.
    pub fn part(&mut self, link: Link, last: Option<Vec<u8>>) {
        match last.map(|message| self.post(link, Some(&message))) {
            Some(Ok(())) => self.abandon(link),
            _ => self.close(link),
        }
    }

    /// Lets what is under way on the link finish, unheard.
    pub fn abandon(&mut self, link: Link) {
        if let Ok(connection) = self.connection(link) {
            connection.parting = true;
            self.limit_stay(link);
        }
    }

    /// Closes the link at once. Nothing more is heard of it.
    pub fn close(&mut self, link: Link) {
        self.news.retain(|(about, _)| *about != link);
        self.remove(link);
    }

    /// Closes the link, unless it is still sending its last message.
    pub fn close_unless_parting(&mut self, link: Link) {
        if !self.connection(link).is_ok_and(|connection| connection.parting) {
            self.close(link);
        }
    }

    /// The next thing that is known to have happened to a link.
    pub fn next(&mut self) -> Option<(Link, News)> {
        self.news.pop_front()
    }

    /// The descriptors to sleep on, or `FI_EAGAIN` if there is news already.
    pub fn try_wait(&self) -> Result<Vec<RawFd>> {
        if !self.news.is_empty() {
            return Err(Errno::AGAIN);
        }
        self.fabric.try_wait(&self.queue)?;
        let mut fds = vec![self.queue.wait_fd()?.as_raw_fd()];
        for (_, cell) in &self.cells {
            self.fabric.try_wait(&cell.queue)?;
            fds.push(cell.queue.wait_fd()?.as_raw_fd());
        }
        Ok(fds)
    }

    /// When the next link's stay is over.
    pub fn deadline(&self) -> Option<Instant> {
        self.stays.next_deadline()
    }

    fn connection(&mut self, link: Link) -> Result<&mut Connection> {
        self.connections.get_mut(&link).ok_or(Errno::CONNRESET)
    }

    fn open(&mut self, info: &Info) -> Result<Link> {
        let name = info.view().domain_name();
        let cell = match self.cells.iter().position(|(known, _)| known.as_c_str() == name) {
            Some(cell) => cell,
            None => {
                self.cells.push((name.to_owned(), Cell::new(&self.fabric, info)?));
                self.cells.len() - 1
            }
        };
        // SAFETY: a handle here is a request that the core has just reported.
        let endpoint = unsafe { lower::Endpoint::new(&self.cells[cell].1.domain, info) }?;
        endpoint.bind(&self.queue, 0)?;
        endpoint.bind(&self.cells[cell].1.queue, (sys::FI_SEND | sys::FI_RECV).into())?;
        endpoint.enable()?;

        self.last_link.0 += 1;
        self.links.insert(endpoint.id(), self.last_link);
        let connection = Connection {
            endpoint,
            cell,
            peer: info.view().destination().map_or(Ipv4Addr::UNSPECIFIED.into(), |it| it.ip()),
            request: None,
            unsent: 0,
            has_posted: false,
            parting: false,
        };
        self.connections.insert(self.last_link, connection);
        Ok(self.last_link)
    }

    fn post(&mut self, link: Link, message: Option<&[u8]>) -> Result<()> {
        let connection = self.connections.get_mut(&link).ok_or(Errno::CONNRESET)?;
        self.cells[connection.cell].1.post(link, &connection.endpoint, message)?;
        connection.has_posted = true;
        connection.unsent += usize::from(message.is_some());
        Ok(())
    }

    fn limit_stay(&mut self, link: Link) {
        if let Some(connection) = self.connections.get(&link)
            && !self.stays.contains(&link)
            && let Some(evicted) = self.stays.insert(PendingPeer {
                key: link,
                source: connection.peer,
                expires: Instant::now() + MAX_STAY,
                value: (),
            })
        {
            self.end(evicted.key, Errno(libc::ETIMEDOUT));
        }
    }

    /// Asks the core for news. Gives whether there may be more.
    pub fn gather(&mut self) -> Result<bool> {
        let event = self.queue.next()?;
        let more = event.is_some();
        let link = event.as_ref().and_then(|event| self.links.get(&event.subject()?)).copied();
        match (link, event) {
            (Some(link), Some(Event::Connected { data, .. })) => {
                self.report(link, News::Connected(data))
            }
            (Some(link), Some(Event::Failed(failure))) => {
                self.hung_up(link, failure.errno, failure.data)?
            }
            (Some(link), Some(Event::Shutdown { .. })) => {
                self.hung_up(link, Errno::CONNRESET, Vec::new())?
            }
            _ => (0..self.cells.len()).try_for_each(|cell| self.drain(cell))?,
        }
        let now = Instant::now();
        while let Some(expired) = self.stays.pop_expired(now) {
            self.end(expired.key, Errno(libc::ETIMEDOUT));
        }
        Ok(more)
    }

    /// The peer's last message may be waiting in the completion queue, and comes first.
    fn hung_up(&mut self, link: Link, errno: Errno, data: Vec<u8>) -> Result<()> {
        let connection = self.connection(link)?;
        let (cell, has_posted, name) =
            (connection.cell, connection.has_posted, connection.endpoint.name());
        let drained = if has_posted { self.drain(cell) } else { Ok(()) };
        match name {
            Ok(name) if !data.is_empty() => self.report(link, News::Rejected(data, name)),
            _ => self.report(link, News::Ended(errno)),
        }
        self.remove(link);
        drained
    }

    fn drain(&mut self, cell: usize) -> Result<()> {
        while let Some(Completion { link, result }) = self.cells[cell].1.next()? {
            match result {
                Ok(Some(message)) => self.report(link, News::Received(message)),
                Ok(None) => self.left(link),
                Err(errno) => self.end(link, errno),
            }
        }
        Ok(())
    }

    fn report(&mut self, link: Link, news: News) {
        match (self.connections.get(&link), news) {
            (Some(Connection { parting: false, .. }), news) => self.news.push_back((link, news)),
            (Some(Connection { has_posted: false, .. }), News::Connected(_)) => self.left(link),
            _ => {}
        }
    }

    /// A send or an accept has left.
    fn left(&mut self, link: Link) {
        if let Ok(connection) = self.connection(link) {
            connection.unsent = connection.unsent.saturating_sub(1);
            if connection.parting && connection.unsent == 0 {
                self.remove(link);
            }
        }
    }

    fn end(&mut self, link: Link, errno: Errno) {
        self.report(link, News::Ended(errno));
        self.remove(link);
    }

    fn remove(&mut self, link: Link) {
        self.stays.remove(&link);
        let Some(Connection { endpoint, cell, request, has_posted, .. }) =
            self.connections.remove(&link)
        else {
            return;
        };
        self.links.remove(&endpoint.id());
        drop(endpoint);
        if let Some((port, handle)) = request {
            // SAFETY: it was never accepted. The endpoint took its connection, and this frees the rest.
            let _ = unsafe { port.reject(handle, &[]) };
        }
        // Closing flushes operations to the queue, and their contexts must not be reused before then.
        if has_posted && self.drain(cell).is_ok() {
            self.cells[cell].1.reclaim(link);
        }
    }
}
