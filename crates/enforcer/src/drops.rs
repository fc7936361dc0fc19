//! Turns counts of dropped packets into few records, however many packets a host sends.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use authkey_audit::Record;
use authkey_filter::{Direction, DropReason, Drops};
use authkey_net::Interface;

/// The pause after a record of one kind. It doubles while such packets keep coming.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(64);
/// The most addresses that a record names.
const MAX_STRANGERS: usize = 8;

pub(crate) type Kind = (Interface, Direction, DropReason);

#[derive(Debug, Default)]
pub(crate) struct Tallies(BTreeMap<Kind, Tally>);

#[derive(Debug)]
struct Tally {
    packets: u64,
    dropped_peers: BTreeSet<IpAddr>,
    due: Instant,
    pause: Duration,
}

impl Tallies {
    pub(crate) fn add(&mut self, drops: Drops, now: Instant) {
        for count in drops.counts {
            let fresh =
                Tally { packets: 0, dropped_peers: [].into(), due: now, pause: FIRST_PAUSE };
            let tally = self.0.entry((count.port, count.direction, count.reason)).or_insert(fresh);
            tally.packets = tally.packets.saturating_add(count.packets);
        }
        for stranger in drops.dropped_peers {
            let tally = self.0.get_mut(&(stranger.port, stranger.direction, DropReason::NoPath));
            if let Some(tally) = tally.filter(|tally| tally.dropped_peers.len() < MAX_STRANGERS) {
                tally.dropped_peers.insert(stranger.peer);
            }
        }
    }

    /// The records that are due, made from `blank`.
    pub(crate) fn take_due(&mut self, now: Instant, blank: &Record) -> Vec<Record> {
        self.0.retain(|_, tally| tally.packets > 0 || now < tally.due + LONGEST_PAUSE);
        let due = self.0.iter_mut().filter(|(_, tally)| tally.packets > 0 && tally.due <= now);
        let take = |(kind, tally): (&Kind, &mut Tally)| {
            (tally.due, tally.pause) = (now + tally.pause, LONGEST_PAUSE.min(tally.pause * 2));
            describe(
                kind,
                mem::take(&mut tally.packets),
                mem::take(&mut tally.dropped_peers),
                blank,
            )
        };
        due.map(take).collect()
    }

    pub(crate) fn take_all(&mut self, blank: &Record) -> Vec<Record> {
        self.take_due(Instant::now() + LONGEST_PAUSE, blank)
    }
}

fn describe(kind: &Kind, count: u64, dropped_peers: BTreeSet<IpAddr>, blank: &Record) -> Record {
    let (port, direction, reason) = kind;
    let mut detail = format!("{port} {} {}", direction.name(), reason.name());
    detail.extend(dropped_peers.iter().map(|stranger| format!(" {stranger}")));
    let only = dropped_peers.first().filter(|_| dropped_peers.len() == 1);
    Record { peer: only.map(|ip| SocketAddr::new(*ip, 0)), count, ..blank.clone() }.detailed(detail)
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use authkey_audit::{Event, Origin};
    use authkey_filter::{DropCount, DroppedPeer};

    use super::*;

    fn blank() -> Record {
        Record::new(SystemTime::now(), Event::Drop, &Origin { job: None, uid: 0, node: "d".into() })
    }

    fn drops(
        reason: DropReason,
        packets: u64,
        dropped_peers: impl IntoIterator<Item = u8>,
    ) -> Drops {
        let (port, direction) = ("p".parse::<Interface>().unwrap(), Direction::ToHost);
        let stranger =
            |n| DroppedPeer { port: port.clone(), direction, peer: [10, 0, 0, n].into() };
        let dropped_peers = dropped_peers.into_iter().map(stranger).collect();
        Drops { counts: vec![DropCount { port, direction, reason, packets }], dropped_peers }
    }

    #[test]
    fn an_hour_of_flood_is_a_record_a_minute_and_no_packet_is_lost() {
        let (mut tallies, start, mut records) = (Tallies::default(), Instant::now(), Vec::new());
        for now in (0..3600).map(|second| start + Duration::from_secs(second)) {
            tallies.add(drops(DropReason::NoPath, 1000, 0..200), now);
            records.extend(tallies.take_due(now, &blank()));
        }
        assert_eq!(records.len(), 7 + (3599 - 63) / 64);
        let detail = records[0].detail.as_ref().unwrap();
        assert_eq!((detail.split(' ').count(), records[0].peer), (3 + MAX_STRANGERS, None));

        let later = start + Duration::from_secs(3600);
        tallies.add(drops(DropReason::Mac, 2, []), later);
        let other = tallies.take_due(later, &blank());
        assert_eq!((other.len(), other[0].detail.as_deref()), (1, Some("p to-host mac")));
        records.extend(tallies.take_due(later + LONGEST_PAUSE, &blank()));
        assert_eq!(records.iter().map(|it| it.count).sum::<u64>(), 3_600_000);
    }

    #[test]
    fn after_a_quiet_time_the_next_packet_is_recorded_at_once() {
        let (mut tallies, start) = (Tallies::default(), Instant::now());
        let mut at = |seconds, packets| {
            let now = start + Duration::from_secs(seconds);
            if packets > 0 {
                tallies.add(drops(DropReason::NoPath, packets, [7]), now);
            }
            tallies.take_due(now, &blank())
        };
        assert_eq!(at(0, 1)[0].peer, Some("10.0.0.7:0".parse().unwrap()));
        assert_eq!([at(1, 1).len(), at(2, 1).len(), at(3, 0).len()], [1, 0, 1]);
        assert_eq!([at(200, 0).len(), at(201, 1).len(), at(202, 1).len()], [0, 1, 1]);
    }
}
