//! Turns counts of dropped packets into a few audit records, however many packets a host sends.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use authkey_audit::Record;
use authkey_filter::{DropKind, Drops};

/// The pause after a record of one kind. It doubles for as long as such packets keep coming.
const FIRST_RECORD_BACKOFF: Duration = Duration::from_secs(1);
pub(crate) const MAX_RECORD_BACKOFF: Duration = Duration::from_secs(64);
/// The most addresses that a record names.
const MAX_PEERS: usize = 8;

#[derive(Debug, Default)]
pub(crate) struct DropAudit(BTreeMap<DropKind, Unrecorded>);

#[derive(Debug)]
struct Unrecorded {
    packets: u64,
    peers: BTreeSet<IpAddr>,
    due: Instant,
    backoff: Duration,
}

impl DropAudit {
    pub(crate) fn add(&mut self, drops: Drops, now: Instant) {
        for (kind, packets) in drops.counts {
            let new = Unrecorded {
                packets: 0,
                peers: [].into(),
                due: now,
                backoff: FIRST_RECORD_BACKOFF,
            };
            let entry = self.0.entry(kind).or_insert(new);
            entry.packets = entry.packets.saturating_add(packets);
        }
        for (kind, peer) in drops.peers {
            if let Some(entry) = self.0.get_mut(&kind).filter(|entry| entry.peers.len() < MAX_PEERS)
            {
                entry.peers.insert(peer);
            }
        }
    }

    /// Gives the records that are due, each filled in from `template`.
    pub(crate) fn take_due(&mut self, now: Instant, template: &Record) -> Vec<Record> {
        self.0.retain(|_, entry| entry.packets > 0 || now < entry.due + MAX_RECORD_BACKOFF);
        let mut records = Vec::new();
        for (DropKind { port, direction, reason }, entry) in &mut self.0 {
            if entry.packets == 0 || now < entry.due {
                continue;
            }
            entry.due = now + entry.backoff;
            entry.backoff = MAX_RECORD_BACKOFF.min(entry.backoff * 2);
            let count = mem::take(&mut entry.packets);
            let peers = mem::take(&mut entry.peers);
            let mut detail = format!("{port} {} {}", direction.name(), reason.name());
            detail.extend(peers.iter().map(|peer| format!(" {peer}")));
            let peer = peers.first().filter(|_| peers.len() == 1).map(|ip| SocketAddr::new(*ip, 0));
            records.push(Record { peer, count, ..template.clone() }.detailed(detail));
        }
        records
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use authkey_audit::{Event, Origin};
    use authkey_filter::{Direction, DropReason};

    use super::*;

    fn template() -> Record {
        Record::new(SystemTime::now(), Event::Drop, &Origin { job: None, uid: 0, node: "d".into() })
    }

    fn drops(reason: DropReason, packets: u64, peers: impl IntoIterator<Item = u8>) -> Drops {
        let kind = DropKind { port: "p".parse().unwrap(), direction: Direction::ToHost, reason };
        let peers = peers.into_iter().map(|last| (kind.clone(), [10, 0, 0, last].into())).collect();
        Drops { counts: [(kind, packets)].into(), peers }
    }

    #[test]
    fn an_hour_of_flood_is_a_record_a_minute_and_no_packet_is_lost() {
        let mut audit = DropAudit::default();
        let mut records = Vec::new();
        let start = Instant::now();
        for now in (0..3600).map(|second| start + Duration::from_secs(second)) {
            audit.add(drops(DropReason::NoPath, 1000, 0..200), now);
            records.extend(audit.take_due(now, &template()));
        }
        assert_eq!(records.len(), 7 + (3599 - 63) / 64);
        let detail = records[0].detail.as_ref().unwrap();
        assert_eq!((detail.split(' ').count(), records[0].peer), (3 + MAX_PEERS, None));

        let later = start + Duration::from_secs(3600);
        audit.add(drops(DropReason::Mac, 2, []), later);
        let other = audit.take_due(later, &template());
        assert_eq!((other.len(), other[0].detail.as_deref()), (1, Some("p to-host mac")));
        records.extend(audit.take_due(later + MAX_RECORD_BACKOFF, &template()));
        assert_eq!(records.iter().map(|record| record.count).sum::<u64>(), 3_600_000);
    }

    #[test]
    fn after_a_quiet_time_the_next_packet_is_recorded_at_once() {
        let mut audit = DropAudit::default();
        let start = Instant::now();
        let mut at = |seconds, packets| {
            let now = start + Duration::from_secs(seconds);
            if packets > 0 {
                audit.add(drops(DropReason::NoPath, packets, [7]), now);
            }
            audit.take_due(now, &template())
        };
        assert_eq!(at(0, 1)[0].peer, Some("10.0.0.7:0".parse().unwrap()));
        assert_eq!([at(1, 1).len(), at(2, 1).len(), at(3, 0).len()], [1, 0, 1]);
        assert_eq!([at(200, 0).len(), at(201, 1).len(), at(202, 1).len()], [0, 1, 1]);
    }
}
