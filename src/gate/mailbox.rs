//! How other threads reach an event queue.
//!
//! A post also puts a marker event in the core's queue. Whatever wait object the application chose
//! is the core's own, so that is all it takes to wake a reader.

use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::time::Duration;

use super::line::Line;
use crate::abi::object::Id;
use crate::abi::{Event, lock, lower};
use crate::door::{ErrandId, Outcome};
use crate::report;

/// The marker's event kind. Applications' own events never enter the core's queue.
pub const MARKER: u32 = u32::from_be_bytes(*b"auth");

pub enum Post {
    /// For the application, as it is.
    Event(Event),
    /// How an endpoint's knock ended.
    Outcome(Id, ErrandId, Outcome),
    /// An endpoint's connection is over.
    End(Id, Weak<Line>),
}

pub struct Mailbox {
    inner: Mutex<Inner>,
    arrival: Condvar,
}

struct Inner {
    posts: Vec<Post>,
    /// Gone once the queue is closed.
    core: Option<Arc<lower::EventQueue>>,
    marked: bool,
}

impl Mailbox {
    pub fn new(core: Arc<lower::EventQueue>) -> Self {
        let inner = Inner { posts: Vec::new(), core: Some(core), marked: false };
        Self { inner: Mutex::new(inner), arrival: Condvar::new() }
    }

    pub fn post(&self, post: Post) {
        lock(&self.inner).posts.push(post);
        self.arrival.notify_all();
        self.wake();
    }

    /// Makes sure that a marker is in the core's queue.
    pub fn wake(&self) {
        let mut inner = lock(&self.inner);
        if let Some(core) = inner.core.as_ref().filter(|_| !inner.marked) {
            match core.notify(MARKER) {
                Ok(()) => inner.marked = true,
                Err(errno) => report::once(format_args!(
                    "the core's event queue refused an event ({errno:?})"
                )),
            }
        }
    }

    /// Takes the posts, now that the marker has been read.
    pub fn collect(&self) -> Vec<Post> {
        let mut inner = lock(&self.inner);
        inner.marked = false;
        std::mem::take(&mut inner.posts)
    }

    /// Takes back the events about `subject`.
    pub fn withdraw(&self, subject: Id) -> Vec<Event> {
        let mut inner = lock(&self.inner);
        let about = |post: &mut Post| matches!(post, Post::Event(event) if event.subject() == Some(subject));
        let events = inner.posts.extract_if(.., about).filter_map(|post| match post {
            Post::Event(event) => Some(event),
            Post::Outcome(..) | Post::End(..) => None,
        });
        events.collect()
    }

    /// Sleeps until there is a post, for at most `limit`.
    pub fn await_post(&self, limit: Duration) {
        let waited = self
            .arrival
            .wait_timeout_while(lock(&self.inner), limit, |inner| inner.posts.is_empty());
        drop(waited.unwrap_or_else(PoisonError::into_inner));
    }

    /// Lets go of the core's queue, so that it closes with ours.
    pub fn close(&self) {
        lock(&self.inner).core = None;
    }
}
