//! How other threads reach an event queue.
//!
//! Posting a message also puts a wake-up event in the core's queue. The application's wait object is
//! the core's own, so that is all it takes to wake a reader.

use std::mem;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use authkey_io::lock;
use libfabric::eq::Eq;
use libfabric::{Event, Id};

use crate::ep_hook::Peer;
use crate::handshake::{KnockId, Outcome};
use crate::log;

/// The kind of the wake-up event. The application's own events never enter the core's queue.
pub const WAKE_UP: u32 = u32::from_be_bytes(*b"auth");

pub enum Message {
    /// An event for the application.
    Event(Event),
    /// An endpoint's knock has ended.
    Knocked(Id, KnockId, Outcome),
    /// An endpoint's connection with this peer is over.
    Ended(Id, Arc<Peer>),
}

pub struct Mailbox {
    state: Mutex<State>,
    arrival: Condvar,
}

struct State {
    messages: Vec<Message>,
    /// It is gone once the queue has closed.
    core: Option<Arc<Eq>>,
    has_wake_up: bool,
}

impl Mailbox {
    pub fn new(core: Arc<Eq>) -> Self {
        let state = State { messages: Vec::new(), core: Some(core), has_wake_up: false };
        Self { state: Mutex::new(state), arrival: Condvar::new() }
    }

    pub fn post(&self, message: Message) {
        lock(&self.state).messages.push(message);
        self.arrival.notify_all();
        self.wake();
    }

    /// Makes sure that a wake-up event is in the core's queue.
    pub fn wake(&self) {
        let mut state = lock(&self.state);
        let Some(core) = state.core.as_ref().filter(|_| !state.has_wake_up) else { return };
        match core.notify(WAKE_UP) {
            Ok(()) => state.has_wake_up = true,
            Err(errno) => {
                log::once(format_args!("the core's event queue refused an event ({errno:?})"))
            }
        }
    }

    /// Takes the messages, now that the wake-up event has been read.
    pub fn take_all(&self) -> Vec<Message> {
        let mut state = lock(&self.state);
        state.has_wake_up = false;
        mem::take(&mut state.messages)
    }

    /// Takes back the events about `subject`.
    pub fn withdraw(&self, subject: Id) -> Vec<Event> {
        let mut state = lock(&self.state);
        let mut withdrawn = Vec::new();
        for message in mem::take(&mut state.messages) {
            match message {
                Message::Event(event) if event.subject() == Some(subject) => withdrawn.push(event),
                other => state.messages.push(other),
            }
        }
        withdrawn
    }

    /// Sleeps until there is a message, for at most `timeout`.
    pub fn wait(&self, timeout: Duration) {
        let waited = self
            .arrival
            .wait_timeout_while(lock(&self.state), timeout, |state| state.messages.is_empty());
        drop(waited.unwrap_or_else(PoisonError::into_inner));
    }

    /// Lets go of the core's queue, so that it closes with ours.
    pub fn close(&self) {
        lock(&self.state).core = None;
    }
}
