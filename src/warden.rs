//! The warden: a thread that renews the lease behind each connection, and cuts those that lose it.
//!
//! There is one for each fabric of the core, under `tpm`. It sleeps until a lease is half spent or
//! the agent says that one may have been cut short.

mod book;
mod clocks;
mod rounds;

use std::sync::{Arc, Mutex};
use std::time::Instant;

use authkey_proto::{Attempt, DenyReason, Lease};

pub use self::book::Right;
use self::book::{Book, WardId};
use self::clocks::Clocks;
use self::rounds::Rounds;
use crate::abi::{Result, lock};
use crate::worker::Worker;

/// Hears why a right ended, or `None` if it [lingered](Watch::linger) and didn't.
type Verdict = Box<dyn FnOnce(Option<DenyReason>) + Send>;

struct Shared {
    worker: Arc<Worker>,
    book: Mutex<Book>,
}

#[derive(Default)]
pub struct Warden(Mutex<Option<Arc<Shared>>>);

impl Warden {
    /// Calls `verdict`, on the warden's thread, if `right` ends. It may be under way when the result
    /// is dropped. The end is audited if it is that of a `connection`.
    pub fn watch(
        &self,
        right: Right,
        lease: Lease,
        connection: Option<Attempt>,
        verdict: impl FnOnce(Option<DenyReason>) + Send + 'static,
    ) -> Result<Watch> {
        let shared = self.started()?;
        let now = Clocks::read();
        let lease = (now.uptime_at(lease.until), lease.epoch);
        let (ward, is_first) =
            lock(&shared.book).add(right, lease, now.uptime, connection, Box::new(verdict));
        if is_first {
            shared.worker.ring();
        }
        Ok(Watch { ward: Some(ward), shared })
    }

    fn started(&self) -> Result<Arc<Shared>> {
        let mut running = lock(&self.0);
        if let Some(shared) = running.as_ref().filter(|shared| shared.worker.is_running()) {
            return Ok(shared.clone());
        }
        let shared = Arc::new(Shared { worker: Worker::new()?, book: Mutex::default() });
        shared.worker.start("authkey-warden", Rounds::new(shared.clone())?)?;
        Ok(running.insert(shared).clone())
    }
}

impl Drop for Warden {
    fn drop(&mut self) {
        if let Some(shared) = lock(&self.0).take() {
            shared.worker.stop();
        }
    }
}

/// Dropping it ends the watch.
pub struct Watch {
    ward: Option<WardId>,
    shared: Arc<Shared>,
}

impl Watch {
    /// Keeps watch for a few seconds more over a connection that has ended. The peer's warden may
    /// have been first to cut it, and our application must still learn why.
    pub fn linger(mut self) {
        if let Some(ward) = self.ward.take().filter(|_| self.shared.worker.is_running()) {
            lock(&self.shared.book).linger(ward, Instant::now());
            self.shared.worker.ring();
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if let Some(ward) = self.ward.take().filter(|_| self.shared.worker.is_running()) {
            lock(&self.shared.book).remove(&ward);
            self.shared.worker.ring();
        }
    }
}
