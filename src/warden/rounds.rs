//! The warden's thread: hears the agent, asks it, and cuts.

use std::mem;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use authkey_io::{EpochStream, host};
use authkey_proto::rpc::{Request, Response};
use authkey_proto::{DenyReason, ProverError};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

use super::Shared;
use super::book::{Ended, RETRY, Right};
use super::clocks::Clocks;
use crate::abi::{Result, lock};
use crate::credentials::Credentials;
use crate::worker::{Rest, Work};

/// How long a round's cuts may wait for their audit records.
const AUDIT_FIRST: Duration = Duration::from_millis(500);

#[derive(Clone, Copy)]
enum Answer {
    /// The lease ends at this uptime.
    Yes(Duration),
    No(DenyReason),
    /// Something is out of order. The lease stands until it ends.
    Unknown(DenyReason),
}

pub struct Rounds {
    shared: Arc<Shared>,
    credentials: &'static Credentials,
    tidings: Option<EpochStream>,
    /// When next to try for `tidings`.
    redial: Instant,
    /// Unlike `poll`'s timeout, it runs on while the machine is suspended.
    timer: OwnedFd,
}

impl Rounds {
    pub fn new(shared: Arc<Shared>) -> Result<Self> {
        Ok(Self {
            shared,
            credentials: Credentials::get()?,
            tidings: None,
            redial: Instant::now(),
            timer: rustix::time::timerfd_create(TimerfdClockId::Boottime, TimerfdFlags::CLOEXEC)?,
        })
    }

    fn listen(&mut self) {
        if self.tidings.as_mut().is_some_and(|tidings| tidings.read_pending().is_err()) {
            self.tidings = None;
        }
        if self.tidings.is_none() && self.redial <= Instant::now() {
            self.tidings = self.credentials.agent().and_then(|agent| agent.watch_epochs().ok());
            self.redial = Instant::now() + RETRY;
        }
    }

    fn ask(&self, right: &Right) -> Answer {
        use DenyReason::{AuditFailed, NoAgent, NoAuthority, NoLedger, NoTpm};
        let asked = Clocks::read();
        match self.credentials.ask(&Request::Renew(right.key, right.peer.clone())) {
            // If the wall clock was set meanwhile, the agent may have read it before or after that.
            // The earlier end is safe, since the agent is asked again before anything is cut.
            Ok(Response::Lease(lease)) => {
                Answer::Yes(asked.uptime_at(lease.until).min(Clocks::read().uptime_at(lease.until)))
            }
            Err(ProverError::Denied(
                why @ (NoAgent | NoLedger | NoAuthority | NoTpm | AuditFailed),
            )) => Answer::Unknown(why),
            Err(ProverError::Denied(why)) => Answer::No(why),
            Ok(_) | Err(ProverError::NoSession) => Answer::Unknown(DenyReason::Version),
        }
    }

    /// Cuts and audits. Until `audit_until` the records go first: MPI aborts the moment it hears.
    fn carry_out(&self, mut ended: Vec<Ended>, audit_until: Option<Instant>) {
        let records: Vec<_> = ended.iter_mut().filter_map(|end| end.record.take()).collect();
        // A failure has been reported, and the rest would fare no better.
        let mut written =
            records.iter().map_while(|record| self.credentials.ask(record).ok()).fuse();
        while audit_until.is_some_and(|until| Instant::now() < until) && written.next().is_some() {}
        ended.into_iter().for_each(|end| (end.verdict)(end.news));
        written.for_each(drop);
    }

    fn set_timer(&self, due: Option<Duration>) -> Result<()> {
        // Zero stops it.
        let wait = due.map(|due| due.saturating_sub(host::uptime()).max(Duration::from_nanos(1)));
        let it_value = wait.and_then(|time| time.try_into().ok()).unwrap_or_default();
        let setting = Itimerspec { it_interval: Default::default(), it_value };
        rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting)?;
        Ok(())
    }
}

impl Work for Rounds {
    fn turn(&mut self) -> Result<Option<Rest>> {
        self.listen();
        let (book, epoch) = (&self.shared.book, self.tidings.as_ref().map(EpochStream::epoch));
        let (due, began) = (lock(book).due(host::uptime(), epoch), Instant::now());

        let (mut last, mut ended) = (None, Vec::new());
        for right in due {
            // A hung agent is waited for once a round.
            let answer = match last {
                Some(unknown @ Answer::Unknown(_)) => unknown,
                _ => *last.insert(self.ask(&right)),
            };
            let (mut book, now) = (lock(book), host::uptime());
            match answer {
                Answer::Yes(until) => book.renewed(&right, until, now, epoch),
                Answer::Unknown(_) if book.unanswered(&right, now, epoch) => {}
                Answer::Unknown(why) | Answer::No(why) => ended.extend(book.end(&right, why)),
            }
        }
        let is_answering = !matches!(last, Some(Answer::Unknown(_)));
        self.carry_out(ended, is_answering.then_some(began + AUDIT_FIRST));
        let cleared = lock(book).sweep(Instant::now());
        cleared.into_iter().for_each(|verdict| verdict(None));
        let closed = mem::take(&mut lock(book).closed);
        if self.tidings.is_some() && is_answering {
            // The agent records whatever this leaves out when the process ends.
            let _ = (closed.into_iter())
                .try_for_each(|it| self.credentials.ask(&Request::Closed(it)).map(drop));
        }

        let next_due = lock(book).next_due();
        let redial = next_due.and(self.tidings.is_none().then_some(self.redial));
        self.set_timer(next_due)?;
        let fds = [self.timer.as_fd()].into_iter().chain(self.tidings.as_ref().map(AsFd::as_fd));
        Ok(Some(Rest {
            fds: fds.map(|fd| fd.as_raw_fd()).collect(),
            until: lock(book).next_sweep().into_iter().chain(redial).min(),
        }))
    }
}
