//! Gives each user allowances of records, so that nobody's flood hides or rotates away another's.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use crate::{Coalescer, Event, Record};

/// The most users with an allowance of their own for one class. The rest share one.
const MAX_USERS: usize = 256;
/// A user may write one record of traffic at once for this many bytes that the trail keeps.
const BYTES_PER_RECORD: u64 = 4096;
const MIN_BURST: u64 = 1024;
const MAX_BURST: u64 = 1 << 30;
/// How long a spent allowance takes to come back.
const REFILL: Duration = Duration::from_secs(24 * 60 * 60);
/// A record counts once more for each so many bytes of `detail`.
const DETAIL_PER_RECORD: usize = 256;

/// Events that share an allowance.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Class {
    Denials,
    Traffic,
    Changes,
    Administration,
}

impl Class {
    fn of(event: Event) -> Self {
        use Event::*;
        match event {
            Deny => Self::Denials,
            Open | Allow | Close | Cut | Session | TpmSign => Self::Traffic,
            KeyCreate | KeyAllow | KeyRevoke | JobRevoke | JobStart | JobEnd | Unprotected => {
                Self::Changes
            }
            KeyUse | PathOpen | PathClose => Self::Changes,
            // An enforcer folds these itself, by port and reason.
            Drop => Self::Traffic,
            // A node can cause these at the authority, which must not hide what administrators do.
            AuditGap => Self::Changes,
            Enrol | NodeRevoke | Admin | Start => Self::Administration,
        }
    }
}

#[derive(Debug)]
pub struct Floods {
    /// For traffic.
    burst: u32,
    /// By class, then by user. Those who share are under `None`.
    folders: [HashMap<Option<u32>, Coalescer>; 4],
}

impl Floods {
    /// For a trail that keeps `capacity` bytes.
    pub fn new(capacity: u64) -> Self {
        let burst = (capacity / BYTES_PER_RECORD).clamp(MIN_BURST, MAX_BURST) as u32;
        Self { burst, folders: Default::default() }
    }

    /// Takes the price of `record` from its user's allowance, if that is enough.
    pub fn pay(&mut self, record: &Record, now: Instant) -> bool {
        let price = 1 + record.detail.as_ref().map_or(0, String::len) / DETAIL_PER_RECORD;
        self.folder(record, now).try_take(price as u32, now)
    }

    /// Counts `record`, and says when that count is due.
    pub fn coalesce(&mut self, record: Record, now: Instant) -> Option<Instant> {
        let folder = self.folder(&record, now);
        folder.coalesce(record, now);
        folder.deadline()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.folders.iter().flat_map(HashMap::values).filter_map(Coalescer::deadline).min()
    }

    pub fn take_due(&mut self, now: Instant) -> Vec<Record> {
        self.all().flat_map(|folder| folder.take_due(now)).collect()
    }

    pub fn take_all(&mut self) -> Vec<Record> {
        self.all().flat_map(Coalescer::take_all).collect()
    }

    fn all(&mut self) -> impl Iterator<Item = &mut Coalescer> {
        self.folders.iter_mut().flat_map(HashMap::values_mut)
    }

    fn folder(&mut self, record: &Record, now: Instant) -> &mut Coalescer {
        let class = Class::of(record.event);
        let folders = &mut self.folders[class as usize];
        let mut user = Some(record.uid);
        if folders.len() >= MAX_USERS && !folders.contains_key(&user) {
            folders.retain(|_, folder| !folder.is_idle(now));
            user = user.filter(|_| folders.len() < MAX_USERS);
        }
        let daily = |burst| Coalescer::new(burst, REFILL / burst);
        folders.entry(user).or_insert_with(|| match class {
            Class::Denials => Coalescer::default(),
            Class::Traffic => daily(self.burst),
            Class::Changes | Class::Administration => daily(self.burst / 4),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use crate::Origin;

    use super::*;
    use crate::TrailSettings;

    fn record(event: Event, uid: u32) -> Record {
        Record::new(SystemTime::now(), event, &Origin { job: None, uid, node: "n".into() })
    }

    fn by_default() -> Floods {
        let TrailSettings { file_size, files, .. } = TrailSettings::default();
        Floods::new(file_size * u64::from(files))
    }

    #[test]
    fn a_node_of_256_ranks_fits_and_a_flood_does_not() {
        let (mut floods, now) = (by_default(), Instant::now());
        let allow = record(Event::Allow, 1);
        // Every rank opens and dials every other; both ends record the start and the end.
        let job = 256 + 256 * 255 * 2 * 2;
        let passed = (0..2 * job).filter(|_| floods.pay(&allow, now)).count();
        assert!(passed >= job && passed == 262_144, "{passed}");

        let later = now + Duration::from_secs(3600);
        assert_eq!((0..job).filter(|_| floods.pay(&allow, later)).count(), 262_144 / 24);
        for other in [record(Event::Allow, 2), record(Event::Deny, 1), record(Event::KeyAllow, 1)] {
            assert!(floods.pay(&other, later));
        }
    }

    #[test]
    fn users_beyond_the_limit_share_an_allowance_until_others_fall_idle() {
        let (mut floods, now) = (by_default(), Instant::now());
        let mut passed = 0;
        for denial in (0..10_000).map(|uid| record(Event::Deny, uid)) {
            if floods.pay(&denial, now) {
                passed += 1;
            } else {
                floods.coalesce(denial, now);
            }
        }
        assert_eq!(passed, 256 + 128);
        let counts = floods.take_all();
        assert_eq!(counts.iter().map(|it| it.count).sum::<u64>(), 10_000 - passed);
        assert_eq!((counts.len(), counts[32].uid), (33, Coalescer::SEVERAL_USERS));

        let (newcomer, later) = (record(Event::Deny, 10_000), now + Duration::from_secs(10));
        assert_eq!((0..200).filter(|_| floods.pay(&newcomer, later)).count(), 128);
    }
}
