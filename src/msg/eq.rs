//! Event queues. The application sees the core's events, once checked, together with our own.

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;
use std::{mem, thread};

use authkey_io::lock;
use libfabric::eq::{self, Eq, EqOps, EqRequest, Unread};
use libfabric::{
    AppFid, AsFid, Class, Deadline, Errno, Event, Exported, Fid, FidOps, Id, LateClose, Object,
    Result, sys,
};
use rustix::event::epoll;

use super::connection::Connection;
use super::connector::Connector;
use super::mailbox::{Mailbox, Message, WAKE_UP};
use crate::core_provider::Layer;
use crate::cq_hook::ClosingEndpoint;
use crate::ep_hook::EpHook;
use crate::fabric::Fabric;

/// A blocked read sleeps on the core's queue, and looks at rxm's this often.
const RXM_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Each object that is bound to the queue holds it.
pub struct EventQueue {
    pub mailbox: Arc<Mailbox>,
    /// Under rxm, the hook of the endpoint whose connections the queue serves.
    pub(super) rdm_hook: Option<Arc<EpHook>>,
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
    /// How many threads are asleep on the core's queue, where they can't see `unread`.
    sleepers: usize,
    closing: Vec<Weak<LateClose<sys::fid_ep>>>,
}

impl EventQueue {
    pub fn open(
        fabric: &Arc<Fabric>,
        request: EqRequest,
        rdm_hook: Option<Arc<EpHook>>,
    ) -> Result<Arc<Self>> {
        let core = Arc::new(request.open_in(&fabric.core.lower)?);
        let mailbox = Arc::new(Mailbox::new(core.clone()));
        // rxm binds nothing of its own to its queue, and the kernel limits how deep epolls may nest.
        let needs_epoll = request.has_wait_fd() && !fabric.is_under_rxm;
        let state = State {
            unread: Unread::new(fabric.core.api_version),
            connector: Connector::new(mailbox.clone(), rdm_hook.clone()),
            sleepers: 0,
            closing: Vec::new(),
        };
        let queue = Self {
            mailbox,
            rdm_hook,
            state: Mutex::new(state),
            core,
            rxm: OnceLock::new(),
            request,
            epoll: needs_epoll.then(|| epoll::create(epoll::CreateFlags::CLOEXEC)).transpose()?,
            fabric: fabric.clone(),
        };
        queue.add_to_epoll(&queue.core)?;
        Ok(Arc::new(queue))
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
        state.unread.events.retain(|event| event.subject() != Some(endpoint));
        Ok(())
    }

    /// Closes `endpoint` with this queue at the latest. Its completion queue has usually done so by
    /// then, but rxm after 2.6 does not read that queue after a close.
    pub(super) fn close_with_queue(&self, endpoint: &ClosingEndpoint) {
        let closing = &mut lock(&self.state).closing;
        closing.retain(|endpoint| endpoint.strong_count() > 0);
        closing.push(Arc::downgrade(endpoint));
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
        let events = &mut lock(&self.state).unread.events;
        let (mut withdrawn, others): (Vec<_>, _) =
            events.drain(..).partition(|event| event.subject() == Some(subject));
        *events = others.into();
        withdrawn.extend(self.mailbox.withdraw(subject));
        withdrawn
    }

    /// `fi_trywait`.
    pub fn try_wait(&self) -> Result<()> {
        if !lock(&self.state).unread.events.is_empty() {
            return Err(Errno::AGAIN);
        }
        if let Some(rxm) = self.rxm.get() {
            self.fabric.rxm()?.try_wait(rxm.as_fid()?)?;
        }
        self.fabric.core.lower.try_wait(self.core.as_fid()?)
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
    fn fill(&self, events: &mut VecDeque<Event>, connector: &mut Connector) -> Result<()> {
        while events.is_empty() {
            if self.take_from_core(events, connector)? {
                self.put_connected_before_requests(events, connector)?;
            } else if let Some(timeout) = connector.time_to_wait() {
                self.mailbox.wait(timeout);
            } else {
                break;
            }
        }
        if events.is_empty()
            && let Some(rxm) = self.rxm.get()
        {
            events.extend(rxm.next()?);
        }
        Ok(())
    }

    /// Adds what the core's next event stands for, or gives `false` if the core has none.
    fn take_from_core(
        &self,
        events: &mut VecDeque<Event>,
        connector: &mut Connector,
    ) -> Result<bool> {
        match self.core.next()? {
            Some(Event::Other { kind: WAKE_UP, .. }) => {
                for message in self.mailbox.take_all() {
                    events.extend(connector.handle_message(message));
                }
            }
            Some(event) => events.extend(connector.handle_event(event)),
            None => return Ok(false),
        }
        Ok(true)
    }

    /// Servers expect an accept's `FI_CONNECTED` before the request that its caller makes next.
    /// Requests come by way of the handshake thread, and could overtake it. rxm takes any order.
    fn put_connected_before_requests(
        &self,
        events: &mut VecDeque<Event>,
        connector: &mut Connector,
    ) -> Result<()> {
        if !self.fabric.is_under_rxm
            && let Some(first) =
                events.iter().position(|event| matches!(event, Event::Request { .. }))
        {
            while self.take_from_core(events, connector)? {}
            events.make_contiguous()[first..]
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
        let closing = mem::take(&mut lock(&self.state).closing);
        for endpoint in closing.iter().filter_map(Weak::upgrade) {
            endpoint.finish();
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
        let State { unread, connector, sleepers, .. } = &mut *lock(&self.state);
        self.fill(&mut unread.events, connector)?;
        let result = take(unread);
        if *sleepers > 0 && !unread.events.is_empty() {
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
