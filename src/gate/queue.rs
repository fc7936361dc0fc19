//! Event queues: the core's, seen through the gate, with the door's news mixed in.

mod calls;

use std::collections::VecDeque;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;
use std::time::Duration;

use authkey_proto::caller::ConnectParams;
use rustix::event::epoll;

pub use self::calls::{Bindings, of, open};
use super::connections::Connections;
use super::endpoint::CoreEndpoint;
use super::line::Line;
use super::mailbox::{MARKER, Mailbox, Post};
use crate::abi::object::Id;
use crate::abi::{Errno, Event, Result, as_timeout, lock, lower, sys};
use crate::domain::Domain;
use crate::fabric::Fabric;
use crate::sentry::Sentry;

/// A blocked read sleeps on the core's queue, and looks at rxm's this often.
const RXM_POLL: Duration = Duration::from_millis(10);

/// Whose object is being bound to the queue.
#[derive(Clone, Copy)]
pub enum Layer {
    Core,
    /// rxm reports joined collectives and inserted addresses, to a queue of its own kind.
    Rxm,
}

type Opener = dyn Fn(&Arc<lower::Fabric>) -> Result<lower::EventQueue> + Send + Sync;

pub struct Queue {
    pub mailbox: Arc<Mailbox>,
    /// Beneath rxm, that of the endpoint whose connections it serves.
    pub sentry: Option<Arc<Sentry>>,
    state: Mutex<State>,
    core: Arc<lower::EventQueue>,
    rxm: OnceLock<lower::EventQueue>,
    /// Opens `rxm` with the application's attributes.
    open_rxm: Box<Opener>,
    /// For an application's queue with a descriptor, one descriptor over both lower queues.
    epoll: Option<OwnedFd>,
    fabric: Arc<Fabric>,
}

struct State {
    events: VecDeque<Event>,
    connections: Connections,
    /// The error data that the application may be reading.
    loan: Vec<u8>,
    /// Threads asleep on the core's queue, who can't see `events`.
    sleepers: usize,
}

impl Queue {
    /// The lower queue that an object of `layer` takes.
    pub fn lower(&self, layer: Layer) -> Result<*mut sys::fid> {
        if let Layer::Core = layer {
            return Ok(self.core.fid());
        }
        let _one_at_a_time = lock(&self.state);
        if let Some(rxm) = self.rxm.get() {
            return Ok(rxm.fid());
        }
        let rxm = (self.open_rxm)(&self.fabric.rxm()?)?;
        self.watch(&rxm)?;
        Ok(self.rxm.get_or_init(|| rxm).fid())
    }

    pub fn add(&self, endpoint: CoreEndpoint, line: Arc<Line>) {
        lock(&self.state).connections.add(endpoint, line);
    }

    /// Closes an endpoint with `close`, while no reader can be using it, and drops its events.
    pub fn remove(&self, endpoint: Id, close: &dyn Fn() -> Result<()>) -> Result<()> {
        let mut state = lock(&self.state);
        close()?;
        state.connections.remove(endpoint);
        state.events.retain(|event| event.subject() != Some(endpoint));
        Ok(())
    }

    pub fn dial(&self, endpoint: Id, domain: &Arc<Domain>, dial: ConnectParams) -> Result<()> {
        lock(&self.state).connections.dial(endpoint, domain, dial)
    }

    /// The connections whose ends have both proved themselves.
    pub fn open_lines(&self) -> Vec<Arc<Line>> {
        lock(&self.state).connections.open_lines()
    }

    pub fn expect_accepted(&self, endpoint: Id) {
        lock(&self.state).connections.expect_accepted(endpoint);
    }

    /// Ends a connection that is still knocking as the core would end it, or gives `false`.
    pub fn cancel_knock(&self, endpoint: Id) -> bool {
        let mut state = lock(&self.state);
        let cancelled = state.connections.cancel_knock(endpoint);
        if cancelled {
            state.events.push_back(Event::Shutdown { endpoint });
            self.mailbox.wake();
        }
        cancelled
    }

    /// Takes back the unread events about a listener or an endpoint.
    pub fn withdraw(&self, subject: Id) -> Vec<Event> {
        let mut state = lock(&self.state);
        let (mut about, others): (VecDeque<_>, _) =
            state.events.drain(..).partition(|event| event.subject() == Some(subject));
        state.events = others;
        about.extend(self.mailbox.withdraw(subject));
        about.into()
    }

    /// `fi_trywait`.
    pub fn try_wait(&self) -> Result<()> {
        if !lock(&self.state).events.is_empty() {
            return Err(Errno::AGAIN);
        }
        if let Some(rxm) = self.rxm.get() {
            self.fabric.rxm()?.try_wait(rxm)?;
        }
        self.fabric.core.fabric.try_wait(&self.core)
    }

    /// Follows a read that found nothing. rxm, and MPI above it, spin until a connection is made,
    /// on a core that the door, the agent or the peer may be waiting for in order to make it.
    fn give_way(&self) {
        if lock(&self.state).connections.is_dialling() {
            thread::yield_now();
        }
    }

    /// Shows `look` the first event, and removes it if `look` succeeds and `consume` is set.
    fn first(
        &self,
        consume: bool,
        look: impl FnOnce(&Event, &mut Vec<u8>) -> Result<usize>,
    ) -> Result<usize> {
        let mut state = lock(&self.state);
        self.fill(&mut state)?;
        let State { events, loan, sleepers, .. } = &mut *state;
        let result = look(events.front().ok_or(Errno::AGAIN)?, loan);
        if consume
            && result.is_ok()
            && let Some(event) = events.pop_front()
        {
            event.hand_over();
        }
        if *sleepers > 0 && !events.is_empty() {
            self.mailbox.wake();
        }
        result
    }

    /// Works through the lower queues until there is an event or they are empty.
    fn fill(&self, state: &mut State) -> Result<()> {
        let State { events, connections, .. } = state;
        while events.is_empty() {
            if self.take_from_core(events, connections)? {
                self.put_connected_before_requests(events, connections)?;
            } else if let Some(limit) = connections.patience() {
                self.mailbox.await_post(limit);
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

    /// Adds what the core's next event stands for, or gives `false` if it has none.
    fn take_from_core(
        &self,
        events: &mut VecDeque<Event>,
        connections: &mut Connections,
    ) -> Result<bool> {
        match self.core.next()? {
            Some(Event::Other { kind: MARKER, .. }) => {
                events.extend(self.mailbox.collect().into_iter().filter_map(|post| match post {
                    Post::Event(event) => Some(event),
                    Post::Outcome(endpoint, errand, outcome) => {
                        connections.on_knock(endpoint, errand, outcome)
                    }
                    Post::End(endpoint, line) => connections.end(endpoint, &line),
                }));
            }
            Some(event) => events.extend(connections.translate(event)),
            None => return Ok(false),
        }
        Ok(true)
    }

    /// Servers expect an accept's `FI_CONNECTED` before the request that its caller makes next.
    /// Requests come by way of the door, and could overtake it. rxm takes them in any order.
    fn put_connected_before_requests(
        &self,
        events: &mut VecDeque<Event>,
        connections: &mut Connections,
    ) -> Result<()> {
        let first = events.iter().position(|event| matches!(event, Event::Request { .. }));
        if let Some(first) = first.filter(|_| !self.fabric.beneath_rxm) {
            while self.take_from_core(events, connections)? {}
            events.make_contiguous()[first..]
                .sort_by_key(|event| !matches!(event, Event::Connected { .. }));
        }
        Ok(())
    }

    /// Sleeps until there may be an event, for at most `limit`.
    fn sleep(&self, limit: Option<Duration>) -> Result<()> {
        let limit = [limit, self.rxm.get().map(|_| RXM_POLL)].into_iter().flatten().min();
        {
            let mut state = lock(&self.state);
            if !state.events.is_empty() {
                return Ok(());
            }
            state.sleepers += 1;
        }
        let result = self.core.wait(as_timeout(limit));
        lock(&self.state).sleepers -= 1;
        result
    }

    fn watch(&self, lower: &lower::EventQueue) -> Result<()> {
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

    fn wait_fd(&self) -> Option<RawFd> {
        self.epoll.as_ref().map(|epoll| epoll.as_fd().as_raw_fd())
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.mailbox.close();
    }
}
