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
const REFILL_INTERVAL: Duration = Duration::from_secs(24 * 60 * 60);
/// A record counts once more for each so many bytes of `detail`.
const DETAIL_PER_RECORD: usize = 256;

/// Events that share an allowance.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Class {
    Denials,
    /// A job's own connections, of which an ordinary large job has more than any allowance.
    Traffic,
    Cuts,
    BetweenJobs,
    Summaries,
    Changes,
    Administration,
}

impl Class {
    fn of(record: &Record) -> Self {
        use Event::*;
        match record.event {
            Deny => Self::Denials,
            Allow | Close | Cut if record.is_between_jobs() => Self::BetweenJobs,
            Cut => Self::Cuts,
            Open | Allow | Close | Session | TpmSign => Self::Traffic,
            Traffic => Self::Summaries,
            LevelChoice | Protectable | Unprotectable => Self::Changes,
            KeyCreate | KeyAllow | KeyRevoke | KeyUse | PathOpen | PathClose => Self::Changes,
            JobRevoke | Reinstate | JobStart | JobEnd | Unprotected => Self::Changes,
            // An enforcer counts these itself, by port and reason.
            Drop => Self::Traffic,
            // A node can cause these at the authority, which must not hide what administrators do.
            AuditGap => Self::Changes,
            Enrol | NodeRevoke | Admin | Start | Restore => Self::Administration,
        }
    }
}

#[derive(Debug)]
pub struct RateLimits {
    traffic_burst: u32,
    /// These are by class, and then by user. The users who share one are under `None`.
    coalescers: [HashMap<Option<u32>, Coalescer>; Class::Administration as usize + 1],
}

impl RateLimits {
    /// `capacity` is the number of bytes that the trail keeps.
    pub fn new(capacity: u64) -> Self {
        let traffic_burst = (capacity / BYTES_PER_RECORD).clamp(MIN_BURST, MAX_BURST) as u32;
        Self { traffic_burst, coalescers: Default::default() }
    }

    /// Takes the cost of `record` from its user's allowance, if it can.
    pub fn try_charge(&mut self, record: &Record, now: Instant) -> bool {
        let cost = 1 + record.detail.as_ref().map_or(0, String::len) / DETAIL_PER_RECORD;
        self.coalescer(record, now).try_take(cost as u32, now)
    }

    /// Counts `record`, and says when that count is due.
    pub fn coalesce(&mut self, record: Record, now: Instant) -> Option<Instant> {
        let coalescer = self.coalescer(&record, now);
        coalescer.coalesce(record, now);
        coalescer.deadline()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.coalescers.iter().flat_map(HashMap::values).filter_map(Coalescer::deadline).min()
    }

    pub fn take_due(&mut self, now: Instant) -> Vec<Record> {
        self.all().flat_map(|coalescer| coalescer.take_due(now)).collect()
    }

    pub fn take_all(&mut self) -> Vec<Record> {
        self.all().flat_map(Coalescer::take_all).collect()
    }

    fn all(&mut self) -> impl Iterator<Item = &mut Coalescer> {
        self.coalescers.iter_mut().flat_map(HashMap::values_mut)
    }

    fn coalescer(&mut self, record: &Record, now: Instant) -> &mut Coalescer {
        let class = Class::of(record);
        let coalescers = &mut self.coalescers[class as usize];
        let mut user = Some(record.uid);
        if coalescers.len() >= MAX_USERS && !coalescers.contains_key(&user) {
            coalescers.retain(|_, coalescer| !coalescer.is_idle(now));
            user = user.filter(|_| coalescers.len() < MAX_USERS);
        }
        let daily = |burst| Coalescer::new(burst, REFILL_INTERVAL / burst);
        coalescers.entry(user).or_insert_with(|| match class {
            Class::Denials => Coalescer::default(),
            Class::Traffic => daily(self.traffic_burst),
            Class::Summaries => daily(self.traffic_burst * 2),
            _ => daily(self.traffic_burst / 4),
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

    fn by_default() -> RateLimits {
        let TrailSettings { file_size, files, .. } = TrailSettings::default();
        RateLimits::new(file_size * u64::from(files))
    }

    #[test]
    fn a_node_of_256_ranks_fits_and_a_flood_does_not() {
        let (mut rate_limits, now) = (by_default(), Instant::now());
        let allow = record(Event::Allow, 1);
        // Every rank opens and dials every other; both ends record the start and the end.
        let job = 256 + 256 * 255 * 2 * 2;
        let passed = (0..2 * job).filter(|_| rate_limits.try_charge(&allow, now)).count();
        assert!(passed >= job && passed == 262_144, "{passed}");

        let later = now + Duration::from_secs(3600);
        assert_eq!(
            (0..job).filter(|_| rate_limits.try_charge(&allow, later)).count(),
            262_144 / 24
        );
        for other in [record(Event::Allow, 2), record(Event::Deny, 1), record(Event::KeyAllow, 1)] {
            assert!(rate_limits.try_charge(&other, later));
        }
    }

    #[test]
    fn a_job_of_1024_ranks_leaves_room_for_cuts_denials_and_other_jobs() {
        let (mut rate_limits, now) = (by_default(), Instant::now());
        let with = |event, peer_job: &str| Record {
            job: "1".parse().ok(),
            peer_job: peer_job.parse().ok(),
            ..record(event, 1)
        };
        let mut flood = |event| {
            let own = with(event, "1");
            (0..128 * 896 * 4).filter(|_| !rate_limits.try_charge(&own, now)).count()
        };
        assert!(flood(Event::Allow) > 0);
        for kept in [with(Event::Cut, "1"), with(Event::Deny, "2"), with(Event::Allow, "2")] {
            assert!(rate_limits.try_charge(&kept, now), "{kept:?}");
        }
        // Even the cut of that whole job leaves room for those between jobs.
        while rate_limits.try_charge(&with(Event::Cut, "1"), now) {}
        assert!(rate_limits.try_charge(&with(Event::Cut, "2"), now));
    }

    #[test]
    fn users_beyond_the_limit_share_an_allowance_until_others_fall_idle() {
        let (mut rate_limits, now) = (by_default(), Instant::now());
        let mut passed = 0;
        for denial in (0..10_000).map(|uid| record(Event::Deny, uid)) {
            if rate_limits.try_charge(&denial, now) {
                passed += 1;
            } else {
                rate_limits.coalesce(denial, now);
            }
        }
        assert_eq!(passed, 256 + 128);
        let counts = rate_limits.take_all();
        assert_eq!(counts.iter().map(|record| record.count).sum::<u64>(), 10_000 - passed);
        assert_eq!((counts.len(), counts[32].uid), (33, Coalescer::SEVERAL_USERS));

        let (newcomer, later) = (record(Event::Deny, 10_000), now + Duration::from_secs(10));
        assert_eq!((0..200).filter(|_| rate_limits.try_charge(&newcomer, later)).count(), 128);
    }
}
