//! The sentries of one domain, and where their cuts are announced.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use super::Sentry;
use crate::abi::object::Id;
use crate::abi::{Errno, Event, Result, lock};
use crate::gate::mailbox::{Mailbox, Post};
use crate::gate::queue::Queue;

#[derive(Default)]
pub struct Sentries {
    all: Mutex<HashMap<Id, Arc<Sentry>>>,
    /// The application may close the queue at any time, so the warden holds only its mailbox.
    subscriber: Mutex<Option<(Weak<Queue>, Arc<Mailbox>)>>,
}

impl Sentries {
    pub fn get(&self, endpoint: Id) -> Option<Arc<Sentry>> {
        lock(&self.all).get(&endpoint).cloned()
    }

    /// Follows a change in the number of keys.
    pub fn review(&self) {
        lock(&self.all).values().for_each(|sentry| sentry.choose_tables(&lock(&sentry.state)));
    }

    pub fn subscribe(&self, queue: &Arc<Queue>) -> Result<()> {
        match &mut *lock(&self.subscriber) {
            Some((open, _)) if open.strong_count() > 0 => Err(Errno::ALREADY),
            slot => {
                *slot = Some((Arc::downgrade(queue), queue.mailbox.clone()));
                Ok(())
            }
        }
    }

    pub(super) fn announce(&self, event: impl FnOnce() -> Event) {
        if let Some((queue, mailbox)) = &*lock(&self.subscriber)
            && queue.strong_count() > 0
        {
            mailbox.post(Post::Event(event()));
        }
    }

    pub(super) fn add(&self, endpoint: Id, sentry: Arc<Sentry>) {
        lock(&self.all).insert(endpoint, sentry);
    }

    /// Forgets an endpoint and its unread events, before its address can be another's.
    pub(super) fn remove(&self, endpoint: Id) {
        lock(&self.all).remove(&endpoint);
        let queue = lock(&self.subscriber).as_ref().and_then(|(queue, _)| queue.upgrade());
        queue.inspect(|queue| drop(queue.withdraw(endpoint)));
    }
}
