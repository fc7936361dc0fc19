//! The threads that accept a socket's clients and serve them, one each.

use std::collections::HashMap;
use std::fmt::Debug;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{io, mem};

use authkey_audit::AuditFile;
use authkey_io::{Worker, WorkerContext};
use rustix::io::Errno;
use tracing::error;

use crate::client::{Caller, ClientId};
use crate::lock;

/// For each user who is served. A process takes three: to ask, to renew leases, and to watch.
const MAX_CLIENTS: usize = 3 * 4096;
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
    fn folding(&self) -> Option<&AuditFile> {
        None
    }
}

/// What the server's thread shares with its owner and its clients.
#[derive(Debug)]
pub(crate) struct Signals {
    context: WorkerContext,
    departed: Mutex<Vec<ClientId>>,
}

impl Signals {
    /// Makes the server's thread look at its state again.
    pub(crate) fn wake(&self) {
        self.context.waker().wake();
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.context.is_stopping()
    }
}

/// Dropping it hangs up on its clients and joins its threads.
#[derive(Debug)]
pub(crate) struct Server {
    _worker: Worker,
}

impl Server {
    pub(crate) fn start(listener: UnixListener, host: Arc<dyn Host>) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        let accept = move |context: &WorkerContext| {
            let signals =
                Arc::new(Signals { context: context.clone(), departed: Mutex::default() });
            Acceptor {
                listener,
                host,
                signals,
                clients: HashMap::new(),
                next_id: 0,
                is_failing: false,
            }
            .run();
        };
        Ok(Self { _worker: Worker::spawn("authkey-agent", accept)? })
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
            let _ = self.host.folding().map(AuditFile::flush_due);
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
        let _ = self.host.folding().map(AuditFile::flush);
    }

    /// A process that is left waiting sees only an agent that doesn't answer, so the cause is said here.
    fn report(&mut self, error: &io::Error) {
        if mem::replace(&mut self.is_failing, true) {
            return;
        }
        let remedy = match Errno::from_io_error(error) {
            Some(Errno::MFILE | Errno::NFILE) => {
                "it needs four descriptors for each process; raise the hard limit, `ulimit -Hn`"
            }
            _ => "it needs three threads for each process; check `ulimit -u` and the free memory",
        };
        let clients = self.clients.len();
        error!("the agent has {clients} clients and can't take more: {error}; {remedy}");
    }

    /// Waits for a client, the alarm or the audit log's deadline. Waking early is harmless.
    fn sleep(&self) {
        let deadline = self.host.folding().and_then(AuditFile::deadline);
        self.signals.context.wait_until(&[self.listener.as_fd()], deadline);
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
