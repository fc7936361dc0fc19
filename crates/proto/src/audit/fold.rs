//! Keeps a flood of denials from filling the disk.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::Record;
use crate::DenyReason;

/// Passes the first denials of each second, and folds the rest into counts.
#[derive(Debug, Default)]
pub struct Folder {
    window_end: Option<Instant>,
    passed: usize,
    folded: HashMap<(Option<DenyReason>, Option<IpAddr>), Record>,
}

impl Folder {
    const WINDOW: Duration = Duration::from_secs(1);
    /// Denials that a window passes one by one.
    const BURST: usize = 32;
    /// Peers that a window counts apart. The rest are counted by reason alone.
    const PEERS: usize = 32;

    /// Takes a denial, and gives the records to write now.
    pub fn admit(&mut self, mut record: Record, now: Instant) -> Vec<Record> {
        let mut due = self.take_due(now);
        self.window_end.get_or_insert(now + Self::WINDOW);
        if self.passed < Self::BURST {
            self.passed += 1;
            due.push(record);
            return due;
        }
        let mut key = (record.reason, record.peer.map(|peer| peer.ip()));
        if self.folded.len() >= Self::PEERS && !self.folded.contains_key(&key) {
            (key.1, record.peer, record.peer_node) = (None, None, None);
        }
        record.connection = None;
        self.folded.entry(key).and_modify(|first| first.count += 1).or_insert(record);
        due
    }

    /// When [`take_due`](Self::take_due) will next give something.
    pub fn deadline(&self) -> Option<Instant> {
        self.window_end.filter(|_| !self.folded.is_empty())
    }

    /// The counts of a window that has ended.
    pub fn take_due(&mut self, now: Instant) -> Vec<Record> {
        match self.window_end {
            Some(end) if end <= now => self.take_all(),
            _ => Vec::new(),
        }
    }

    /// Ends the window, and gives its counts.
    pub fn take_all(&mut self) -> Vec<Record> {
        std::mem::take(self).folded.into_values().collect()
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;
    use std::time::SystemTime;

    use super::*;
    use crate::Denial;
    use crate::audit::{Event, Origin};

    #[test]
    fn a_flood_is_bounded_and_every_denial_is_counted() {
        let origin = Origin { job: None, uid: 1, node: "n".into() };
        let denial = |ip: u32| Record {
            peer: Some((Ipv4Addr::from(ip), 1).into()),
            ..Record::new(SystemTime::now(), Event::Deny, &origin)
                .because(Denial::ours(DenyReason::BadProof))
        };
        let (mut folder, start) = (Folder::default(), Instant::now());

        let mut written: Vec<_> =
            (0..10_000).flat_map(|ip| folder.admit(denial(ip), start)).collect();
        assert_eq!(written.len(), Folder::BURST);
        assert!(folder.take_due(start).is_empty());

        written.extend(folder.take_due(folder.deadline().unwrap()));
        assert_eq!(written.len(), Folder::BURST + Folder::PEERS + 1);
        assert_eq!(written.iter().map(|record| record.count).sum::<u64>(), 10_000);
        assert_eq!(folder.deadline(), None);
        assert_eq!(folder.admit(denial(1), start + Folder::WINDOW).len(), 1);
    }
}
