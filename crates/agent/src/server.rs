//! The socket, and the thread that accepts clients and flushes folded denials.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{fs, io, mem};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::net::sockopt::socket_peercred;

use crate::client::{Client, ClientId};
use crate::service::Service;
use crate::{Error, lock};

/// A process takes two: one to ask, and one to watch.
const MAX_CLIENTS: usize = 8192;
/// Other users have a quota of their own, so they can't crowd out the job.
const MAX_STRANGERS: usize = 16;
/// The pause when the system is out of descriptors, threads or memory.
const BACK_OFF: Duration = Duration::from_millis(20);

/// What the server's thread shares with its owner and its clients.
#[derive(Debug)]
pub(crate) struct Shared {
    pub(crate) service: Service,
    alarm: OwnedFd,
    departed: Mutex<Vec<ClientId>>,
    stopping: AtomicBool,
}

impl Shared {
    /// Makes the server's thread look at its state again.
    pub(crate) fn wake(&self) {
        // This fails only when the counter is full, and then the thread is about to wake.
        let _ = rustix::io::write(&self.alarm, &1u64.to_ne_bytes());
    }

    pub(crate) fn depart(&self, client: ClientId) {
        self.service.forget(client);
        lock(&self.departed).push(client);
        self.wake();
    }
}

#[derive(Debug)]
pub(crate) struct Server {
    path: PathBuf,
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Server {
    pub(crate) fn start(path: PathBuf, service: Service) -> Result<Self, Error> {
        let alarm =
            eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(io::Error::from)?;
        let shared =
            Arc::new(Shared { service, alarm, departed: Mutex::default(), stopping: false.into() });
        let listener = UnixListener::bind(&path)
            .map_err(|source| Error::Bind { path: path.clone(), source })?;
        // From here on, a failure drops `server`, which removes the socket.
        let mut server = Self { path, shared: shared.clone(), thread: None };
        listener.set_nonblocking(true)?;
        let acceptor = Acceptor { listener, shared, clients: HashMap::new(), next_id: 0 };
        server.thread =
            Some(thread::Builder::new().name("authkey-agent".into()).spawn(|| acceptor.run())?);
        Ok(server)
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
        self.shared.stopping.store(true, Ordering::SeqCst);
        self.shared.wake();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
        let _ = self.shared.service.audit_log().flush();
    }
}

struct Acceptor {
    listener: UnixListener,
    shared: Arc<Shared>,
    clients: HashMap<ClientId, Client>,
    next_id: ClientId,
}

impl Acceptor {
    fn run(mut self) {
        while !self.shared.stopping.load(Ordering::SeqCst) {
            self.sleep();
            let departed = mem::take(&mut *lock(&self.shared.departed));
            for id in departed {
                self.clients.remove(&id);
            }
            // The denials stand even if their count can't be written.
            let _ = self.shared.service.audit_log().flush_due();
            if self.accept().is_err_and(|error| error.kind() != io::ErrorKind::WouldBlock) {
                thread::sleep(BACK_OFF);
            }
        }
    }

    /// Waits for a client, the alarm or the audit log's deadline. Waking early is harmless.
    fn sleep(&self) {
        let timeout = self.shared.service.audit_log().deadline().and_then(|deadline| {
            Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok()
        });
        let mut sources = [
            PollFd::new(&self.listener, PollFlags::IN),
            PollFd::new(&self.shared.alarm, PollFlags::IN),
        ];
        let _ = poll(&mut sources, timeout.as_ref());
        let _ = rustix::io::read(&self.shared.alarm, &mut [0; 8]);
    }

    /// Accepts one client, or hangs up on it if its quota is used.
    fn accept(&mut self) -> io::Result<()> {
        let (stream, _) = self.listener.accept()?;
        let uid = socket_peercred(&stream)?.uid.as_raw();
        let stranger = !self.shared.service.serves(uid);
        let quota = if stranger { MAX_STRANGERS } else { MAX_CLIENTS };
        if self.clients.values().filter(|client| client.stranger == stranger).count() < quota {
            self.next_id += 1;
            let client = Client::spawn(self.shared.clone(), self.next_id, stream, uid, stranger)?;
            self.clients.insert(self.next_id, client);
        }
        Ok(())
    }
}
