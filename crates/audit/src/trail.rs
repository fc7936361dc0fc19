//! The writer of a service's audit trail.

mod rate_limits;
mod store;
mod syslog;
mod writer;

use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use authkey_io::{Worker, WorkerContext, lock};

pub use self::store::TrailSettings;
use self::writer::Writer;
pub use self::writer::{TrailCounts, TrailHealth};
use crate::{AuditSink, ChainHead, Origin, Record};

/// A chained and rotated audit trail, in a folder that no other process writes to.
#[derive(Debug)]
pub struct AuditTrail {
    writer: Arc<Mutex<Writer>>,
    /// The latest head that is known to be on the disk.
    synced: Mutex<Option<ChainHead>>,
    worker: Worker,
}

impl AuditTrail {
    /// Continues the trail in `folder`, or starts one. Its own records are those of `origin`.
    ///
    /// A full disk is no error: writes then fail until there is room.
    pub fn open(folder: &Path, origin: Origin, settings: TrailSettings) -> io::Result<Self> {
        let writer = Arc::new(Mutex::new(Writer::open(folder, origin, &settings)?));
        let shared = Arc::clone(&writer);
        let worker = Worker::spawn("audit", move |context| run_timer(&shared, context))?;
        Ok(Self { writer, synced: Mutex::default(), worker })
    }

    /// Syncs the trail, and gives the last line that would survive a loss of power.
    ///
    /// It waits for the disk, but writers don't wait for it.
    pub fn head(&self) -> Option<ChainHead> {
        let mut synced = lock(&self.synced);
        let written = lock(&self.writer).store.written();
        if let Some((head, files)) = written
            && synced.as_ref() != Some(&head)
            && files.iter().all(|file| file.sync_all().is_ok())
        {
            *synced = Some(head);
        }
        synced.clone()
    }

    pub fn health(&self) -> TrailHealth {
        lock(&self.writer).health.clone()
    }

    /// Writes the counts that are waiting. A failure shows in [`health`](Self::health).
    pub fn flush(&self) {
        self.change(Writer::flush);
    }

    pub fn counts(&self) -> TrailCounts {
        lock(&self.writer).counts.clone()
    }

    fn change<T>(&self, change: impl FnOnce(&mut Writer) -> T) -> T {
        let mut writer = lock(&self.writer);
        let next_timer = writer.next_timer;
        let outcome = change(&mut writer);
        if writer.next_timer != next_timer {
            self.worker.wake();
        }
        outcome
    }
}

impl AuditSink for AuditTrail {
    fn write(&self, record: Record) -> io::Result<()> {
        self.change(|writer| writer.write(record, Instant::now()))
    }
}

impl Drop for AuditTrail {
    fn drop(&mut self) {
        self.worker.stop();
        self.flush();
    }
}

/// Writes counts when they fall due, and tries a failing disk again.
fn run_timer(writer: &Mutex<Writer>, context: &WorkerContext) {
    while !context.is_stopping() {
        let mut writer = lock(writer);
        let now = Instant::now();
        if writer.next_timer.is_some_and(|next_timer| next_timer <= now) {
            writer.on_timer(now);
        }
        let next_timer = writer.next_timer;
        drop(writer);
        context.wait_until(&[], next_timer);
    }
}
