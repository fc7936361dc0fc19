//! What becomes of each record: it is written, folded into a count, or counted as lost.

use std::collections::HashMap;
use std::io;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use authkey_proto::DenyReason;

use super::floods::Floods;
use super::store::Store;
use super::syslog::Syslog;
use super::{TrailCounts, TrailHealth, TrailSettings};
use crate::chain::ascii;
use crate::{Event, Origin, Record};

/// How often a failing disk is tried while no record comes.
const RETRY: Duration = Duration::from_secs(1);
/// The most bytes kept of a record's `detail`, and of its other texts.
const MAX_DETAIL: usize = 1024;
const MAX_TEXT: usize = 255;

#[derive(Debug)]
pub struct State {
    pub store: Store,
    pub health: TrailHealth,
    /// When [`tend`](Self::tend) next has work.
    pub alarm: Option<Instant>,
    origin: Origin,
    floods: Floods,
    syslog: Option<Syslog>,
    /// The `audit_gap` record that the trail is owed.
    gap: Option<Record>,
    events: HashMap<(Event, Option<DenyReason>), u64>,
}

impl State {
    pub fn open(folder: &Path, origin: Origin, settings: &TrailSettings) -> io::Result<Self> {
        let store = Store::new(folder, settings)?;
        let mut state = Self {
            floods: Floods::new(store.capacity()),
            store,
            health: TrailHealth::default(),
            alarm: None,
            origin,
            syslog: settings.syslog.as_deref().map(Syslog::new).transpose()?,
            gap: None,
            events: HashMap::new(),
        };
        use io::ErrorKind::{QuotaExceeded, StorageFull};
        match state.append(&[]) {
            Err(error) if !matches!(error.kind(), StorageFull | QuotaExceeded) => Err(error),
            _ => Ok(state),
        }
    }

    pub fn write(&mut self, mut record: Record, now: Instant) -> io::Result<()> {
        let count = self.events.entry((record.event, record.reason)).or_default();
        *count = count.saturating_add(record.count);
        shorten(&mut record);
        if self.floods.pay(&record, now) {
            return self.append(&[record]);
        }
        // A count that can't be written must not permit what a record could not.
        use Event::{Close, Cut, Deny, Drop, PathClose};
        let permits = !matches!(record.event, Deny | Cut | Close | PathClose | Drop);
        if permits && self.health.failing.is_some() {
            self.append(&[]).inspect_err(|error| self.lose(record.count, error))?;
        }
        let due = self.floods.coalesce(record, now);
        self.wake_by(due);
        Ok(())
    }

    pub fn tend(&mut self, now: Instant) {
        let due = self.floods.take_due(now);
        self.alarm = self.floods.deadline();
        self.append_counts(&due);
    }

    pub fn flush(&mut self) {
        let counts = self.floods.take_all();
        self.append_counts(&counts);
    }

    pub fn counts(&self) -> TrailCounts {
        TrailCounts {
            events: self.events.clone(),
            syslog_dropped: self.syslog.as_ref().map_or(0, Syslog::dropped),
        }
    }

    /// One at a time, so that files keep their size. Nobody waits for these: `health` tells.
    fn append_counts(&mut self, counts: &[Record]) {
        if counts.is_empty() && self.health.failing.is_some() {
            let _ = self.append(&[]);
        }
        for count in counts.chunks(1) {
            let _ = self.append(count);
        }
    }

    /// Writes the gap that is owed and `records`, or none of them. Syslog gets `records` anyway.
    fn append(&mut self, records: &[Record]) -> io::Result<()> {
        let written = self.store.prepare().and_then(|()| {
            if self.store.take_torn() {
                self.lose(1, "the writer stopped in the middle of a line");
            }
            self.store.append(self.gap.iter().chain(records))
        });
        match written {
            Ok(lines) => {
                let gap = self.gap.take();
                if let Some(syslog) = &mut self.syslog {
                    for (record, line) in gap.iter().chain(records).zip(lines.lines()) {
                        syslog.send(record.event, line);
                    }
                }
                if gap.is_some() {
                    *self.events.entry((Event::AuditGap, None)).or_default() += 1;
                }
                self.health.failing = None;
                Ok(())
            }
            Err(error) => {
                for record in records {
                    self.lose(record.count, &error);
                    if let Some(syslog) = &mut self.syslog {
                        syslog.send(record.event, ascii(record.to_line()).trim_end());
                    }
                }
                self.health.failing = Some(format!(
                    "cannot write the audit trail in {:?}: {error}; make room on that disk, or \
                     mend it",
                    self.store.folder()
                ));
                self.wake_by(Some(Instant::now() + RETRY));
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

    fn wake_by(&mut self, time: Option<Instant>) {
        self.alarm = self.alarm.into_iter().chain(time).min();
    }
}

fn shorten(record: &mut Record) {
    let cut = |text: &mut String, max: usize| {
        text.truncate((0..=max).rfind(|at| text.is_char_boundary(*at)).unwrap_or(0));
    };
    let Record { time, node, peer_node, key_id, connection, expires, step, detail, .. } = record;
    let optional = [peer_node, key_id, connection, expires, step].into_iter().flatten();
    for text in optional.chain([time, node]).filter(|text| text.len() > MAX_TEXT) {
        cut(text, MAX_TEXT);
    }
    if let Some(detail) = detail.as_mut().filter(|detail| detail.len() > MAX_DETAIL) {
        cut(detail, MAX_DETAIL);
    }
}
