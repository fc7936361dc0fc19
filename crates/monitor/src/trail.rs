//! The writer of a service's audit trail.

mod floods;
mod state;
mod store;
mod syslog;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use authkey_io::{AuditSink, lock};
use authkey_proto::audit::{Origin, Record};

use self::state::State;
use crate::Head;

/// How much a trail keeps, and where it is copied.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// The size, in bytes, at which a file is finished and the next begun.
    pub file_size: u64,
    /// How many files are kept, with the current one. Fewer than 2 count as 2.
    pub files: u32,
    /// A datagram socket, such as `/dev/log`, that gets a copy of each record.
    pub syslog: Option<PathBuf>,
}

impl Default for Settings {
    fn default() -> Self {
        Self { file_size: 64 << 20, files: 16, syslog: None }
    }
}

/// Whether a trail is being written.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Health {
    /// Why it can't be, with the remedy.
    pub failing: Option<String>,
    /// How many events could not be written since it was opened.
    pub lost: u64,
}

/// A chained and rotated audit trail, in a folder that no other process writes to.
#[derive(Debug)]
pub struct Trail {
    shared: Arc<Shared>,
    /// The latest head that is known to be on the disk.
    synced: Mutex<Option<Head>>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Debug)]
struct Shared {
    state: Mutex<State>,
    /// Tells the thread that its alarm has changed, or that the trail is closed.
    changed: Condvar,
}

impl Trail {
    /// Continues the trail in `folder`, or starts one. Its own records are those of `origin`.
    ///
    /// A full disk is no error: writes then fail until there is room.
    pub fn open(folder: &Path, origin: Origin, settings: Settings) -> io::Result<Self> {
        let state = Mutex::new(State::open(folder, origin, &settings)?);
        let shared = Arc::new(Shared { state, changed: Condvar::new() });
        let theirs = Arc::clone(&shared);
        let thread = thread::Builder::new().name("audit".into()).spawn(move || theirs.tend())?;
        Ok(Self { shared, synced: Mutex::default(), thread: Some(thread) })
    }

    /// Syncs the trail, and gives the last line that would survive a loss of power.
    ///
    /// It waits for the disk, but writers don't wait for it.
    pub fn head(&self) -> Option<Head> {
        let mut synced = lock(&self.synced);
        let written = lock(&self.shared.state).store.written();
        if let Some((head, files)) = written
            && synced.as_ref() != Some(&head)
            && files.iter().all(|file| file.sync_all().is_ok())
        {
            *synced = Some(head);
        }
        synced.clone()
    }

    /// Whether it is being written.
    pub fn health(&self) -> Health {
        lock(&self.shared.state).health.clone()
    }

    /// Writes the counts that are waiting. A failure shows in [`health`](Self::health).
    pub fn flush(&self) {
        self.shared.change(State::flush);
    }

    /// Its metrics, in Prometheus's text format.
    pub fn metrics(&self) -> String {
        lock(&self.shared.state).metrics()
    }
}

impl AuditSink for Trail {
    fn write(&self, record: Record) -> io::Result<()> {
        self.shared.change(|state| state.write(record, Instant::now()))
    }
}

impl Drop for Trail {
    fn drop(&mut self) {
        lock(&self.shared.state).closed = true;
        self.shared.changed.notify_one();
        let _ = self.thread.take().map(JoinHandle::join);
        self.flush();
    }
}

impl Shared {
    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.state);
        let alarm = state.alarm;
        let outcome = change(&mut state);
        if state.alarm != alarm {
            self.changed.notify_one();
        }
        outcome
    }

    /// Writes counts when they fall due, and tries a failing disk again.
    fn tend(&self) {
        let mut state = lock(&self.state);
        while !state.closed {
            let now = Instant::now();
            state = match state.alarm {
                None => self.changed.wait(state).unwrap_or_else(PoisonError::into_inner),
                Some(alarm) if alarm > now => {
                    let woken = self.changed.wait_timeout(state, alarm - now);
                    woken.unwrap_or_else(PoisonError::into_inner).0
                }
                Some(_) => {
                    state.tend(now);
                    state
                }
            };
        }
    }
}
