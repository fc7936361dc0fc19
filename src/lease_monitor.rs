//! Renews the lease behind each connection, and has those that lose it cut.
//!
//! Under `tpm`, each of the core's fabrics has one such thread. It sleeps until a lease is half spent
//! or the agent's epoch changes.

mod auditor;
mod clocks;
mod renew_loop;
mod table;

use std::sync::{Arc, Mutex};
use std::time::Instant;

use authkey_io::lock;
use authkey_proto::{Attempt, Lease};
use libfabric::Result;

use self::clocks::Clocks;
use self::renew_loop::RenewLoop;
use self::table::{LeaseTable, SubscriptionId};
pub use self::table::{Right, Subscriber};
use crate::credentials::Credentials;
use crate::thread::Thread;

#[derive(Default)]
pub struct LeaseMonitor(Mutex<Option<Arc<Running>>>);

struct Running {
    thread: Arc<Thread>,
    table: Arc<Mutex<LeaseTable>>,
}

impl LeaseMonitor {
    /// Tells `subscriber` if `right` ends. That call may be under way when the result is dropped.
    /// The end is audited if it is that of a `connection`.
    pub fn subscribe(
        &self,
        credentials: &'static Credentials,
        right: Right,
        lease: Lease,
        connection: Option<Attempt>,
        subscriber: impl Subscriber,
    ) -> Result<Subscription> {
        let running = self.start(credentials)?;
        let now = Clocks::read();
        let lease = (now.uptime_at(lease.until), lease.epoch);
        let (id, is_new_right) =
            lock(&running.table).add(right, lease, now.uptime, connection, Box::new(subscriber));
        if is_new_right {
            running.thread.worker.wake();
        }
        Ok(Subscription { id: Some(id), running })
    }

    fn start(&self, credentials: &'static Credentials) -> Result<Arc<Running>> {
        let mut running = lock(&self.0);
        if let Some(running) = running.as_ref().filter(|running| running.thread.worker.is_running())
        {
            return Ok(running.clone());
        }
        let table = Arc::<Mutex<LeaseTable>>::default();
        let thread = Thread::spawn("authkey-leases", RenewLoop::new(table.clone(), credentials)?)?;
        Ok(running.insert(Arc::new(Running { thread, table })).clone())
    }
}

impl Drop for LeaseMonitor {
    fn drop(&mut self) {
        if let Some(running) = lock(&self.0).take() {
            running.thread.worker.stop();
        }
    }
}

/// Dropping it ends the subscription.
pub struct Subscription {
    id: Option<SubscriptionId>,
    running: Arc<Running>,
}

impl Subscription {
    /// Keeps the subscription of a connection that has ended for a few seconds more. The peer may
    /// have been first to cut it, and our application must still learn why.
    pub fn linger(mut self) {
        self.end(|table, id| table.linger(id, Instant::now()));
    }

    fn end(&mut self, end: impl FnOnce(&mut LeaseTable, SubscriptionId)) {
        let Running { thread, table } = &*self.running;
        if let Some(id) = self.id.take()
            && thread.worker.is_running()
        {
            end(&mut lock(table), id);
            thread.worker.wake();
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.end(|table, id| drop(table.remove(&id)));
    }
}
