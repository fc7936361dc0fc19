//! Decides when to report the head of an audit trail, by which the authority can show a rewrite.

use std::time::{Duration, Instant};

use authkey_audit::{AuditTrail, ChainHead};

const REPORT_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub struct HeadReporter {
    due: Option<Instant>,
    reported: Option<ChainHead>,
}

impl HeadReporter {
    pub fn due(&self) -> Instant {
        self.due.unwrap_or_else(Instant::now)
    }

    /// Gives the trail's head, if it is time to report it and it has moved.
    pub fn take_due(&mut self, trail: &AuditTrail) -> Option<ChainHead> {
        if self.due.is_some_and(|due| Instant::now() < due) {
            return None;
        }
        self.due = Some(Instant::now() + REPORT_INTERVAL);
        trail.head().filter(|head| Some(head) != self.reported.as_ref())
    }

    /// Notes that the authority has stored `head`.
    pub fn confirm(&mut self, head: ChainHead) {
        self.reported = Some(head);
    }
}
