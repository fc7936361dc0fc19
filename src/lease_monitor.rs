//! Renews the lease behind each connection, and has those that lose it cut.
//!
//! Under `tpm`, each of the core's fabrics has one such thread. It sleeps until a lease is half spent
//! or the agent's epoch changes.

mod auditor;
mod clocks;
mod delegations;
mod renew_loop;
mod table;

use std::mem;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use authkey_io::lock;
use authkey_proto::rpc::Delegation;
use authkey_proto::{Attempt, Lease};
use libfabric::Result;
use libfabric::ep::Ep;

use self::clocks::Clocks;
use self::delegations::Delegations;
use self::renew_loop::RenewLoop;
use self::table::{LeaseTable, SubscriptionId};
pub use self::table::{Right, Subscriber};
use crate::core_provider::Quirks;
use crate::credentials::Credentials;
use crate::thread::Thread;

#[derive(Default)]
pub struct LeaseMonitor(Mutex<Option<Arc<Running>>>);

struct Running {
    thread: Arc<Thread>,
    table: Arc<Mutex<LeaseTable>>,
    delegations: Arc<Mutex<Delegations>>,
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
        Ok(Subscription { id, lingers: false, running })
    }

    fn start(&self, credentials: &'static Credentials) -> Result<Arc<Running>> {
        let mut running = lock(&self.0);
        if let Some(running) = running.as_ref().filter(|running| running.thread.worker.is_running())
        {
            return Ok(running.clone());
        }
        let table = Arc::<Mutex<LeaseTable>>::default();
        let delegations = Arc::new(Mutex::new(Delegations::new(credentials)));
        let task = RenewLoop::new(table.clone(), delegations.clone(), credentials)?;
        let thread = Thread::spawn("authkey-leases", task)?;
        Ok(running.insert(Arc::new(Running { thread, table, delegations })).clone())
    }
}

impl Drop for LeaseMonitor {
    fn drop(&mut self) {
        if let Some(running) = lock(&self.0).take() {
            running.thread.worker.stop();
        }
    }
}

/// Dropping it ends the subscription, unless that lingers. A connection must keep it until its
/// endpoint closes and no longer, because the agent may cut the endpoint's queue pair until then.
pub struct Subscription {
    id: SubscriptionId,
    lingers: bool,
    running: Arc<Running>,
}

impl Subscription {
    /// Has the agent cut the connection of `endpoint` if the right ends while this process is stopped.
    pub fn delegate(&self, endpoint: &Ep, quirks: &Quirks, attempt: Attempt, lease: Lease) {
        let SubscriptionId(right, serial) = &self.id;
        let Some(transport) = delegations::transport_of(endpoint, right, quirks) else { return };
        let delegation =
            Delegation { attempt, peer: right.peer.clone(), until: lease.until, transport };
        let mut delegations = lock(&self.running.delegations);
        if delegations.descriptor().is_none() {
            // The monitor must watch the stream that is about to open, or else try again to open it.
            self.running.thread.worker.wake();
        }
        delegations.add(*serial, delegation);
    }

    /// Keeps the subscription of a connection that has ended for a few seconds more. The peer may
    /// have been first to cut it, and our application must still learn why.
    pub fn linger(&mut self) {
        let Running { thread, table, .. } = &*self.running;
        if !mem::replace(&mut self.lingers, true) && thread.worker.is_running() {
            lock(table).linger(self.id.clone(), Instant::now());
            thread.worker.wake();
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let Running { thread, table, delegations } = &*self.running;
        if !thread.worker.is_running() {
            return;
        }
        lock(delegations).withdraw(self.id.1);
        if !self.lingers {
            lock(table).remove(&self.id);
            thread.worker.wake();
        }
    }
}
