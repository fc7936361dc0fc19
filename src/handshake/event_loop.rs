//! The state of the handshake thread, and one round of its work.

use std::os::fd::AsRawFd;
use std::sync::Arc;

use libfabric::pep::Pep;
use libfabric::{Errno, Fabric, Result};
use rustix::event::{EventfdFlags, eventfd};

use super::initiator::{Initiator, Knock, KnockId};
use super::listener::ListenerEntry;
use super::quarantine::Quarantine;
use super::responder::Responder;
use super::watchdog::Watchdog;
use crate::core_provider::Quirks;
use crate::credentials::Credentials;
use crate::thread::WaitFor;

/// The most events that one source gets in a round, so that a flood on one starves no other.
const MAX_BATCH: usize = 32;
/// The most requests that are refused when their listener closes.
const MAX_LEFTOVER_REQUESTS: usize = 1024;
/// After this many rounds in a row with no request, the loop checks that descriptors are left.
/// Without any, the core fails at `accept` in silence, and the listener stays readable.
const MAX_EMPTY_ROUNDS: u32 = 16;

/// What the application's threads ask for without waiting.
pub enum Command {
    Start(Box<Knock>),
    Cancel(KnockId),
}

pub struct EventLoop {
    listeners: Vec<ListenerEntry>,
    initiator: Initiator,
    responder: Responder,
    quarantine: Quarantine,
    pub credentials: &'static Credentials,
    quirks: &'static Quirks,
    /// It starts with the first listener, if the core needs one.
    watchdog: Option<Watchdog>,
    empty_rounds: u32,
}

impl EventLoop {
    pub fn new(
        fabric: &Arc<Fabric>,
        quirks: &'static Quirks,
        credentials: &'static Credentials,
    ) -> Result<Self> {
        Ok(Self {
            listeners: Vec::new(),
            initiator: Initiator::new(credentials, quirks.reply_via),
            responder: Responder::new(credentials, quirks.reply_via),
            quarantine: Quarantine::new(fabric)?,
            credentials,
            quirks,
            watchdog: None,
            empty_rounds: 0,
        })
    }

    pub fn add_listener(&mut self, entry: ListenerEntry) -> Result<()> {
        if self.quirks.blocks_on_partial_request && self.watchdog.is_none() {
            self.watchdog = Some(Watchdog::start()?);
        }
        if !self.listeners.iter().any(|known| Arc::ptr_eq(&known.pep, &entry.pep)) {
            self.listeners.push(entry);
        }
        Ok(())
    }

    pub fn remove_listener(&mut self, pep: &Arc<Pep>) {
        let _watched = self.watchdog.as_ref().map(Watchdog::watch);
        self.listeners.retain(|entry| !Arc::ptr_eq(&entry.pep, pep));
        // The core would leak the requests that are still queued. On tcp, a read that gives nothing
        // may have accepted a socket, whose request the next read finds.
        let read = || pep.next_request().ok().flatten();
        for _ in 0..MAX_LEFTOVER_REQUESTS {
            let Some(incoming) = read().or_else(read) else { break };
            let _ = self.responder.refuse_stranger(&mut self.quarantine, incoming, &[]);
        }
    }

    /// Does what there is to do now. Gives what to sleep on, unless there may be more.
    pub fn poll(&mut self, commands: Vec<Command>) -> Result<Option<WaitFor>> {
        let _watched = self.watchdog.as_ref().map(Watchdog::watch);
        self.empty_rounds += 1;
        for command in commands {
            match command {
                Command::Start(knock) => self.initiator.knock(&mut self.quarantine, knock),
                Command::Cancel(id) => self.initiator.cancel(&mut self.quarantine, id),
            }
        }
        self.initiator.resume(&mut self.quarantine);

        // One source's failure must not keep the others waiting.
        let mut result = self.serve_quarantine();
        for index in 0..self.listeners.len() {
            result = result.and(self.serve_listener(index));
        }
        result?;

        if self.empty_rounds > MAX_EMPTY_ROUNDS {
            self.empty_rounds = 0;
            eventfd(0, EventfdFlags::CLOEXEC)?;
        }
        match self.try_wait() {
            Err(Errno::AGAIN) => Ok(None),
            wait_for => wait_for.map(Some),
        }
    }

    fn serve_quarantine(&mut self) -> Result<()> {
        for _ in 0..MAX_BATCH {
            let has_more = self.quarantine.poll();
            while let Some((id, event)) = self.quarantine.next_event() {
                if self.initiator.owns(id) {
                    self.initiator.handle_event(&mut self.quarantine, id, event);
                } else {
                    self.responder.handle_event(&mut self.quarantine, id, event);
                }
            }
            if !has_more? {
                break;
            }
        }
        Ok(())
    }

    fn serve_listener(&mut self, index: usize) -> Result<()> {
        let listener = &mut self.listeners[index];
        for _ in 0..MAX_BATCH {
            let Some(incoming) = listener.pep.next_request()? else { break };
            self.empty_rounds = 0;
            self.responder.handle_request(&mut self.quarantine, listener, incoming);
        }
        Ok(())
    }

    fn try_wait(&self) -> Result<WaitFor> {
        let audit_deadline = self.credentials.flush_due_audit();
        let mut fds = self.quarantine.try_wait()?;
        for listener in &self.listeners {
            fds.push(listener.pep.try_wait()?.as_raw_fd());
        }
        let deadlines = [self.quarantine.deadline(), self.initiator.deadline(), audit_deadline];
        Ok(WaitFor { fds, deadline: deadlines.into_iter().flatten().min() })
    }
}
