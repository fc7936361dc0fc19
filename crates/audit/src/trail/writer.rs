//! What becomes of each record: it is written, added to a count, or counted as lost.

use std::collections::HashMap;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};
use std::{io, mem};

use authkey_proto::DenyReason;

use super::rate_limits::RateLimits;
use super::store::{Store, TrailSettings};
use super::syslog::Syslog;
use crate::chain::ascii;
use crate::{Event, Origin, Record};

/// How often a failing disk is tried while no record comes.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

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

#[derive(Debug)]
pub struct Writer {
    pub store: Store,
    pub health: TrailHealth,
    /// When [`on_timer`](Self::on_timer) next has work.
    pub next_timer: Option<Instant>,
    origin: Origin,
    rate_limits: RateLimits,
    syslog: Option<Syslog>,
    /// The `audit_gap` record that is still to be written.
    gap: Option<Record>,
    pub counts: TrailCounts,
}

impl Writer {
    pub fn open(folder: &Path, origin: Origin, settings: &TrailSettings) -> io::Result<Self> {
        let store = Store::new(folder, settings)?;
        let mut writer = Self {
            rate_limits: RateLimits::new(store.capacity()),
            store,
            health: TrailHealth::default(),
            next_timer: None,
            origin,
            syslog: settings.syslog.as_deref().map(Syslog::new).transpose()?,
            gap: None,
            counts: TrailCounts::default(),
        };
        use io::ErrorKind::{QuotaExceeded, StorageFull};
        match writer.append(&[]) {
            Err(error) if !matches!(error.kind(), StorageFull | QuotaExceeded) => Err(error),
            _ => Ok(writer),
        }
    }

    pub fn write(&mut self, mut record: Record, now: Instant) -> io::Result<()> {
        let count = self.counts.events.entry((record.event, record.reason)).or_default();
        *count = count.saturating_add(record.count);
        record.shorten();
        if self.rate_limits.try_charge(&record, now) {
            return self.append(&[record]);
        }
        // While the disk fails, an event that gives a right is refused even if it would only be counted.
        use Event::{Close, Cut, Deny, Drop, PathClose, Traffic};
        let permits = !matches!(record.event, Deny | Cut | Close | PathClose | Drop | Traffic);
        if permits && self.health.failing.is_some() {
            self.append(&[]).inspect_err(|error| self.lose(record.count, error))?;
        }
        let due = self.rate_limits.coalesce(record, now);
        self.schedule_timer(due);
        Ok(())
    }

    pub fn on_timer(&mut self, now: Instant) {
        let due = self.rate_limits.take_due(now);
        self.next_timer = self.rate_limits.deadline();
        self.append_counts(&due);
    }

    pub fn flush(&mut self) {
        let counts = self.rate_limits.take_all();
        self.append_counts(&counts);
    }

    /// Counts are written one at a time, so that files keep their size. A failure shows in `health`.
    fn append_counts(&mut self, counts: &[Record]) {
        if counts.is_empty() && self.health.failing.is_some() {
            let _ = self.append(&[]);
        }
        for count in counts.chunks(1) {
            let _ = self.append(count);
        }
    }

    /// Writes any pending gap and `records`, or none of them. Syslog gets `records` anyway.
    fn append(&mut self, records: &[Record]) -> io::Result<()> {
        let written = self.store.prepare().and_then(|()| {
            if mem::take(&mut self.store.torn) {
                self.lose(1, "the writer stopped in the middle of a line");
            }
            self.store.append(self.gap.iter().chain(records))
        });
        match written {
            Ok(lines) => {
                let gap = self.gap.take();
                if let Some(syslog) = &self.syslog {
                    for (record, line) in gap.iter().chain(records).zip(lines.lines()) {
                        self.counts.syslog_dropped += u64::from(!syslog.send(record.event, line));
                    }
                }
                if gap.is_some() {
                    *self.counts.events.entry((Event::AuditGap, None)).or_default() += 1;
                }
                self.health.failing = None;
                Ok(())
            }
            Err(error) => {
                for record in records {
                    self.lose(record.count, &error);
                    if let Some(syslog) = &self.syslog {
                        let sent = syslog.send(record.event, ascii(record.to_line()).trim_end());
                        self.counts.syslog_dropped += u64::from(!sent);
                    }
                }
                self.health.failing = Some(format!(
                    "cannot write the audit trail in {:?}: {error}; make room on that disk, or \
                     mend it",
                    self.store.folder
                ));
                self.schedule_timer(Some(Instant::now() + RETRY_INTERVAL));
                Err(error)
            }
        }
    }

    /// The gap has the time and the cause of its first loss.
    fn lose(&mut self, events: u64, cause: impl ToString) {
        let gap = self.gap.get_or_insert_with(|| {
            let gap = Record::new(SystemTime::now(), Event::AuditGap, &self.origin);
            Record { count: 0, ..gap.detailed(cause) }
        });
        gap.count = gap.count.saturating_add(events);
        self.health.lost = self.health.lost.saturating_add(events);
    }

    fn schedule_timer(&mut self, time: Option<Instant>) {
        self.next_timer = self.next_timer.into_iter().chain(time).min();
    }
}
