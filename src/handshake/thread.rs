//! Starts the handshake thread, and passes the application's requests to it.

use std::mem;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use authkey_io::lock;
use authkey_proto::caller::ConnectParams;
use libfabric::pep::Pep;
use libfabric::{Errno, Fabric, Info, Result};

use super::event_loop::{Command, EventLoop};
use super::initiator::{Knock, KnockId, Outcome};
use super::listener::ListenerEntry;
use crate::core_provider::Quirks;
use crate::credentials::Credentials;
use crate::thread::{Task, Thread, WaitFor};

/// The handshake thread of one of the core's fabrics. It starts at the first listen or connect.
pub struct HandshakeThread {
    fabric: Arc<Fabric>,
    quirks: &'static Quirks,
    running: Mutex<Option<Arc<Running>>>,
}

struct Running {
    thread: Arc<Thread>,
    shared: Arc<Shared>,
}

struct Shared {
    /// The thread holds this lock while it works. The loop is gone once the thread has ended.
    event_loop: Mutex<Option<EventLoop>>,
    /// Whoever waits for `event_loop` holds this, so that a busy thread can't take that straight back.
    next_in_line: Mutex<()>,
    commands: Mutex<Vec<Command>>,
}

/// A knock in progress. Dropping the handle cancels the knock.
pub struct KnockHandle {
    id: KnockId,
    running: Option<Arc<Running>>,
}

impl HandshakeThread {
    pub fn new(fabric: &Arc<Fabric>, quirks: &'static Quirks) -> Self {
        Self { fabric: fabric.clone(), quirks, running: Mutex::default() }
    }

    /// Knocks from a domain like that of `info`. `reply` is called once, on the handshake thread.
    pub fn knock(
        &self,
        credentials: &'static Credentials,
        info: Arc<Info>,
        params: ConnectParams,
        reply: impl FnOnce(KnockId, Outcome) + Send + 'static,
    ) -> Result<KnockHandle> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let running = self.start(credentials)?;
        let id = KnockId(NEXT_ID.fetch_add(1, Ordering::Relaxed));
        running.send(Command::Start(Knock::new(id, info, params, Box::new(reply))));
        Ok(KnockHandle { id, running: Some(running) })
    }

    /// Takes over the requests of a passive endpoint that is listening.
    pub fn add_listener(
        &self,
        credentials: &'static Credentials,
        entry: ListenerEntry,
    ) -> Result<()> {
        self.start(credentials)?.change(|event_loop| event_loop.add_listener(entry))?
    }

    /// When this returns, nothing more is delivered for `pep`.
    pub fn remove_listener(&self, pep: &Arc<Pep>) {
        let running = lock(&self.running).clone();
        if let Some(running) = running {
            // This fails only if the thread has stopped, which comes to the same.
            let _ = running.change(|event_loop| event_loop.remove_listener(pep));
        }
    }

    fn start(&self, credentials: &'static Credentials) -> Result<Arc<Running>> {
        let mut running = lock(&self.running);
        if let Some(running) = running.as_ref().filter(|running| running.thread.worker.is_running())
        {
            return Ok(running.clone());
        }
        let shared = Arc::new(Shared {
            event_loop: Mutex::new(Some(EventLoop::new(&self.fabric, self.quirks, credentials)?)),
            next_in_line: Mutex::default(),
            commands: Mutex::default(),
        });
        let thread = Thread::spawn("authkey", shared.clone())?;
        Ok(running.insert(Arc::new(Running { thread, shared })).clone())
    }
}

impl Drop for HandshakeThread {
    fn drop(&mut self) {
        if let Some(running) = lock(&self.running).take() {
            running.thread.worker.stop();
        }
    }
}

impl Running {
    fn send(&self, command: Command) {
        if self.thread.worker.is_running() {
            lock(&self.shared.commands).push(command);
            self.thread.worker.wake();
        }
    }

    /// Changes the event loop between two of its polls.
    fn change<T>(&self, change: impl FnOnce(&mut EventLoop) -> T) -> Result<T> {
        if !self.thread.worker.is_running() {
            return Err(Errno::BADSTATE);
        }
        let result = change(self.shared.event_loop().as_mut().ok_or(Errno::BADSTATE)?);
        self.thread.worker.wake();
        Ok(result)
    }
}

impl Shared {
    fn event_loop(&self) -> MutexGuard<'_, Option<EventLoop>> {
        let _next_in_line = lock(&self.next_in_line);
        lock(&self.event_loop)
    }
}

impl Task for Arc<Shared> {
    fn poll(&mut self) -> Result<Option<WaitFor>> {
        let commands = mem::take(&mut *lock(&self.commands));
        self.event_loop().as_mut().ok_or(Errno::BADSTATE)?.poll(commands)
    }

    fn finish(&mut self, is_exiting: bool) {
        let mut event_loop = self.event_loop();
        if let Some(event_loop) = &*event_loop {
            event_loop.credentials.flush_audit();
        }
        if !is_exiting {
            *event_loop = None;
        }
    }
}

impl KnockHandle {
    pub fn id(&self) -> KnockId {
        self.id
    }

    /// Drops the handle of a knock that has ended, without waking the thread to cancel it.
    pub fn finish(mut self) {
        self.running = None;
    }
}

impl Drop for KnockHandle {
    fn drop(&mut self) {
        if let Some(running) = &self.running {
            running.send(Command::Cancel(self.id));
        }
    }
}
