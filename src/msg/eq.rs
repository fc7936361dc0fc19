//! Event queues. The application sees the core's events, once checked, together with our own.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;
use std::time::Duration;

use authkey_io::lock;
use libfabric::eq::{self, Eq, EqOps, EqRequest, Unread};
use libfabric::wait_set::Member;
use libfabric::{
    AppFid, AsFid, Class, Deadline, Errno, Event, Exported, Fid, FidOps, Id, Object, Result, sys,
};
use rustix::event::epoll;

use super::connection::Connection;
use super::connector::Connector;
use super::mailbox::{Mailbox, Message, WAKE_UP};
use super::rxm_events::RxmEvents;
use crate::core_provider::Layer;
use crate::fabric::Fabric;
use crate::tracker::{ConnectionEvents, Tracker};

/// A blocked read sleeps on the core's queue, and looks at rxm's this often.
const RXM_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Each object that is bound to the queue holds it.
pub struct EventQueue {
    pub mailbox: Arc<Mailbox>,
    /// Under rxm, that of the endpoint whose connections the queue serves.
    pub(super) tracker: Option<Arc<Tracker>>,
    state: Mutex<State>,
    core: Arc<Eq>,
    /// rxm reports joined collectives and inserted addresses, but only to a queue of its own.
    rxm: OnceLock<Eq>,
    request: EqRequest,
    /// One descriptor over both lower queues, if the application has asked for a descriptor.
    epoll: Option<OwnedFd>,
    fabric: Arc<Fabric>,
}

struct State {
    unread: Unread,
    connector: Connector,
    under_rxm: Option<RxmEvents>,
    /// How many threads are asleep on the core's queue, where they can't see `unread`.
    sleepers: usize,
}

impl State {
    fn add(&mut self, mut event: Option<Event>) {
        if let Some(rxm) = &mut self.under_rxm {
            event = event.and_then(|event| rxm.translate(event, &mut self.connector));
        }
        self.unread.events.extend(event);
    }
}

impl EventQueue {
    pub fn open(
        fabric: &Arc<Fabric>,
        request: EqRequest,
        tracker: Option<Arc<Tracker>>,
    ) -> Result<Arc<Self>> {
        let core = Arc::new(request.open_in(&fabric.core.lower)?);
        let mailbox = Arc::new(Mailbox::new(core.clone()));
        // rxm binds nothing of its own to its queue, and the kernel limits how deep epolls may nest.
        let needs_epoll = request.has_wait_fd() && !fabric.is_under_rxm;
        let state = State {
            unread: Unread::new(fabric.core.api_version),
            connector: Connector::new(
                mailbox.clone(),
                tracker.as_ref().map(|tracker| tracker.hook.clone()),
            ),
            under_rxm: tracker.clone().map(RxmEvents::new),
            sleepers: 0,
        };
        let queue = Self {
            mailbox,
            tracker,
            state: Mutex::new(state),
            core,
            rxm: OnceLock::new(),
            request,
            epoll: needs_epoll.then(|| epoll::create(epoll::CreateFlags::CLOEXEC)).transpose()?,
            fabric: fabric.clone(),
        };
        queue.add_to_epoll(&queue.core)?;
        let queue = Arc::new(queue);
        if let Some(tracker) = &queue.tracker {
            tracker.set_events(Arc::<Self>::downgrade(&queue));
        }
        Ok(queue)
    }

    pub fn export(self: Arc<Self>) -> Exported<sys::fid_eq> {
        eq::export(self.core.clone(), self)
    }

    /// The lower queue to which an object of `layer` can be bound.
    pub fn lower(self: &Arc<Self>, layer: Layer) -> Arc<dyn AsFid> {
        if layer == Layer::Rdm { Arc::new(RxmQueue(self.clone())) } else { self.clone() }
    }

    /// Binds `other` to one of rxm's objects. If `other` is an event queue, rxm gets its own kind.
    pub fn bind_to_rxm(lower: &Object<impl Class>, other: AppFid<'_>, flags: u64) -> Result<()> {
        match other.state::<Self>() {
            Some(queue) => lower.bind(queue.lower(Layer::Rdm), flags),
            None => other.bind_to(lower, flags),
        }
    }

    pub(super) fn with_connector<T>(&self, action: impl FnOnce(&mut Connector) -> T) -> T {
        action(&mut lock(&self.state).connector)
    }

    /// Does nothing unless the queue is rxm's.
    pub(super) fn with_rxm_events<T>(&self, action: impl FnOnce(&mut RxmEvents) -> T) -> Option<T> {
        lock(&self.state).under_rxm.as_mut().map(action)
    }

    /// The connections whose ends have both proved themselves.
    pub fn open_connections(&self) -> Vec<Arc<Connection>> {
        lock(&self.state).connector.open_connections()
    }

    /// Closes an endpoint with `close`, while no reader can be using it, and drops its events.
    pub(super) fn close_endpoint(
        &self,
        endpoint: Id,
        close: &dyn Fn() -> Result<()>,
    ) -> Result<()> {
        let mut state = lock(&self.state);
        close()?;
        state.connector.remove(endpoint);
        if let Some(rxm) = &mut state.under_rxm {
            rxm.remove(endpoint);
        }
        state.unread.events.retain(|event| event.subject() != Some(endpoint));
        Ok(())
    }

    /// If the endpoint is still knocking, ends its connection as the core would, and gives `true`.
    pub(super) fn cancel_knock(&self, endpoint: Id) -> bool {
        let mut state = lock(&self.state);
        let was_knocking = state.connector.cancel_knock(endpoint);
        if was_knocking {
            state.unread.events.push_back(Event::Shutdown { endpoint });
            self.mailbox.wake();
        }
        was_knocking
    }

    /// Takes back the unread events about a passive or an active endpoint.
    pub fn withdraw(&self, subject: Id) -> Vec<Event> {
        let State { unread: Unread { events, .. }, under_rxm, .. } = &mut *lock(&self.state);
        if let Some(rxm) = under_rxm {
            events.append(&mut rxm.requests.waiting);
        }
        let (mut withdrawn, others): (Vec<_>, _) =
            events.drain(..).partition(|event| event.subject() == Some(subject));
        *events = others.into();
        withdrawn.extend(self.mailbox.withdraw(subject));
        withdrawn
    }

    fn rxm(&self) -> Result<&Eq> {
        // A caller that binds a key's endpoint holds locks that come later in the lock order.
        if let Some(rxm) = self.rxm.get() {
            return Ok(rxm);
        }
        let _one_at_a_time = lock(&self.state);
        if let Some(rxm) = self.rxm.get() {
            return Ok(rxm);
        }
        let rxm = self.request.open_in(&self.fabric.rxm()?)?;
        self.add_to_epoll(&rxm)?;
        Ok(self.rxm.get_or_init(|| rxm))
    }

    /// Works through the lower queues until there is an event or they are empty.
    fn fill(&self, state: &mut State) -> Result<()> {
        while state.unread.events.is_empty() {
            if self.take_from_core(state)? {
                self.put_connected_before_requests(state)?;
            } else if let Some(timeout) = state.connector.time_to_wait() {
                self.mailbox.wait(timeout);
            } else {
                break;
            }
        }
        let State { unread: Unread { events, .. }, connector, under_rxm, .. } = state;
        if events.is_empty()
            && let Some(rxm) = self.rxm.get()
        {
            events.extend(rxm.next()?);
        }
        if events.is_empty() {
            events.extend(under_rxm.as_mut().and_then(|rxm| rxm.next(connector)));
        }
        if let Some(tracker) = self.tracker.as_ref().filter(|_| !events.is_empty()) {
            tracker.hook.connections_changed();
        }
        Ok(())
    }

    /// Adds what the core's next event stands for, or gives `false` if the core has none.
    fn take_from_core(&self, state: &mut State) -> Result<bool> {
        match self.core.next()? {
            Some(Event::Other { kind: WAKE_UP, .. }) => {
                for message in self.mailbox.take_all() {
                    let event = state.connector.handle_message(message);
                    state.add(event);
                }
            }
            Some(event) => {
                let event = state.connector.handle_event(event);
                state.add(event);
            }
            None => return Ok(false),
        }
        Ok(true)
    }

    /// Servers expect an accept's `FI_CONNECTED` before the request that its caller makes next.
    /// Requests come by way of the handshake thread, and could overtake it. rxm takes any order.
    fn put_connected_before_requests(&self, state: &mut State) -> Result<()> {
        let is_request = |event: &Event| matches!(event, Event::Request { .. });
        if !self.fabric.is_under_rxm
            && let Some(first) = state.unread.events.iter().position(is_request)
        {
            while self.take_from_core(state)? {}
            state.unread.events.make_contiguous()[first..]
                .sort_by_key(|event| !matches!(event, Event::Connected { .. }));
        }
        Ok(())
    }

    fn add_to_epoll(&self, lower: &Eq) -> Result<()> {
        if let Some(epoll) = &self.epoll {
            epoll::add(
                epoll,
                lower.wait_fd()?,
                epoll::EventData::new_u64(0),
                epoll::EventFlags::IN,
            )?;
        }
        Ok(())
    }
}

impl FidOps for EventQueue {
    type Class = sys::fid_eq;

    fn close(self: &Arc<Self>, _: &dyn Fn() -> Result<()>) -> Result<()> {
        if let Some(tracker) = &self.tracker {
            tracker.close_all();
        }
        if Arc::strong_count(self) > 1 { Err(Errno::BUSY) } else { Ok(()) }
    }

    fn lacks_wait_object(&self, _: &Eq) -> bool {
        !self.request.has_wait_object()
    }

    fn wait_fd(&self, _: &Eq) -> Result<Option<RawFd>> {
        Ok(self.epoll.as_ref().map(AsRawFd::as_raw_fd))
    }
}

impl EqOps for EventQueue {
    fn read(&self, take: impl FnOnce(&mut Unread) -> Result<usize>) -> Result<usize> {
        let state = &mut *lock(&self.state);
        self.fill(state)?;
        let result = take(&mut state.unread);
        if state.sleepers > 0 && !state.unread.events.is_empty() {
            self.mailbox.wake();
        }
        result
    }

    /// rxm, and MPI above it, spin until a connection is made. The handshake thread, the agent or
    /// the peer may be waiting for this processor in order to make it.
    fn found_nothing(&self) {
        if lock(&self.state).connector.is_dialling() {
            thread::yield_now();
        }
    }

    fn wait(&self, mut deadline: Deadline) -> Result<()> {
        if self.rxm.get().is_some() {
            deadline = deadline.within(RXM_POLL_INTERVAL);
        }
        {
            let mut state = lock(&self.state);
            if !state.unread.events.is_empty() {
                return Ok(());
            }
            state.sleepers += 1;
        }
        let result = self.core.wait(deadline);
        lock(&self.state).sleepers -= 1;
        result
    }

    fn write(&self, event: Event) {
        self.mailbox.post(Message::Event(event));
    }
}

impl Member for EventQueue {
    fn descriptor(&self) -> Option<RawFd> {
        self.core.wait_fd().ok().map(|fd| fd.as_raw_fd())
    }

    fn try_wait(&self) -> Result<()> {
        if !lock(&self.state).unread.events.is_empty() {
            return Err(Errno::AGAIN);
        }
        if let Some(rxm) = self.rxm.get() {
            self.fabric.rxm()?.try_wait(rxm.as_fid()?)?;
        }
        self.fabric.core.lower.try_wait(self.core.as_fid()?)
    }
}

impl ConnectionEvents for EventQueue {
    fn poll(&self) {
        let state = &mut *lock(&self.state);
        let mut has_taken = false;
        while self.take_from_core(state) == Ok(true) {
            has_taken = true;
        }
        // The core's queue no longer signals what has been taken from it.
        if has_taken {
            self.mailbox.wake();
        }
    }

    fn wake(&self) {
        self.mailbox.wake();
    }
}

impl Drop for EventQueue {
    fn drop(&mut self) {
        self.mailbox.close();
    }
}

impl AsFid for EventQueue {
    fn as_fid(&self) -> Result<Fid<'_>> {
        self.core.as_fid()
    }
}

/// An event queue, as rxm's objects are bound to it.
struct RxmQueue(Arc<EventQueue>);

impl AsFid for RxmQueue {
    fn as_fid(&self) -> Result<Fid<'_>> {
        self.0.rxm()?.as_fid()
    }
}
