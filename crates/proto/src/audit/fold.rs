//! Keeps a flood of denials from filling the disk.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::Record;
use crate::{DenyReason, JobId};

/// What the denials of one count have in common.
type Kind = (Option<DenyReason>, Option<IpAddr>, Option<JobId>);

/// Passes denials one by one until they come too fast, then folds them into counts.
#[derive(Debug, Default)]
pub struct Folder {
    /// When every denial passed so far will have been paid for, at one each `INTERVAL`.
    paid_until: Option<Instant>,
    /// The end and the length of the latest window of folding.
    window: Option<(Instant, Duration)>,
    folded: HashMap<Kind, Record>,
}

impl Folder {
    /// How many denials pass at once, and how often one passes after that.
    const BURST: u32 = 128;
    const INTERVAL: Duration = Duration::from_secs(10);
    /// Windows double while a flood lasts, so that a long one takes little disk.
    const FIRST_WINDOW: Duration = Duration::from_secs(1);
    const LONGEST_WINDOW: Duration = Duration::from_secs(64);
    /// Peers that a window counts apart. The rest are counted by reason alone.
    const PEERS: usize = 32;

    /// Takes a denial, and gives the records to write now.
    pub fn admit(&mut self, mut record: Record, now: Instant) -> Vec<Record> {
        let mut due = self.take_due(now);
        let paid_until = self.paid_until.unwrap_or(now).max(now) + Self::INTERVAL;
        if paid_until <= now + Self::INTERVAL * Self::BURST {
            self.paid_until = Some(paid_until);
            due.push(record);
            return due;
        }
        if self.folded.is_empty() {
            let length = match self.window {
                Some((end, length)) if now < end + Self::LONGEST_WINDOW => {
                    (length * 2).min(Self::LONGEST_WINDOW)
                }
                _ => Self::FIRST_WINDOW,
            };
            self.window = Some((now + length, length));
        }
        let mut key = (record.reason, record.peer.map(|peer| peer.ip()), record.peer_job.clone());
        if self.folded.len() >= Self::PEERS && !self.folded.contains_key(&key) {
            key = (record.reason, None, None);
            record =
                Record { peer: None, peer_node: None, peer_job: None, peer_uid: None, ..record };
        }
        record.connection = None;
        self.folded.entry(key).and_modify(|first| first.count += 1).or_insert(record);
        due
    }

    /// When [`take_due`](Self::take_due) will next give something.
    pub fn deadline(&self) -> Option<Instant> {
        self.window.filter(|_| !self.folded.is_empty()).map(|(end, _)| end)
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
        std::mem::take(&mut self.folded).into_values().collect()
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;
    use std::time::SystemTime;

    use super::*;
    use crate::Denial;
    use crate::audit::{Event, Origin};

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
        let (mut folder, start) = (Folder::default(), Instant::now());
        let mut written: Vec<_> =
            (0..10_000).flat_map(|ip| folder.admit(denial(ip), start)).collect();
        assert_eq!(written.len(), 128);
        assert!(folder.take_due(start).is_empty());

        written.extend(folder.take_due(start + Duration::from_secs(1)));
        assert_eq!((written.len(), total(&written)), (128 + 32 + 1, 10_000));
        assert_eq!(folder.deadline(), None);
        assert_eq!(folder.admit(denial(1), start + Duration::from_secs(10)).len(), 1);
    }

    #[test]
    fn an_hour_of_flood_takes_few_records() {
        let (mut folder, start) = (Folder::default(), Instant::now());
        let at = |tick: u32| start + Duration::from_millis(100) * tick;
        let mut written: Vec<_> =
            (0..36_000).flat_map(|tick| folder.admit(denial(1), at(tick))).collect();
        written.extend(folder.take_all());
        assert_eq!(total(&written), 36_000);
        assert!(written.len() < 600, "{}", written.len());
    }
}
