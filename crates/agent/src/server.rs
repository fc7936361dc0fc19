//! Accepts the clients of the agent's socket, and gives each a thread.

use std::collections::HashMap;
use std::io;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex};
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use authkey_io::{Worker, WorkerContext, host, lock};
use rustix::io::Errno;
use tracing::error;

/// The limit for each user who has a job here. A process takes up to four connections: for its
/// requests, to renew leases, to watch the epoch, and for its delegations.
const MAX_PER_JOB_USER: usize = 4 * 4096;
/// The limits for each other user and for all of them, which keep them from crowding out a job.
const MAX_PER_OTHER_USER: usize = 16;
const MAX_OF_OTHER_USERS: usize = 1024;
/// Another user's process gets this long for its first request, so that it can be told the denial.
const OTHER_USER_TIMEOUT: Duration = Duration::from_secs(1);
/// The pause when the system is out of descriptors, threads or memory.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(20);

/// Names one connection to the socket. A server never uses a number twice.
pub(crate) type ClientId = u64;

/// A connection to the socket, and the process at its other end.
pub(crate) struct ClientProcess {
    pub(crate) id: ClientId,
    pub(crate) stream: Arc<UnixStream>,
    pub(crate) uid: u32,
    pub(crate) pid: u32,
    /// The step of a scheduler's job that the process is in.
    pub(crate) step: Option<String>,
}

pub(crate) trait ClientHandler: Send + Sync + 'static {
    fn has_job(&self, uid: u32) -> bool;

    /// Runs on the client's thread. When it returns, the client is disconnected and may try again.
    fn serve(&self, client: ClientProcess, server: &WorkerContext) -> io::Result<()>;

    /// Writes the counts of coalesced denials that are due, and gives when the next will be.
    fn flush_due(&self) -> Option<Instant> {
        None
    }
}

/// Dropping the result disconnects the clients and joins their threads.
pub(crate) fn start(listener: UnixListener, handler: impl ClientHandler) -> io::Result<Worker> {
    listener.set_nonblocking(true)?;
    Worker::spawn("authkey-agent", move |context| {
        let server = Server { listener, handler: &handler, context, clients: Mutex::default() };
        thread::scope(|scope| server.run(scope));
    })
}

struct Server<'a> {
    listener: UnixListener,
    handler: &'a dyn ClientHandler,
    context: &'a WorkerContext,
    clients: Mutex<HashMap<ClientId, ClientEntry>>,
}

struct ClientEntry {
    uid: u32,
    has_job: bool,
    stream: Arc<UnixStream>,
}

impl Drop for ClientEntry {
    fn drop(&mut self) {
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

impl Server<'_> {
    fn run<'scope>(&'scope self, scope: &'scope Scope<'scope, '_>) {
        let mut is_failing = false;
        for id in 0.. {
            self.context.wait_until(&[self.listener.as_fd()], self.handler.flush_due());
            if self.context.is_stopping() {
                break;
            }
            match self.accept(id, scope) {
                Ok(()) => is_failing = false,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => {
                    if !is_failing {
                        self.log_failure(&error);
                    }
                    is_failing = true;
                    thread::sleep(ACCEPT_BACKOFF);
                }
            }
        }
        lock(&self.clients).clear();
    }

    /// Accepts one client, and disconnects it at once if its user is over a limit.
    fn accept<'scope>(
        &'scope self,
        id: ClientId,
        scope: &'scope Scope<'scope, '_>,
    ) -> io::Result<()> {
        let stream = Arc::new(self.listener.accept()?.0);
        let (uid, pid) = host::peer(&stream)?;
        let has_job = self.handler.has_job(uid);
        if !self.has_room(uid, has_job) {
            return Ok(());
        }
        stream.set_read_timeout((!has_job).then_some(OTHER_USER_TIMEOUT))?;
        let client = ClientProcess { id, stream: stream.clone(), uid, pid, step: None };
        // The lock is taken first, so that the thread can't remove its entry before that exists.
        let mut clients = lock(&self.clients);
        thread::Builder::new().name("authkey-client".into()).spawn_scoped(scope, move || {
            let _ = self.handler.serve(client, self.context);
            lock(&self.clients).remove(&id);
        })?;
        clients.insert(id, ClientEntry { uid, has_job, stream });
        Ok(())
    }

    fn has_room(&self, uid: u32, has_job: bool) -> bool {
        let clients = lock(&self.clients);
        let of_user = clients.values().filter(|client| client.uid == uid).count();
        if has_job {
            return of_user < MAX_PER_JOB_USER;
        }
        let of_other_users = clients.values().filter(|client| !client.has_job).count();
        of_user < MAX_PER_OTHER_USER && of_other_users < MAX_OF_OTHER_USERS
    }

    /// A process that is left waiting sees only a silent agent, so the log must give the cause.
    fn log_failure(&self, error: &io::Error) {
        let remedy = match Errno::from_io_error(error) {
            Some(Errno::MFILE | Errno::NFILE) => {
                "it needs up to seven descriptors for each process; raise the hard limit, `ulimit -Hn`"
            }
            _ => {
                "it needs up to four threads for each process; check `ulimit -u` and the free memory"
            }
        };
        let clients = lock(&self.clients).len();
        error!("the agent has {clients} clients and can't take more: {error}; {remedy}");
    }
}
