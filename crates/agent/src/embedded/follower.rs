//! Keeps an agent's bulletin up to date with the ledger's file.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use authkey_trust::ledger::Ledger;
use authkey_trust::{Clock, Grant};

use super::{Error, Store};
use crate::{Bulletin, lock};

/// How often the file is read. inotify would miss another host's changes.
const INTERVAL: Duration = Duration::from_millis(100);
/// How long reads may fail before the ledger counts as unreadable. On NFS one fails whenever
/// another host replaces the file in mid-read.
const GRACE: Duration = Duration::from_secs(1);
/// While a read hangs, the last ledger holds for as long as a grant does, and at least this long.
const LEAST_TRUST: Duration = Duration::from_secs(10);
/// How long a request waits for a fresh read.
const PATIENCE: Duration = Duration::from_secs(1);

/// The thread that does it, so that a slow disk holds up no request. It stops when dropped.
#[derive(Debug)]
pub(super) struct Follower {
    pub(super) bulletin: Arc<Bulletin>,
    signal: Arc<(Mutex<Progress>, Condvar)>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Debug, Default)]
struct Progress {
    /// How many fresh reads have been asked for, and how many of those a finished read answers.
    asked: u64,
    answered: u64,
    stopping: bool,
}

impl Follower {
    pub(super) fn start(store: Store, grant: &Grant, clock: Arc<dyn Clock>) -> Result<Self, Error> {
        let bulletin = Arc::new(Bulletin::new(grant.identity().clone()).map_err(Error::System)?);
        let mut reader = Reader {
            store,
            bulletin: bulletin.clone(),
            clock,
            trust: grant.lifetime().max(LEAST_TRUST),
            last: Default::default(),
            failing_since: None,
        };
        reader.read()?;
        let signal = Arc::default();
        let theirs = Arc::clone(&signal);
        let thread =
            thread::Builder::new().name("authkey-ledger".into()).spawn(move || reader.run(&theirs));
        Ok(Self { bulletin, signal, thread: Some(thread.map_err(Error::System)?) })
    }

    /// Waits for a read that begins after this call.
    pub(super) fn catch_up(&self) {
        let (progress, changed) = &*self.signal;
        let mut progress = lock(progress);
        progress.asked += 1;
        let ours = progress.asked;
        changed.notify_all();
        drop(changed.wait_timeout_while(progress, PATIENCE, |it| it.answered < ours));
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        lock(&self.signal.0).stopping = true;
        self.signal.1.notify_all();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

struct Reader {
    store: Store,
    bulletin: Arc<Bulletin>,
    clock: Arc<dyn Clock>,
    trust: Duration,
    /// The last good contents, if there was a file, and what they say.
    last: (Option<Vec<u8>>, Arc<Ledger>),
    failing_since: Option<Instant>,
}

impl Reader {
    fn run(mut self, (progress, changed): &(Mutex<Progress>, Condvar)) {
        loop {
            let idle = |it: &mut Progress| it.answered == it.asked && !it.stopping;
            let (state, _) = changed
                .wait_timeout_while(lock(progress), INTERVAL, idle)
                .unwrap_or_else(PoisonError::into_inner);
            if state.stopping {
                return;
            }
            let asked = state.asked;
            drop(state);
            match self.read() {
                Ok(()) => self.failing_since = None,
                Err(Error::Io(..))
                    if self.failing_since.get_or_insert_with(Instant::now).elapsed() < GRACE => {}
                Err(_) => self.bulletin.withdraw(),
            }
            lock(progress).answered = asked;
            changed.notify_all();
        }
    }

    fn read(&mut self) -> Result<(), Error> {
        let bytes = self.store.read_bytes()?;
        if bytes != self.last.0 {
            let ledger = self.store.decode(bytes.as_deref())?;
            self.last = (bytes, Arc::new(ledger));
        }
        self.bulletin.post(self.last.1.clone(), self.trust, self.clock.now());
        Ok(())
    }
}
