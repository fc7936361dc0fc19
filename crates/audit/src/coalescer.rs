//! Keeps a flood of records from filling the disk.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use authkey_proto::{DenyReason, JobId, RateLimiter, Role};

use crate::record::{Event, Record};

/// What the events of one count have in common.
#[derive(Debug, PartialEq)]
struct CountKey {
    what: (Event, Option<DenyReason>, Option<Role>),
    who: Option<Endpoints>,
}

#[derive(Debug, PartialEq)]
struct Endpoints {
    ours: (u32, Option<JobId>),
    peer: (Option<IpAddr>, Option<JobId>),
}

/// Passes records one by one until they come too fast, then coalesces them into counts.
#[derive(Debug)]
pub struct Coalescer {
    limiter: RateLimiter,
    /// The end and the length of the latest window of counting.
    window: Option<(Instant, Duration)>,
    counts: Vec<(CountKey, Record)>,
}

/// The allowance for denials.
impl Default for Coalescer {
    fn default() -> Self {
        Self::new(128, Duration::from_secs(10))
    }
}

impl Coalescer {
    /// The `uid` of a count that covers several users. No user has it.
    pub const SEVERAL_USERS: u32 = u32::MAX;
    /// Windows double while a flood lasts, so that a long one takes little disk.
    const FIRST_WINDOW: Duration = Duration::from_secs(1);
    const MAX_WINDOW: Duration = Duration::from_secs(64);
    /// A window counts this many endpoints apart. The rest are counted by event, reason and role alone.
    const MAX_ENDPOINTS: usize = 32;

    /// Passes `burst` records at once, and one each `interval` after that.
    pub fn new(burst: u32, interval: Duration) -> Self {
        Self { limiter: RateLimiter::new(burst, interval), window: None, counts: Vec::new() }
    }

    /// Takes a record, and gives those to write now.
    pub fn admit(&mut self, record: Record, now: Instant) -> Vec<Record> {
        let mut due = self.take_due(now);
        if self.try_take(1, now) {
            due.push(record);
        } else {
            self.coalesce(record, now);
        }
        due
    }

    /// Takes `records` from the allowance, if it has that much.
    pub(crate) fn try_take(&mut self, records: u32, now: Instant) -> bool {
        self.limiter.try_take(records, now)
    }

    /// Adds a record to the counts.
    pub(crate) fn coalesce(&mut self, mut record: Record, now: Instant) {
        if self.counts.is_empty() {
            let length = match self.window {
                Some((end, length)) if now < end + Self::MAX_WINDOW => {
                    (length * 2).min(Self::MAX_WINDOW)
                }
                _ => Self::FIRST_WINDOW,
            };
            self.window = Some((now + length, length));
        }
        let who = Endpoints {
            ours: (record.uid, record.job.clone()),
            peer: (record.peer.map(|peer| peer.ip()), record.peer_job.clone()),
        };
        let mut key = CountKey { what: (record.event, record.reason, record.role), who: Some(who) };
        if self.counts.len() >= Self::MAX_ENDPOINTS
            && self.counts.iter().all(|(known, _)| *known != key)
        {
            key.who = None;
            record =
                Record { peer: None, peer_node: None, peer_job: None, peer_uid: None, ..record };
        }
        record.connection = None;
        match self.counts.iter_mut().find(|(known, _)| *known == key) {
            Some((_, first)) => merge(first, &record),
            None => self.counts.push((key, record)),
        }
    }

    /// Whether it holds no counts, and has its whole allowance.
    pub(crate) fn is_idle(&self, now: Instant) -> bool {
        self.counts.is_empty() && self.limiter.is_full(now)
    }

    /// When [`take_due`](Self::take_due) will next give something.
    pub fn deadline(&self) -> Option<Instant> {
        self.window.filter(|_| !self.counts.is_empty()).map(|(end, _)| end)
    }

    /// The counts of a window that has ended.
    pub fn take_due(&mut self, now: Instant) -> Vec<Record> {
        match self.deadline() {
            Some(end) if end <= now => self.take_all(),
            _ => Vec::new(),
        }
    }

    /// The counts so far.
    pub fn take_all(&mut self) -> Vec<Record> {
        self.counts.drain(..).map(|(_, record)| record).collect()
    }
}

/// A count keeps its first event's time and addresses, and otherwise only what all have in common.
fn merge(first: &mut Record, next: &Record) {
    macro_rules! keep_common {
        ($($field:ident),*) => {
            $(first.$field.take_if(|value| Some(&*value) != next.$field.as_ref());)*
        };
    }
    keep_common!(by_peer, method, job, peer_node, peer_uid, key_id, expires, pid, step, detail);
    if first.uid != next.uid {
        first.uid = Coalescer::SEVERAL_USERS;
    }
    first.count = first.count.saturating_add(next.count);
    let sum = |a: Option<u64>, b| a.into_iter().chain(b).reduce(u64::saturating_add);
    first.sent = sum(first.sent, next.sent);
    first.received = sum(first.received, next.received);
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;
    use std::time::SystemTime;

    use authkey_proto::Denial;

    use super::*;
    use crate::Origin;

    fn denial(ip: u32) -> Record {
        let origin = Origin { job: None, uid: 1, node: "n".into() };
        let record = Record::new(SystemTime::now(), Event::Deny, &origin);
        Record {
            peer: Some((Ipv4Addr::from(ip), 1).into()),
            ..record.because(Denial::ours(DenyReason::BadProof))
        }
    }

    fn total(records: &[Record]) -> u64 {
        records.iter().map(|record| record.count).sum()
    }

    #[test]
    fn a_burst_is_bounded_and_every_denial_is_counted() {
        let (mut coalescer, start) = (Coalescer::default(), Instant::now());
        let mut written: Vec<_> =
            (0..10_000).flat_map(|ip| coalescer.admit(denial(ip), start)).collect();
        assert_eq!(written.len(), 128);
        assert!(coalescer.take_due(start).is_empty());

        written.extend(coalescer.take_due(start + Duration::from_secs(1)));
        assert_eq!((written.len(), total(&written)), (128 + 32 + 1, 10_000));
        assert_eq!(coalescer.deadline(), None);
        assert_eq!(coalescer.admit(denial(1), start + Duration::from_secs(10)).len(), 1);
    }

    #[test]
    fn an_hour_of_flood_takes_few_records() {
        let (mut coalescer, start) = (Coalescer::default(), Instant::now());
        let at = |tick: u32| start + Duration::from_millis(100) * tick;
        let mut written: Vec<_> =
            (0..36_000).flat_map(|tick| coalescer.admit(denial(1), at(tick))).collect();
        written.extend(coalescer.take_all());
        assert_eq!(total(&written), 36_000);
        assert!(written.len() < 600, "{}", written.len());
    }

    #[test]
    fn a_count_claims_only_what_its_events_share() {
        let (mut coalescer, now) = (Coalescer::default(), Instant::now());
        let of = |pid, count| Record { pid: Some(pid), step: Some("0".into()), count, ..denial(1) };
        coalescer.coalesce(of(7, 1), now);
        coalescer.coalesce(of(8, 5), now);
        coalescer.coalesce(Record { event: Event::Cut, ..of(9, 1) }, now);
        let counts = coalescer.take_all();
        let seen: Vec<_> =
            counts.iter().map(|count| (count.pid, count.step.as_deref(), count.count)).collect();
        assert_eq!(seen, [(None, Some("0"), 6), (Some(9), Some("0"), 1)]);
    }
}
