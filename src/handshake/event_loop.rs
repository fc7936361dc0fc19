//! The state of the handshake thread, and one round of its work.

use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use libfabric::pep::Pep;
use libfabric::{Errno, Fabric, Result};

use super::initiator::{Initiator, Knock, KnockId};
use super::listener::{ListenerEntry, Listening};
use super::quarantine::Quarantine;
use super::reserve::Reserve;
use super::responder::{self, Responder};
use super::silent::Sweeper;
use super::watchdog::Watchdog;
use crate::core_provider::Quirks;
use crate::credentials::Credentials;
use crate::sockets::{self, EpollSet};
use crate::thread::WaitFor;

/// The most events that one source gets in a round, so that a flood on one starves no other.
const MAX_BATCH: usize = 32;
/// The most requests that are refused when their listener closes.
const MAX_LEFTOVER_REQUESTS: usize = 1024;
/// After this many rounds in a row with no request, the loop checks that descriptors are left.
/// Without any, the core fails at `accept` in silence, and the listener stays readable.
const MAX_EMPTY_ROUNDS: u32 = 16;
/// For how long the loop then ignores its listeners.
const SHORTAGE_BACKOFF: Duration = Duration::from_millis(100);
/// How long callers wait for a descriptor to become free. After that they are denied.
const SHORTAGE_TIMEOUT: Duration = Duration::from_secs(3);

/// What the application's threads ask for without waiting.
pub enum Command {
    Start(Box<Knock>),
    Cancel(KnockId),
}

pub struct EventLoop {
    listeners: Vec<Listening>,
    initiator: Initiator,
    responder: Responder,
    quarantine: Quarantine,
    pub credentials: &'static Credentials,
    quirks: &'static Quirks,
    /// It starts with the first listener, if the core needs one.
    watchdog: Option<Watchdog>,
    sweeper: Sweeper,
    /// With this a caller can be accepted and denied. It is there if the core accepts sockets.
    reserve: Option<Reserve<1>>,
    empty_rounds: u32,
    /// Since when the process has had no descriptor with which to accept a caller.
    shortage_start: Option<Instant>,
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
            quarantine: Quarantine::new(fabric, quirks)?,
            credentials,
            quirks,
            watchdog: None,
            sweeper: Sweeper::default(),
            reserve: None,
            empty_rounds: 0,
            shortage_start: None,
        })
    }

    pub fn add_listener(&mut self, entry: ListenerEntry) -> Result<()> {
        if self.quirks.blocks_on_partial_request && self.watchdog.is_none() {
            self.watchdog = Some(Watchdog::start()?);
        }
        if self.index_of(&entry.pep).is_some() {
            return Ok(());
        }
        let mut sockets = None;
        if self.quirks.keeps_silent_sockets {
            self.reserve.get_or_insert_with(Reserve::new);
            match EpollSet::with_listener(entry.pep.wait_fd()?.as_raw_fd()).map_err(Errno::from) {
                Ok(set) => sockets = set,
                Err(errno @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM)) => return Err(errno),
                // The listener works without /proc too.
                Err(_) => {}
            }
        }
        self.listeners.push(Listening { entry, sockets });
        Ok(())
    }

    pub fn remove_listener(&mut self, pep: &Arc<Pep>) {
        let _watched = self.watchdog.as_ref().map(Watchdog::watch);
        let sockets = self.index_of(pep).and_then(|index| self.listeners.remove(index).sockets);
        // The core would leak the requests that are still queued. On tcp, a read that gives nothing
        // may have accepted a socket, whose request the next read finds.
        let read = || pep.next_request().ok().flatten();
        for _ in 0..MAX_LEFTOVER_REQUESTS {
            let Some(incoming) = read().or_else(read) else { break };
            let _ = self.responder.refuse_stranger(&mut self.quarantine, incoming, &[]);
        }
        // It would leak the silent sockets too. Each read closes at least one that is shut down.
        for _ in 0..sockets.map_or(0, |sockets| sockets.shut_down()) {
            if let Some(incoming) = read() {
                let _ = self.responder.refuse_stranger(&mut self.quarantine, incoming, &[]);
            }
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
        self.sweeper.sweep_if_due(&mut self.listeners);
        result?;

        let mut backoff_end = None;
        if self.empty_rounds > MAX_EMPTY_ROUNDS && !self.listeners.is_empty() {
            self.empty_rounds = 0;
            backoff_end = self.handle_any_shortage();
        }
        match self.try_wait(backoff_end) {
            Err(Errno::AGAIN) => Ok(None),
            wait_for => wait_for.map(Some),
        }
    }

    fn index_of(&self, pep: &Arc<Pep>) -> Option<usize> {
        self.listeners.iter().position(|listener| Arc::ptr_eq(&listener.entry.pep, pep))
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
            if let Some(reserve) = &mut self.reserve {
                reserve.refill();
                self.sweeper.count_read();
            }
            let Some(incoming) = listener.entry.pep.next_request()? else { break };
            self.empty_rounds = 0;
            self.shortage_start = None;
            self.responder.handle_request(&mut self.quarantine, &mut listener.entry, incoming);
        }
        Ok(())
    }

    /// If the process has no descriptor left, this tells until when to ignore the listeners.
    fn handle_any_shortage(&mut self) -> Option<Instant> {
        let start = self.shortage_start.take();
        let errno = sockets::spare_descriptor().err()?;
        let start = *self.shortage_start.insert(start.unwrap_or_else(Instant::now));
        if self.sweeper.sweep(&mut self.listeners, Duration::ZERO) {
            return None;
        }
        responder::report_shortage(errno);
        if start.elapsed() >= SHORTAGE_TIMEOUT
            && let Some(reserve) = &mut self.reserve
        {
            reserve.lend(|| {
                for Listening { entry, .. } in &self.listeners {
                    // One read accepts a caller's socket, and the next finds its request.
                    for _ in 0..2 * MAX_BATCH {
                        if let Ok(Some(incoming)) = entry.pep.next_request() {
                            let _ = self.responder.deny_for_shortage(entry, &incoming);
                        }
                    }
                }
            });
        }
        Some(Instant::now() + SHORTAGE_BACKOFF)
    }

    fn try_wait(&self, backoff_end: Option<Instant>) -> Result<WaitFor> {
        let audit_deadline = self.credentials.flush_due_audit();
        let mut fds = self.quarantine.try_wait()?;
        if backoff_end.is_none() {
            for listener in &self.listeners {
                fds.push(listener.entry.pep.try_wait()?.as_raw_fd());
            }
        }
        let deadlines = [
            self.quarantine.deadline(),
            self.initiator.deadline(),
            self.sweeper.deadline(),
            audit_deadline,
            backoff_end,
        ];
        Ok(WaitFor { fds, deadline: deadlines.into_iter().flatten().min() })
    }
}
