//! The warden's thread: hears the agent, asks it, and cuts.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use authkey_io::Tidings;
use authkey_proto::rpc::{Request, Response};
use authkey_proto::{DenyReason, Lease, Refusal};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

use super::Shared;
use super::book::{RETRY, Right};
use crate::abi::{Result, lock};
use crate::credentials::Credentials;
use crate::worker::{Rest, Work};

#[derive(Clone, Copy)]
enum Answer {
    Yes(Lease),
    No(DenyReason),
    /// Something is out of order. The lease stands until it ends.
    Unknown(DenyReason),
}

pub struct Rounds {
    shared: Arc<Shared>,
    credentials: &'static Credentials,
    tidings: Option<Tidings>,
    /// When next to try for `tidings`.
    redial: Instant,
    /// Leases end by the wall clock, which may be set, and runs on while the machine is suspended.
    timer: OwnedFd,
}

impl Rounds {
    pub fn new(shared: Arc<Shared>) -> Result<Self> {
        Ok(Self {
            shared,
            credentials: Credentials::get()?,
            tidings: None,
            redial: Instant::now(),
            timer: rustix::time::timerfd_create(TimerfdClockId::Realtime, TimerfdFlags::CLOEXEC)?,
        })
    }

    fn listen(&mut self) {
        if self.tidings.as_mut().is_some_and(|tidings| tidings.catch_up().is_err()) {
            self.tidings = None;
        }
        if self.tidings.is_none() && self.redial <= Instant::now() {
            self.tidings = self.credentials.agent().and_then(|agent| agent.tidings().ok());
            self.redial = Instant::now() + RETRY;
        }
    }

    fn ask(&self, right: &Right) -> Answer {
        use DenyReason::{AuditFailed, NoAgent, NoLedger};
        match self.credentials.ask(&Request::Renew(right.key, right.peer.clone())) {
            Ok(Response::Lease(lease)) => Answer::Yes(lease),
            Err(Refusal::Denied(why @ (NoAgent | NoLedger | AuditFailed))) => Answer::Unknown(why),
            Err(Refusal::Denied(why)) => Answer::No(why),
            Ok(_) | Err(Refusal::NoSession) => Answer::Unknown(DenyReason::Version),
        }
    }

    fn set_timer(&self, due: Option<SystemTime>) -> Result<()> {
        // Zero stops it.
        let since_1970 = due.map(|due| due.duration_since(UNIX_EPOCH).unwrap_or(RETRY));
        let it_value = since_1970.and_then(|time| time.try_into().ok()).unwrap_or_default();
        let setting = Itimerspec { it_interval: Default::default(), it_value };
        rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::ABSTIME, &setting)?;
        Ok(())
    }
}

impl Work for Rounds {
    fn turn(&mut self) -> Result<Option<Rest>> {
        self.listen();
        let (book, epoch) = (&self.shared.book, self.tidings.as_ref().map(Tidings::epoch));
        let due = lock(book).due(SystemTime::now(), epoch);

        let (mut last, mut records) = (None, Vec::new());
        for right in due {
            // A hung agent is waited for once a round.
            let answer = match last {
                Some(unknown @ Answer::Unknown(_)) => unknown,
                _ => *last.insert(self.ask(&right)),
            };
            let (mut book, now) = (lock(book), SystemTime::now());
            let reason = match answer {
                Answer::Yes(lease) => {
                    book.renewed(&right, lease, now, epoch);
                    continue;
                }
                Answer::Unknown(_) if book.unanswered(&right, now, epoch) => continue,
                Answer::Unknown(reason) | Answer::No(reason) => reason,
            };
            let ended = book.end(&right, reason);
            drop(book);
            records.extend(ended.into_iter().filter_map(|(verdict, reason)| verdict(reason)));
        }
        let cleared = lock(book).sweep(Instant::now());
        records.extend(cleared.into_iter().filter_map(|verdict| verdict(None)));
        // No cut waits for another's record. A failure to write one has been reported.
        let _ = records.iter().try_for_each(|record| self.credentials.ask(record).map(drop));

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
