//! The monitor's thread. It follows the agent's epoch, renews leases, and starts each cut.

use std::collections::HashSet;
use std::mem;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use authkey_io::{EpochStream, host, lock};
use authkey_proto::rpc::{Request, Response};
use authkey_proto::{DenyReason, Key, ProverError};
use libfabric::{Errno, Result};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};

use super::auditor::Auditor;
use super::clocks::Clocks;
use super::delegations::Delegations;
use super::table::{Ended, LeaseTable, RETRY_INTERVAL, Right};
use crate::credentials::Credentials;
use crate::log;
use crate::thread::{Task, WaitFor};

/// How long a round's cuts may wait for their audit records.
const AUDIT_TIMEOUT: Duration = Duration::from_millis(500);

enum Renewal {
    /// The lease ends at this uptime.
    Granted(Duration),
    Denied(DenyReason),
    /// Something is out of order. The lease stays valid until it ends.
    Unanswered(DenyReason),
}

pub struct RenewLoop {
    table: Arc<Mutex<LeaseTable>>,
    delegations: Arc<Mutex<Delegations>>,
    credentials: &'static Credentials,
    auditor: Auditor,
    epochs: Option<EpochStream>,
    /// Whether the agent may have been restarted since `epochs` was last opened.
    has_lost_agent: bool,
    /// When next to try to open `epochs`.
    reconnect_at: Instant,
    /// The subscribers that have left the table. Each stays here until its cut has succeeded, so
    /// that neither a failure nor a panic leaves a connection up and unmonitored.
    ended: Vec<Ended>,
    /// Unlike the timeout of `poll`, this timer runs on while the machine is suspended.
    timer: OwnedFd,
}

impl RenewLoop {
    pub fn new(
        table: Arc<Mutex<LeaseTable>>,
        delegations: Arc<Mutex<Delegations>>,
        credentials: &'static Credentials,
    ) -> Result<Self> {
        let timer = timerfd_create(TimerfdClockId::Boottime, TimerfdFlags::CLOEXEC)?;
        Ok(Self {
            table,
            delegations,
            credentials,
            auditor: Auditor::new(credentials),
            epochs: None,
            has_lost_agent: false,
            reconnect_at: Instant::now(),
            ended: Vec::new(),
            timer,
        })
    }

    fn follow_epoch(&mut self) {
        if self.epochs.as_mut().is_some_and(|epochs| epochs.read_pending().is_err()) {
            self.epochs = None;
            self.has_lost_agent = true;
        }
        if self.epochs.is_none() && self.reconnect_at <= Instant::now() {
            self.epochs = self.credentials.watch_epochs();
            self.reconnect_at = Instant::now() + RETRY_INTERVAL;
        }
        // Any request reopens the main connection. That must happen while the job still has its
        // grant, or the agent would not take the records of the cuts that follow the grant's end.
        if self.epochs.is_some() && mem::take(&mut self.has_lost_agent) {
            self.auditor.send(vec![Request::Renew(Key::Default, None)]);
        }
    }

    /// Ends the rights whose connections the agent has cut while this process was stopped.
    fn follow_agents_cuts(&mut self) {
        let next_cut = || lock(&self.delegations).next_cut();
        while let Some((right, reason)) = next_cut() {
            self.ended.extend(lock(&self.table).end(&right, reason));
        }
    }

    /// Renews the leases that are due, and tells whether the agent is answering.
    fn renew_due(&mut self) -> bool {
        let epoch = self.epochs.as_ref().map(EpochStream::epoch);
        let due = lock(&self.table).due(host::uptime(), epoch);
        let mut outage = None;
        for right in due {
            // A hung agent is waited for only once in a round.
            let renewal = outage.map_or_else(|| self.renew(&right), Renewal::Unanswered);
            let mut table = lock(&self.table);
            match renewal {
                Renewal::Granted(until) => table.renewed(&right, until, host::uptime(), epoch),
                Renewal::Denied(reason) => self.ended.extend(table.end(&right, reason)),
                Renewal::Unanswered(reason) => {
                    outage = Some(reason);
                    if !table.unanswered(&right, host::uptime(), epoch) {
                        self.ended.extend(table.end(&right, reason));
                    }
                }
            }
        }
        outage.is_none()
    }

    fn renew(&self, right: &Right) -> Renewal {
        let asked = Clocks::read();
        match self.credentials.renew(right.key, right.peer.clone()) {
            // If the wall clock was set meanwhile, the agent may have read it before or after that.
            // The earlier end is safe, since the agent is asked again before anything is cut.
            Ok(Response::Lease(lease)) => Renewal::Granted(
                asked.uptime_at(lease.until).min(Clocks::read().uptime_at(lease.until)),
            ),
            Err(ProverError::Denied(reason)) if reason.is_outage() => Renewal::Unanswered(reason),
            Err(ProverError::Denied(reason)) => Renewal::Denied(reason),
            Ok(_) | Err(ProverError::NoSession) => Renewal::Unanswered(DenyReason::Version),
        }
    }

    /// Cuts or releases the subscribers that have ended, and reports each cut that fails.
    fn cut_ended(&mut self) {
        let serials: Vec<_> = self.ended.iter().map(|ended| ended.serial).collect();
        for (peer, Errno(errno)) in cut_all(&mut self.ended) {
            let detail = format!(
                "the core failed to shut down the connection with {peer} (error {errno}), so that \
                 peer may still reach this process's memory"
            );
            log::once(format_args!("{detail}; authkey keeps trying, and ending the job stops it"));
            self.auditor.call(move |credentials| credentials.report_unprotected(&detail));
        }
        // A connection that could not be cut stays delegated, so that the agent tries too.
        let uncut: HashSet<_> = self.ended.iter().map(|ended| ended.serial).collect();
        for serial in serials.into_iter().filter(|serial| !uncut.contains(serial)) {
            lock(&self.delegations).withdraw(serial);
        }
    }

    fn set_timer(&self, due: Option<Duration>) -> Result<()> {
        // A wait of zero stops the timer.
        let wait = due.map(|due| due.saturating_sub(host::uptime()).max(Duration::from_nanos(1)));
        let it_value = wait.and_then(|wait| wait.try_into().ok()).unwrap_or_default();
        let setting = Itimerspec { it_interval: Default::default(), it_value };
        timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting)?;
        Ok(())
    }
}

impl Task for RenewLoop {
    fn poll(&mut self) -> Result<Option<WaitFor>> {
        // A round that panicked may have left cuts undone, and the next may panic too.
        self.cut_ended();
        self.follow_epoch();
        let audit_deadline = Instant::now() + AUDIT_TIMEOUT;
        let is_answering = self.renew_due();
        self.follow_agents_cuts();
        self.ended.extend(lock(&self.table).take_lingered(Instant::now()));

        // The records go first if they can, because MPI aborts the moment that it learns of a cut.
        let records = self.ended.iter_mut().filter_map(|ended| ended.record.take()).collect();
        let written = self.auditor.send(records);
        if is_answering {
            let _ = written.recv_timeout(audit_deadline.saturating_duration_since(Instant::now()));
        }
        self.cut_ended();

        // The agent records whatever closes this leaves out when the process ends.
        let closed = mem::take(&mut lock(&self.table).closed);
        if is_answering && self.epochs.is_some() {
            self.auditor.send(closed.into_iter().map(Request::Closed).collect());
        }

        let mut delegations = lock(&self.delegations);
        // Otherwise the next renewal is soon, and a hung agent is not waited for twice.
        let may_connect = is_answering && self.epochs.is_some();
        if may_connect {
            delegations.connect_if_due();
        }

        let table = lock(&self.table);
        let next_due = table.next_due();
        self.set_timer(next_due)?;
        let mut fds = vec![self.timer.as_raw_fd()];
        fds.extend(self.epochs.as_ref().map(|epochs| epochs.as_fd().as_raw_fd()));
        fds.extend(delegations.descriptor());
        let deadlines = [
            delegations.connect_deadline().filter(|_| may_connect),
            table.linger_deadline(),
            (next_due.is_some() && self.epochs.is_none()).then_some(self.reconnect_at),
            (!self.ended.is_empty()).then(|| Instant::now() + RETRY_INTERVAL),
        ];
        Ok(Some(WaitFor { fds, deadline: deadlines.into_iter().flatten().min() }))
    }
}

/// Cuts or releases each subscriber, and keeps those whose cut fails or panics. Gives the peer and
/// the error of each that has failed for the first time.
fn cut_all(ended: &mut Vec<Ended>) -> Vec<(SocketAddr, Errno)> {
    let mut failed = Vec::new();
    ended.retain_mut(|Ended { subscriber, reason, peer, .. }| {
        let result = catch_unwind(AssertUnwindSafe(|| match reason {
            Some(reason) => subscriber.cut(*reason),
            None => {
                subscriber.release();
                Ok(())
            }
        }));
        let Err(errno) = result.unwrap_or(Err(Errno::OTHER)) else { return false };
        failed.extend(peer.take().map(|peer| (peer, errno)));
        true
    });
    failed
}

#[cfg(test)]
mod tests {
    use std::net::{IpAddr, Ipv4Addr};
    use std::sync::mpsc::{self, Sender};

    use super::*;
    use crate::lease_monitor::table::Subscriber;

    const PEER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 1);

    /// Its first cut goes as `first_try` says, and a later one succeeds.
    struct Flaky {
        name: char,
        first_try: Option<fn() -> Result<()>>,
        cuts: Sender<char>,
    }

    impl Subscriber for Flaky {
        fn cut(&mut self, _: DenyReason) -> Result<()> {
            self.first_try.take().map_or(Ok(()), |first_try| first_try())?;
            self.cuts.send(self.name).unwrap();
            Ok(())
        }
    }

    #[test]
    fn a_cut_that_fails_or_panics_is_repeated_and_holds_up_no_other() {
        let (sender, cuts) = mpsc::channel();
        let first_tries: [fn() -> Result<()>; 3] =
            [|| panic!("a bug"), || Err(Errno::IO), || Ok(())];
        let mut ended = Vec::new();
        for (name, first_try) in ('a'..).zip(first_tries) {
            let subscriber =
                Box::new(Flaky { name, first_try: Some(first_try), cuts: sender.clone() });
            ended.push(Ended {
                serial: 0,
                subscriber,
                reason: Some(DenyReason::KeyRevoked),
                record: None,
                peer: Some(PEER),
            });
        }
        assert_eq!(cut_all(&mut ended), [(PEER, Errno::OTHER), (PEER, Errno::IO)]);
        assert_eq!(String::from_iter(cuts.try_iter()), "c");
        assert_eq!(cut_all(&mut ended), []);
        assert_eq!(String::from_iter(cuts.try_iter()), "ab");
        assert!(ended.is_empty());
    }
}
