//! The writer of a service's audit trail.

mod floods;
mod state;
mod store;
mod syslog;

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use authkey_io::{Worker, WorkerContext, lock};
use authkey_proto::DenyReason;

use self::state::State;
use crate::{AuditSink, ChainHead, Event, Origin, Record};

/// How much a trail keeps, and where it is copied.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TrailSettings {
    /// The size, in bytes, at which a file is finished and the next begun.
    pub file_size: u64,
    /// How many files are kept, with the current one. Fewer than 2 count as 2.
    pub files: u32,
    /// A datagram socket, such as `/dev/log`, that gets a copy of each record.
    pub syslog: Option<PathBuf>,
}

impl Default for TrailSettings {
    fn default() -> Self {
        Self { file_size: 64 << 20, files: 16, syslog: None }
    }
}

/// Whether a trail is being written.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TrailHealth {
    /// Why it can't be, with the remedy.
    pub failing: Option<String>,
    /// How many events could not be written since it was opened.
    pub lost: u64,
}

/// What a trail has been given since it was opened.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TrailCounts {
    /// How many events there were of each kind and reason, written or not.
    pub events: HashMap<(Event, Option<DenyReason>), u64>,
    /// How many copies syslog missed.
    pub syslog_dropped: u64,
}

/// A chained and rotated audit trail, in a folder that no other process writes to.
#[derive(Debug)]
pub struct AuditTrail {
    state: Arc<Mutex<State>>,
    /// The latest head that is known to be on the disk.
    synced: Mutex<Option<ChainHead>>,
    worker: Worker,
}

impl AuditTrail {
    /// Continues the trail in `folder`, or starts one. Its own records are those of `origin`.
    ///
    /// A full disk is no error: writes then fail until there is room.
    pub fn open(folder: &Path, origin: Origin, settings: TrailSettings) -> io::Result<Self> {
        let state = Arc::new(Mutex::new(State::open(folder, origin, &settings)?));
        let theirs = Arc::clone(&state);
        let worker = Worker::spawn("audit", move |context| run_timer(&theirs, context))?;
        Ok(Self { state, synced: Mutex::default(), worker })
    }

    /// Syncs the trail, and gives the last line that would survive a loss of power.
    ///
    /// It waits for the disk, but writers don't wait for it.
    pub fn head(&self) -> Option<ChainHead> {
        let mut synced = lock(&self.synced);
        let written = lock(&self.state).store.written();
        if let Some((head, files)) = written
            && synced.as_ref() != Some(&head)
            && files.iter().all(|file| file.sync_all().is_ok())
        {
            *synced = Some(head);
        }
        synced.clone()
    }

    /// Whether it is being written.
    pub fn health(&self) -> TrailHealth {
        lock(&self.state).health.clone()
    }

    /// Writes the counts that are waiting. A failure shows in [`health`](Self::health).
    pub fn flush(&self) {
        self.change(State::flush);
    }

    /// What it has been given, for metrics.
    pub fn counts(&self) -> TrailCounts {
        lock(&self.state).counts()
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.state);
        let alarm = state.alarm;
        let outcome = change(&mut state);
        if state.alarm != alarm {
            self.worker.wake();
        }
        outcome
    }
}

impl AuditSink for AuditTrail {
    fn write(&self, record: Record) -> io::Result<()> {
        self.change(|state| state.write(record, Instant::now()))
    }
}

impl Drop for AuditTrail {
    fn drop(&mut self) {
        self.worker.stop();
        self.flush();
    }
}

/// Writes counts when they fall due, and tries a failing disk again.
fn run_timer(state: &Mutex<State>, context: &WorkerContext) {
    while !context.is_stopping() {
        let mut state = lock(state);
        let now = Instant::now();
        if state.alarm.is_some_and(|alarm| alarm <= now) {
            state.tend(now);
        }
        let alarm = state.alarm;
        drop(state);
        context.wait_until(&[], alarm);
    }
}
