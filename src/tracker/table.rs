//! Follows rxm's operations on each connection, and makes the completions that rxm reads.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::mem;
use std::sync::Arc;

use libfabric::cq::Read;
use libfabric::rxm::{Completion, Header, Kind, Packet, Region, RxBuffer};
use libfabric::{Errno, Id, LateClose, Result, sys};

use super::connection::{Operation, Stage, Tracked};
use crate::ep_hook::Peer;
use crate::log;

/// The error of an operation whose connection has ended.
const ENDED: Errno = Errno::CONNRESET;
/// rxm is trusted to have been able to allocate room for an unexpected message of this size.
const MAX_SURELY_ALLOCATED: u64 = 1 << 20;

/// What the core made of one of rxm's calls, if it was given that.
type Outcome = Option<Result<usize>>;

/// What the event queue must do for an endpoint.
#[derive(Clone, Copy, PartialEq)]
pub enum Notice {
    /// End its connection, which is of no more use.
    Broken(Id),
    /// Tell rxm that its connection has ended.
    Released(Id),
    /// Connect to its peer again. rxm would do so only after freeing the connection.
    Wanted(Id),
}

#[derive(Default)]
pub struct Table {
    /// What rxm reads next.
    pub ready: VecDeque<Completion>,
    pub notices: VecDeque<Notice>,
    /// The contexts of our own operations that have yet to complete.
    pub hidden: BTreeSet<Id>,
    /// Completions that are taken as the core's at the next read, before any others.
    pub unread: Vec<Completion>,
    /// The connections for which the core's queue must be read until it is empty.
    pub ending: Vec<Id>,
    /// Whether there is something new for rxm's next read, which nothing in the core signals.
    pub has_made_work: bool,
    tracked: HashMap<Id, Tracked>,
    /// Those of them that are no longer up.
    ended: BTreeSet<Id>,
    /// Whether anything has changed for one of those since they were last [settled](Self::settle).
    is_unsettled: bool,
    /// The truncated messages that rxm has just been given as offers, and that a receive has claimed.
    truncated: Vec<RxBuffer>,
    /// The endpoint of each operation, by its context.
    owners: HashMap<Id, Id>,
    /// rxm's own connections that have been direct and have ended, and the endpoints that it has closed.
    direct: (HashSet<usize>, Vec<LateClose<sys::fid_ep>>),
    has_had_departure: bool,
    /// Whether rxm looks at the connection of a small message when that is claimed.
    reports_sources: bool,
}

impl Table {
    pub fn new(reports_sources: bool) -> Self {
        Self { reports_sources, ..Self::default() }
    }

    /// Whether rxm's reads of the core's queue must come here.
    pub fn needs_reads(&self) -> bool {
        !self.tracked.is_empty() || !self.hidden.is_empty() || self.has_work()
    }

    pub fn has_work(&self) -> bool {
        !self.ready.is_empty()
            || !self.unread.is_empty()
            || !self.ending.is_empty()
            || self.is_unsettled
    }

    /// A direct connection's calls come here only once it has ended.
    pub fn is_up(&self, endpoint: Id) -> bool {
        self.tracked.get(&endpoint).is_some_and(Tracked::is_up)
    }

    pub fn notify(&mut self, notice: Notice) {
        if !self.notices.contains(&notice) {
            self.notices.push_back(notice);
        }
    }
}

/// The life of a connection.
impl Table {
    pub fn add(&mut self, endpoint: Id, rxm_connection: usize) {
        self.tracked.insert(endpoint, Tracked::new(rxm_connection));
    }

    /// Tells whether the connection stays tracked.
    pub fn establish(&mut self, endpoint: Id, peer: &Arc<Peer>, must_track: bool) -> bool {
        let Some(connection) = self.tracked.get_mut(&endpoint).filter(|tracked| tracked.is_up())
        else {
            return true;
        };
        connection.peer = Some(peer.clone());
        if let Stage::Connecting(early) = mem::replace(&mut connection.stage, Stage::Up) {
            self.has_made_work |= !early.is_empty();
            self.unread.extend(early);
        }
        let is_tracked = must_track || self.has_had_departure;
        if !is_tracked {
            self.remove(endpoint);
        }
        is_tracked
    }

    pub fn end(&mut self, endpoint: Id, rxm_connection: usize) {
        let Some(connection) = self.tracked.get_mut(&endpoint) else {
            self.has_had_departure = true;
            self.direct.0.insert(rxm_connection);
            return;
        };
        if connection.is_up() {
            self.has_had_departure |= connection.peer.is_some();
            if let Stage::Connecting(early) = mem::replace(&mut connection.stage, Stage::Ending) {
                self.unread.extend(early);
            }
            self.ended.insert(endpoint);
            self.ending.push(endpoint);
            self.has_made_work = true;
        }
    }

    /// Notes that the core has no more completions for `endpoints`. Gives the peers of those that
    /// are now forgotten.
    pub fn drained(&mut self, endpoints: Vec<Id>) -> Vec<Arc<Peer>> {
        self.ending.drain(..endpoints.len());
        let mut gone = Vec::new();
        for endpoint in endpoints {
            let Some(connection) = self.tracked.get_mut(&endpoint) else { continue };
            if matches!(connection.stage, Stage::Closed) {
                gone.extend(connection.peer.take());
                // verbs does not always give back the buffers of an endpoint that closes.
                let posted = self.remove(endpoint).into_iter();
                self.ready.extend(posted.map(cancelled));
                continue;
            }
            connection.stage = Stage::Ended;
            self.is_unsettled = true;
            let is_sent =
                |operation: &_| matches!(operation, Operation::Request { is_sent: true, .. });
            let operations = connection.operations.iter();
            let unanswered: Vec<_> =
                operations.filter(|(_, operation)| is_sent(operation)).map(|(id, _)| *id).collect();
            for context in unanswered {
                self.fail_request(Completion::sent(context).failed(ENDED));
            }
        }
        gone
    }

    pub fn close_late(&mut self, endpoint: LateClose<sys::fid_ep>) {
        let id = endpoint.id();
        self.notices.retain(|notice| {
            !matches!(notice, Notice::Broken(of) | Notice::Released(of) | Notice::Wanted(of) if *of == id)
        });
        let Some(connection) = self.tracked.get_mut(&id) else {
            return self.direct.1.push(endpoint);
        };
        connection.closed = Some(endpoint);
        self.is_unsettled = true;
    }

    /// Decides what becomes of the connections that have ended, now that rxm has acted on every
    /// completion. Gives the endpoints that can close.
    pub fn settle(&mut self) -> Vec<LateClose<sys::fid_ep>> {
        let mut closing = Vec::new();
        if !mem::take(&mut self.is_unsettled) {
            return closing;
        }
        for buffer in mem::take(&mut self.truncated) {
            // For a receive of no bytes, rxm waits for a read that it never starts (`rxm_rndv_xfer`).
            if let Some(operation @ Operation::Delivered) = self.operation(buffer.context()) {
                *operation = Operation::Reading { buffer, parts: 1 };
                self.unread.push(Completion::read(buffer.context()));
            }
        }
        let ended = self.ended.iter().filter_map(|endpoint| self.tracked.get(endpoint));
        let in_use: HashSet<_> = ended
            .filter(|connection| {
                connection.is_in_use() || matches!(connection.stage, Stage::Ending)
            })
            .map(|connection| connection.rxm_connection)
            .collect();
        for &endpoint in &self.ended {
            let Some(connection) = self.tracked.get_mut(&endpoint) else { continue };
            let rxm_connection = &connection.rxm_connection;
            let is_kept = in_use.contains(rxm_connection) || self.direct.0.contains(rxm_connection);
            match connection.stage {
                _ if connection.closed.is_some() && connection.is_in_use() => {}
                Stage::Ended | Stage::Released if connection.closed.is_some() => {
                    connection.stage = Stage::Closed;
                    closing.extend(connection.closed.take());
                    self.ending.push(endpoint);
                }
                Stage::Ended if !is_kept => {
                    connection.stage = Stage::Released;
                    self.notices.push_back(Notice::Released(endpoint));
                }
                Stage::Ended if mem::take(&mut connection.is_wanted) => {
                    self.notices.push_back(Notice::Wanted(endpoint));
                }
                _ => {}
            }
        }
        closing
    }

    pub fn take_all_closed(&mut self) -> Vec<LateClose<sys::fid_ep>> {
        let Self { tracked, direct: (_, direct), .. } = mem::take(self);
        tracked.into_values().filter_map(|connection| connection.closed).chain(direct).collect()
    }

    /// Forgets a connection, and gives the contexts of the buffers that are posted to it.
    fn remove(&mut self, endpoint: Id) -> Vec<Id> {
        self.ended.remove(&endpoint);
        let operations = self.tracked.remove(&endpoint).map(|connection| connection.operations);
        let contexts: Vec<_> = operations.unwrap_or_default().into_keys().collect();
        for context in &contexts {
            self.owners.remove(context);
        }
        contexts
    }
}

/// rxm's calls.
impl Table {
    pub fn receive(
        &mut self,
        endpoint: Id,
        buffer: RxBuffer,
        len: usize,
        outcome: Outcome,
    ) -> Result<()> {
        self.forget(buffer.context());
        // rxm would lose a buffer that it can't post, but frees one that is cancelled.
        if outcome.transpose()?.is_none() {
            self.stand_in(cancelled(buffer.context()));
            return Ok(());
        }
        let is_header_only = len <= Header::LEN;
        self.remember(endpoint, buffer.context(), Operation::Posted { buffer, is_header_only });
        Ok(())
    }

    /// Whether the message in this buffer came over the connection of `endpoint`. If it didn't, its
    /// sender has left, and what it names means something else to the peer at that address now.
    pub fn has_delivered(&self, endpoint: Id, context: Id) -> bool {
        self.owners.get(&context) == Some(&endpoint)
    }

    /// Whether this packet answers an offer that an earlier peer made.
    pub fn is_stale_reply(&self, endpoint: Id, header: &Header, context: Option<Id>) -> bool {
        matches!(header.kind(), Some(Kind::LargeRead | Kind::LargeWanted))
            && !context.is_some_and(|context| self.has_delivered(endpoint, context))
    }

    pub fn read(
        &mut self,
        buffer: RxBuffer,
        packet: &Packet<'_>,
        is_part: &dyn Fn(u8) -> bool,
        outcome: Outcome,
    ) -> Result<()> {
        if let Some(operation) = self.operation(buffer.context()) {
            // rxm tries each part in turn, and later repeats those for which there was no room.
            let tried = if let Operation::Reading { parts, .. } = *operation { parts } else { 0 };
            *operation = Operation::Reading { buffer, parts: tried + u8::from(is_part(tried)) };
        }
        match outcome {
            Some(Ok(_)) => {}
            Some(Err(Errno::AGAIN)) => return Err(Errno::AGAIN),
            // rxm would report an error of this call with its own context (`rxm_rndv_read`).
            _ => {
                packet.fail(ENDED);
                self.unread.push(Completion::read(buffer.context()));
                self.has_made_work = true;
            }
        }
        Ok(())
    }

    pub fn send(
        &mut self,
        endpoint: Id,
        (header, regions): (Header, Vec<Region>),
        context: Option<Id>,
        outcome: Outcome,
    ) -> Result<()> {
        let kind = header.kind().ok_or(Errno::INVAL)?;
        if matches!(kind, Kind::Small | Kind::Segment | Kind::Large | Kind::Atomic) {
            let Some(result) = outcome else { return self.transmit(endpoint) };
            result?;
            if matches!(kind, Kind::Large | Kind::Atomic) {
                self.await_reply(endpoint, (kind, header.request), context, regions);
            }
            return Ok(());
        }
        // The rest are rxm's own packets. It can't cope with an error of the call for one.
        if outcome == Some(Err(Errno::AGAIN)) {
            return Err(Errno::AGAIN);
        }
        let Some(context) = context else { return Ok(()) };
        let is_posted = matches!(outcome, Some(Ok(_)));
        match kind {
            Kind::LargeRead if is_posted => {
                self.remember(endpoint, context, Operation::Acknowledging)
            }
            Kind::LargeRead | Kind::LargeWanted => drop(self.forget(context)),
            _ => {}
        }
        if !is_posted {
            let sent = Completion::sent(context);
            let is_for_write = matches!(kind, Kind::LargeWanted | Kind::LargeWritten);
            self.stand_in(if is_for_write { sent.failed(ENDED) } else { sent });
        }
        Ok(())
    }

    /// Has the application try again until rxm has a new connection to the peer.
    pub fn transmit(&mut self, endpoint: Id) -> Result<()> {
        match self.tracked.get_mut(&endpoint) {
            Some(connection) if connection.is_up() => return Ok(()),
            Some(connection) => {
                connection.is_wanted = true;
                self.is_unsettled = true;
                self.has_made_work = true;
            }
            None => self.notify(Notice::Wanted(endpoint)),
        }
        Err(Errno::AGAIN)
    }

    fn await_reply(
        &mut self,
        endpoint: Id,
        (kind, number): (Kind, u64),
        context: Option<Id>,
        regions: Vec<Region>,
    ) {
        if let Some(connection) = self.tracked.get_mut(&endpoint) {
            connection.requests.insert(number, (kind, context));
        }
        if let Some(context) = context {
            self.remember(
                endpoint,
                context,
                Operation::Request { number, regions, is_sent: false },
            );
        }
    }

    fn stand_in(&mut self, completion: Completion) {
        self.ready.push_back(completion);
        self.has_made_work = true;
    }
}

/// The core's completions.
impl Table {
    pub fn complete(&mut self, entry: Completion, read: &Read<'_>) {
        let Completion { context, error, .. } = entry;
        // A peer's own access that was interrupted is of no concern to the application.
        if self.hidden.remove(&context)
            || (context == Id::NULL && entry.is_remote() && error.is_some())
        {
            return;
        }
        let Some((endpoint, connection)) = self
            .owners
            .get(&context)
            .and_then(|endpoint| Some((*endpoint, self.tracked.get_mut(endpoint)?)))
        else {
            return self.ready.push_back(entry);
        };
        let awaits_reply = error.is_none() && matches!(connection.stage, Stage::Up | Stage::Ending);
        match (connection.operations.get_mut(&context), &mut connection.stage) {
            (Some(Operation::Posted { .. }), Stage::Connecting(early)) if error.is_none() => {
                early.push(entry);
            }
            (Some(&mut Operation::Posted { buffer, is_header_only }), _) => {
                self.forget(context);
                let entry =
                    self.received(endpoint, entry, (buffer, &buffer.packet(read)), is_header_only);
                self.ready.push_back(entry);
            }
            (Some(Operation::Reading { buffer, parts }), _) => {
                buffer.packet(read).keep_parts(*parts);
                if error.is_some() {
                    buffer.packet(read).fail(ENDED);
                }
                self.ready.push_back(Completion::read(context));
            }
            // The message has arrived, whether or not its sender learns that.
            (Some(Operation::Acknowledging), _) => {
                self.forget(context);
                self.ready.push_back(Completion::sent(context));
            }
            (Some(Operation::Request { is_sent, .. }), _) if awaits_reply => *is_sent = true,
            (Some(Operation::Request { .. }), _) => self.fail_request(entry.failed(ENDED)),
            // rxm has freed the buffer, and has posted it to a direct connection.
            (Some(Operation::Delivered) | None, _) => {
                self.forget(context);
                self.ready.push_back(entry);
            }
        }
    }

    /// What rxm is given for the completion of a posted buffer.
    fn received(
        &mut self,
        endpoint: Id,
        mut entry: Completion,
        (buffer, packet): (RxBuffer, &Packet<'_>),
        is_header_only: bool,
    ) -> Completion {
        let context = entry.context;
        let Some(connection) = self.tracked.get_mut(&endpoint) else { return cancelled(context) };
        if !connection.takes_packets() {
            return cancelled(context);
        }
        if let Some(errno) = entry.error {
            // A queue pair can fail with no event, and rxm would never replace it.
            if connection.is_up() {
                self.notify(Notice::Broken(endpoint));
            }
            // rxm has begun to receive this message, and cleans up only if it can finish.
            let has_begun = packet.has_header()
                && matches!(packet.header().kind(), Some(Kind::Small | Kind::Large));
            if !is_header_only || !has_begun {
                return entry;
            }
            if errno == Errno::TRUNC {
                // Without a receive, rxm makes room by the header's size. A peer can't falsify that
                // of a tagged message, so only a receive can have been too short for one.
                if entry.is_tagged() && packet.header().size <= MAX_SURELY_ALLOCATED {
                    self.truncated.push(buffer);
                    self.is_unsettled = true;
                    self.has_made_work = true;
                }
                packet.fail(errno);
            }
            packet.turn_into_offer();
            entry = Completion::received(context);
            self.remember(endpoint, context, Operation::Delivered);
            return entry;
        }
        // On verbs, a write that carries data takes a buffer but leaves it empty.
        if entry.is_remote() {
            return entry;
        }
        match connection.check(packet, (!entry.is_tagged()).then_some(entry.len)) {
            Ok(Kind::Large) => self.remember(endpoint, context, Operation::Delivered),
            Ok(Kind::Small) if self.reports_sources => {
                self.remember(endpoint, context, Operation::Delivered);
            }
            Ok(Kind::LargeRead | Kind::LargeWanted | Kind::AtomicReply) => {
                if let Some((_, Some(request))) =
                    connection.requests.remove(&packet.header().request)
                    && let Some(Operation::Request { is_sent: true, .. }) = self.forget(request)
                {
                    self.ready.push_back(Completion::sent(request));
                }
            }
            Ok(_) => {}
            Err(what) => {
                connection.is_refused = true;
                if let Some(peer) = &connection.peer {
                    let address = peer.address;
                    log::once(format_args!("{address} was disconnected, because it sent {what}"));
                }
                self.notify(Notice::Broken(endpoint));
                return cancelled(context);
            }
        }
        entry
    }

    fn fail_request(&mut self, failure: Completion) {
        let connection = self.owners.get(&failure.context).copied();
        if let Some(Operation::Request { number, regions, .. }) = self.forget(failure.context) {
            if let Some(connection) = connection.and_then(|id| self.tracked.get_mut(&id)) {
                connection.requests.remove(&number);
            }
            for region in regions {
                region.close();
            }
        }
        self.ready.push_back(failure);
    }
}

/// The operations.
impl Table {
    fn remember(&mut self, endpoint: Id, context: Id, operation: Operation) {
        if let Some(connection) = self.tracked.get_mut(&endpoint) {
            connection.operations.insert(context, operation);
            self.owners.insert(context, endpoint);
        }
    }

    fn operation(&mut self, context: Id) -> Option<&mut Operation> {
        self.tracked.get_mut(self.owners.get(&context)?)?.operations.get_mut(&context)
    }

    fn forget(&mut self, context: Id) -> Option<Operation> {
        let connection = self.tracked.get_mut(&self.owners.remove(&context)?)?;
        self.is_unsettled |= !connection.is_up();
        connection.operations.remove(&context)
    }
}

fn cancelled(context: Id) -> Completion {
    Completion::received(context).failed(Errno::CANCELED)
}
