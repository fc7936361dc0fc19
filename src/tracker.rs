//! Keeps the end of a connection from harming the rxm endpoint above it.
//!
//! When rxm learns that a connection has ended, it frees it (`rxm_process_shutdown`). But each message
//! that the application has yet to claim still points to it. Claiming a large one then crashes, and a
//! small one seems to come from whoever connected next. rxm also never completes a large send or an
//! atomic operation that was waiting for the peer's reply.
//!
//! So rxm is told of an end only once it has nothing left that points to the connection. Until then
//! its calls on the connection are answered here, with completions that make it clean up.
//!
//! To know what rxm has, its calls and completions must be seen while the connection is up. Such a
//! connection is *tracked*. One within a job is *direct* instead, and rxm never learns of its end.
//! After an endpoint's first departure all its new connections are tracked, which bounds the number
//! of direct ones that it keeps.

mod connection;
mod table;

use std::mem;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use authkey_io::lock;
use libfabric::cq::{Read, ReadError};
use libfabric::ep::Ep;
use libfabric::rxm::{Header, Packet, Post, Region, RxBuffer, RxmOps};
use libfabric::{Errno, Id, InfoRef, LateClose, Result, sys};

pub use self::table::Notice;
use self::table::Table;
use crate::core_provider::Quirks;
use crate::cq_hook::{CompletionHook, CompletionSource, CqHook};
use crate::ep_hook::{EpHook, Peer};

/// The event queue of the connections.
pub trait ConnectionEvents: Send + Sync {
    /// Acts on the core's events now, so that each connection that has ended is known to have.
    fn poll(&self);

    /// Makes sure that rxm reads the queue, because there is a [`Notice`].
    fn wake(&self);
}

/// The connections below one RDM endpoint. rxm holds that endpoint's lock during every call that
/// leads here, except for `fi_trywait`.
pub struct Tracker {
    /// The hook of the RDM endpoint.
    pub hook: Arc<EpHook>,
    table: Mutex<Table>,
    rxm_registers_buffers: bool,
    loses_late_reads: bool,
    /// The address of rxm's listener.
    address: OnceLock<SocketAddr>,
    events: OnceLock<Weak<dyn ConnectionEvents>>,
    /// The one completion queue of all the connections.
    queue: OnceLock<Weak<CqHook>>,
}

impl Tracker {
    /// `info` is the RDM endpoint's.
    pub fn new(hook: Arc<EpHook>, info: InfoRef<'_>, quirks: &Quirks) -> Arc<Self> {
        Arc::new(Self {
            hook,
            table: Mutex::new(Table::new(info.reports_sources())),
            rxm_registers_buffers: !info.needs_local_descriptors(),
            loses_late_reads: quirks.loses_late_reads,
            address: OnceLock::new(),
            events: OnceLock::new(),
            queue: OnceLock::new(),
        })
    }

    pub fn set_address(&self, address: SocketAddr) {
        self.address.get_or_init(|| address);
    }

    /// rxm can connect to itself again only after freeing that connection, so it must be tracked.
    pub fn is_own_address(&self, address: SocketAddr) -> bool {
        self.address.get() == Some(&address)
    }

    pub fn set_events(&self, events: Weak<dyn ConnectionEvents>) {
        self.events.get_or_init(|| events);
    }

    pub fn set_queue(self: &Arc<Self>, queue: &Arc<CqHook>) {
        self.queue.get_or_init(|| {
            queue.set_source(Arc::<Self>::downgrade(self));
            Arc::downgrade(queue)
        });
    }

    /// Tracks an endpoint that rxm has enabled, at least until its peer is known.
    pub fn add(self: &Arc<Self>, endpoint: &Ep) {
        endpoint.intercept_rxm(self);
        self.change(|table| table.add(endpoint.id(), endpoint.context()));
    }

    /// Notes that both ends have proved themselves, and tells whether the connection stays tracked.
    pub fn establish(&self, endpoint: &Ep, peer: &Arc<Peer>, must_track: bool) -> bool {
        let is_tracked = self.change(|table| table.establish(endpoint.id(), peer, must_track));
        if !is_tracked {
            endpoint.stop_intercepting_rxm();
        }
        is_tracked
    }

    /// Takes over from the core, whose endpoint has been shut down.
    pub fn end(self: &Arc<Self>, endpoint: &Ep) {
        endpoint.intercept_rxm(self);
        self.change(|table| table.end(endpoint.id(), endpoint.context()));
    }

    /// Keeps an endpoint that has ended for as long as rxm may use it, although rxm is closing it.
    pub fn close_late(&self, endpoint: LateClose<sys::fid_ep>) {
        self.change(|table| table.close_late(endpoint));
    }

    /// Closes all those endpoints, because the RDM endpoint is closing.
    pub fn close_all(&self) {
        for endpoint in self.change(Table::take_all_closed) {
            endpoint.finish();
        }
    }

    pub fn next_notice(&self) -> Option<Notice> {
        lock(&self.table).notices.pop_front()
    }

    /// Has the event queue end the connection of `endpoint`.
    pub fn report_broken(&self, endpoint: Id) {
        self.change(|table| table.notify(Notice::Broken(endpoint)));
    }

    /// Keeps from rxm the next completion with this context, or stops doing so.
    pub fn set_hidden(&self, context: Id, is_hidden: bool) {
        self.change(|table| {
            if is_hidden { table.hidden.insert(context) } else { table.hidden.remove(&context) }
        });
    }

    pub fn is_hidden(&self, context: Id) -> bool {
        lock(&self.table).hidden.contains(&context)
    }

    /// Changes the table, and then makes sure that rxm comes for whatever that has left for it.
    fn change<T>(&self, change: impl FnOnce(&mut Table) -> T) -> T {
        let mut table = lock(&self.table);
        let (needed_reads, notices) = (table.needs_reads(), table.notices.len());
        let result = change(&mut table);
        let must_wake = mem::take(&mut table.has_made_work);
        if (must_wake || table.needs_reads() != needed_reads)
            && let Some(queue) = self.queue.get().and_then(Weak::upgrade)
        {
            queue.use_source(table.needs_reads());
            if must_wake {
                queue.interrupt();
            }
        }
        if table.notices.len() > notices
            && let Some(events) = self.events.get().and_then(Weak::upgrade)
        {
            events.wake();
        }
        result
    }

    /// Gets further entries for rxm, which has acted on all the earlier ones.
    fn refill(&self, read: &Read<'_>) -> Result<()> {
        for endpoint in self.change(Table::settle) {
            endpoint.finish();
        }
        loop {
            // Whatever the core has completed for a connection must come before that one's end.
            let ending = lock(&self.table).ending.clone();
            let mut entries = Vec::new();
            let has_entries = read.fetch(&mut entries)?;
            while !ending.is_empty() && read.fetch(&mut entries)? {}
            if entries.iter().any(|entry| entry.error.is_some()) {
                self.look_for_ends();
            }
            let (gone, is_ready) = self.change(|table| {
                for entry in mem::take(&mut table.unread).into_iter().chain(entries) {
                    table.complete(entry, read);
                }
                (table.drained(ending), !table.ready.is_empty())
            });
            for peer in gone {
                self.hook.has_delivered_all_of(&peer);
            }
            if is_ready || !has_entries {
                return Ok(());
            }
        }
    }

    /// Passes one of rxm's calls to the core, unless the connection has ended.
    fn post(&self, endpoint: Id, post: Post<'_>) -> Option<Result<usize>> {
        // verbs may send credits from inside any call, so the lock is not held across it.
        let is_up = lock(&self.table).is_up(endpoint);
        is_up.then(post)
    }
}

impl RxmOps for Tracker {
    fn rxm_registers_buffers(&self) -> bool {
        self.rxm_registers_buffers
    }

    fn receive(
        &self,
        endpoint: Id,
        (buffer, packet): (RxBuffer, Packet<'_>),
        len: usize,
        post: Post<'_>,
    ) -> Result<()> {
        packet.clear();
        let result = self.post(endpoint, post);
        self.change(|table| table.receive(endpoint, buffer, len, result))
    }

    fn send(
        &self,
        endpoint: Id,
        packet: (Header, Vec<Region>),
        context: Option<Id>,
        post: Post<'_>,
    ) -> Result<()> {
        let is_stale = lock(&self.table).is_stale_reply(endpoint, &packet.0, context);
        let result = if is_stale { None } else { self.post(endpoint, post) };
        self.change(|table| table.send(endpoint, packet, context, result))
    }

    fn read(
        &self,
        endpoint: Id,
        (buffer, packet): (RxBuffer, Packet<'_>),
        is_part: &dyn Fn(u8) -> bool,
        post: Post<'_>,
    ) -> Result<()> {
        let is_stale = !lock(&self.table).has_delivered(endpoint, buffer.context());
        let result = if is_stale { None } else { self.post(endpoint, post) };
        self.change(|table| table.read(buffer, &packet, is_part, result))
    }

    fn before_read(&self) {
        if self.loses_late_reads {
            self.look_for_ends();
        }
    }

    fn transmit(&self, endpoint: Id) -> Result<()> {
        self.change(|table| table.transmit(endpoint))
    }
}

impl CompletionSource for Tracker {
    fn read(&self, read: &Read<'_>) -> Result<usize> {
        if lock(&self.table).ready.is_empty() {
            self.refill(read)?;
        }
        self.change(|table| read.answer(&mut table.ready))
    }

    fn read_error(&self, read: &ReadError<'_>) -> Result<usize> {
        self.change(|table| {
            let count = read.answer(*table.ready.front().ok_or(Errno::AGAIN)?)?;
            // rxm would follow a null context, as the hook explains.
            let context = table.ready.pop_front().map(|entry| entry.context);
            if context == Some(Id::NULL) { Err(Errno::CANCELED) } else { Ok(count) }
        })
    }

    /// A connection that ends fails its posted receives, so each error is a reason to look. rxm itself
    /// would look only every 10 ms.
    fn look_for_ends(&self) {
        if let Some(events) = self.events.get().and_then(Weak::upgrade) {
            events.poll();
        }
    }

    fn has_work(&self) -> bool {
        lock(&self.table).has_work()
    }
}
