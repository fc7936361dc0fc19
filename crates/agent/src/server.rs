//! The threads that accept a socket's clients and serve them, one each.

use std::collections::HashMap;
use std::fmt::Debug;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{io, mem};

use authkey_cluster::log;
use authkey_io::AuditLog;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::Errno;

use crate::client::{Caller, ClientId};
use crate::lock;

/// For each user who is served. A process takes two: one to ask, and one to watch.
const MAX_CLIENTS: usize = 8192;
/// For each other user, and for all of them, so that they can't crowd out a job.
const MAX_SHARE: usize = 16;
const MAX_STRANGERS: usize = 1024;
/// How long another user's process gets to say hello, so that it can be told why it is refused.
const STRANGER_PATIENCE: Duration = Duration::from_secs(1);
/// The pause when the system is out of descriptors, threads or memory.
const BACK_OFF: Duration = Duration::from_millis(20);

/// What is behind a socket.
pub(crate) trait Host: Debug + Send + Sync {
    /// Whether `uid` has a job here.
    fn serves(&self, uid: u32) -> bool;

    /// However the conversation ends, the client sees it end and may connect again.
    fn converse(&self, caller: Caller, stream: &UnixStream, signals: &Signals) -> io::Result<()>;

    /// A log whose folded denials the server must flush when they are due.
    fn folding(&self) -> Option<&AuditLog> {
        None
    }
}

/// What the server's thread shares with its owner and its clients.
#[derive(Debug)]
pub(crate) struct Signals {
    alarm: OwnedFd,
    departed: Mutex<Vec<ClientId>>,
    stopping: AtomicBool,
}

impl Signals {
    /// Makes the server's thread look at its state again.
    pub(crate) fn wake(&self) {
        // This fails only when the counter is full, and then the thread is about to wake.
        let _ = rustix::io::write(&self.alarm, &1u64.to_ne_bytes());
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::SeqCst)
    }
}

/// Dropping it hangs up on its clients and joins its threads.
#[derive(Debug)]
pub(crate) struct Server {
    signals: Arc<Signals>,
    thread: Option<JoinHandle<()>>,
}

impl Server {
    pub(crate) fn start(listener: UnixListener, host: Arc<dyn Host>) -> io::Result<Self> {
        let alarm = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let signals =
            Arc::new(Signals { alarm, departed: Mutex::default(), stopping: false.into() });
        listener.set_nonblocking(true)?;
        let acceptor = Acceptor {
            listener,
            host,
            signals: signals.clone(),
            clients: HashMap::new(),
            next_id: 0,
            is_failing: false,
        };
        let thread =
            thread::Builder::new().name("authkey-agent".into()).spawn(|| acceptor.run())?;
        Ok(Self { signals, thread: Some(thread) })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.signals.stopping.store(true, Ordering::SeqCst);
        self.signals.wake();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

/// Dropping it hangs up and joins its thread.
struct Client {
    uid: u32,
    stranger: bool,
    stream: Arc<UnixStream>,
    thread: Option<JoinHandle<()>>,
}

impl Drop for Client {
    fn drop(&mut self) {
        let _ = self.stream.shutdown(Shutdown::Both);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

struct Acceptor {
    listener: UnixListener,
    host: Arc<dyn Host>,
    signals: Arc<Signals>,
    clients: HashMap<ClientId, Client>,
    next_id: ClientId,
    is_failing: bool,
}

impl Acceptor {
    /// Denials stand even if their count can't be written.
    fn run(mut self) {
        while !self.signals.is_stopping() {
            self.sleep();
            let departed = mem::take(&mut *lock(&self.signals.departed));
            for id in departed {
                self.clients.remove(&id);
            }
            let _ = self.host.folding().map(AuditLog::flush_due);
            match self.accept() {
                Ok(()) => self.is_failing = false,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => {
                    self.report(&error);
                    thread::sleep(BACK_OFF);
                }
            }
        }
        self.clients.clear();
        let _ = self.host.folding().map(AuditLog::flush);
    }

    /// A process that is left waiting sees only an agent that doesn't answer, so the cause is said here.
    fn report(&mut self, error: &io::Error) {
        if mem::replace(&mut self.is_failing, true) {
            return;
        }
        let remedy = match Errno::from_io_error(error) {
            Some(Errno::MFILE | Errno::NFILE) => {
                "it needs three descriptors for each process; raise the hard limit, `ulimit -Hn`"
            }
            _ => "it needs two threads for each process; check `ulimit -u` and the free memory",
        };
        let clients = self.clients.len();
        log(format_args!("the agent has {clients} clients and can't take more: {error}; {remedy}"));
    }

    /// Waits for a client, the alarm or the audit log's deadline. Waking early is harmless.
    fn sleep(&self) {
        let timeout = self.host.folding().and_then(AuditLog::deadline).and_then(|deadline| {
            Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok()
        });
        let mut sources = [
            PollFd::new(&self.listener, PollFlags::IN),
            PollFd::new(&self.signals.alarm, PollFlags::IN),
        ];
        let _ = poll(&mut sources, timeout.as_ref());
        let _ = rustix::io::read(&self.signals.alarm, &mut [0; 8]);
    }

    /// Accepts one client, or hangs up on it if its quota is used.
    fn accept(&mut self) -> io::Result<()> {
        let stream = Arc::new(self.listener.accept()?.0);
        let (uid, pid) = authkey_io::host::peer(&stream)?;
        let stranger = !self.host.serves(uid);
        let count = |counts: &dyn Fn(&Client) -> bool| {
            self.clients.values().filter(|it| counts(it)).count()
        };
        if count(&|client| client.uid == uid) >= if stranger { MAX_SHARE } else { MAX_CLIENTS }
            || (stranger && count(&|client| client.stranger) >= MAX_STRANGERS)
        {
            return Ok(());
        }
        stream.set_read_timeout(stranger.then_some(STRANGER_PATIENCE))?;
        self.next_id += 1;
        let (id, host, signals) = (self.next_id, self.host.clone(), self.signals.clone());
        let theirs = stream.clone();
        let thread = thread::Builder::new().name("authkey-client".into()).spawn(move || {
            let _ = host.converse(Caller { id, uid, pid, step: None }, &theirs, &signals);
            lock(&signals.departed).push(id);
            signals.wake();
        })?;
        self.clients.insert(id, Client { uid, stranger, stream, thread: Some(thread) });
        Ok(())
    }
}
