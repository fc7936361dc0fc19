//! The rights that are being monitored, and when each must be renewed. This does no I/O.
//!
//! Leases are counted in the host's uptime, which runs on in a suspend and is never set.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use authkey_proto::rpc::Request;
use authkey_proto::{Attempt, DenyReason, Epoch, Identity, Key};
use libfabric::Result;

/// How long the subscription of a connection that has ended is kept.
const LINGER_TIMEOUT: Duration = Duration::from_secs(5);
/// A lease with less than twice this left is not renewed again until it ends.
const MIN_RENEW_INTERVAL: Duration = Duration::from_millis(250);
/// How often a failed renewal or cut is tried again, and an agent with no known epoch is asked.
pub const RETRY_INTERVAL: Duration = Duration::from_millis(500);

/// This job's right to a key, and the peer's too if one is named. All the connections to one job
/// on one node share it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Right {
    pub key: Key,
    pub peer: Option<Identity>,
}

/// A connection or an endpoint that depends on a right. It is called on the monitor's thread.
pub trait Subscriber: Send + 'static {
    /// The right has ended. If this fails or panics, it is called again until it succeeds.
    fn cut(&mut self, reason: DenyReason) -> Result<()>;

    /// The subscription has lingered, and no cut was behind the connection's end.
    fn release(&mut self) {}
}

/// A subscription's right, and its serial number.
#[derive(Clone)]
pub struct SubscriptionId(pub Arc<Right>, pub u64);

struct Entry {
    subscriber: Box<dyn Subscriber>,
    connection: Option<Attempt>,
    lingers: bool,
}

/// A subscriber whose right has ended.
pub struct Ended {
    pub serial: u64,
    pub subscriber: Box<dyn Subscriber>,
    /// Why it must be cut. With `None` it is only released.
    pub reason: Option<DenyReason>,
    /// The request that has the agent audit the cut.
    pub record: Option<Request>,
    /// The peer of a connection, until a failure to cut it has been reported.
    pub peer: Option<SocketAddr>,
}

struct LeaseEntry {
    until: Duration,
    due: Duration,
    /// What the agent knew at least, when it last renewed the lease.
    epoch: Option<Epoch>,
    /// These are boxed, because up to half of a map's places are empty.
    entries: HashMap<u64, Box<Entry>>,
}

#[derive(Default)]
pub struct LeaseTable {
    leases: HashMap<Arc<Right>, LeaseEntry>,
    lingering: VecDeque<(Instant, SubscriptionId)>,
    /// The connections whose close has yet to be audited.
    pub closed: Vec<Attempt>,
    serial: u64,
}

impl LeaseTable {
    /// Adds a subscriber, with the end and the epoch of its lease. Also tells whether the right is new.
    pub fn add(
        &mut self,
        right: Right,
        (until, epoch): (Duration, Epoch),
        now: Duration,
        connection: Option<Attempt>,
        subscriber: Box<dyn Subscriber>,
    ) -> (SubscriptionId, bool) {
        let known = self.leases.get_key_value(&right).map(|(known, _)| known.clone());
        let is_new = known.is_none();
        let right = known.unwrap_or_else(|| Arc::new(right));
        let lease = self.leases.entry(right.clone()).or_insert_with(|| LeaseEntry {
            until,
            // The wall clock may have been set since the agent gave this lease, so it is confirmed.
            due: until.min(now + RETRY_INTERVAL),
            epoch: Some(epoch),
            entries: HashMap::new(),
        });
        self.serial += 1;
        lease
            .entries
            .insert(self.serial, Box::new(Entry { subscriber, connection, lingers: false }));
        (SubscriptionId(right, self.serial), is_new)
    }

    pub fn remove(
        &mut self,
        SubscriptionId(right, serial): &SubscriptionId,
    ) -> Option<Box<dyn Subscriber>> {
        let lease = self.leases.get_mut(right)?;
        let entry = lease.entries.remove(serial)?;
        if lease.entries.is_empty() {
            self.leases.remove(right);
        }
        if !entry.lingers {
            self.closed.extend(entry.connection);
        }
        Some(entry.subscriber)
    }

    pub fn linger(&mut self, id: SubscriptionId, now: Instant) {
        if let Some(entry) =
            self.leases.get_mut(&id.0).and_then(|lease| lease.entries.get_mut(&id.1))
        {
            entry.lingers = true;
            self.closed.extend(entry.connection);
        }
        self.lingering.push_back((now + LINGER_TIMEOUT, id));
    }

    /// Takes the subscribers that have lingered long enough.
    pub fn take_lingered(&mut self, now: Instant) -> Vec<Ended> {
        let count = self.lingering.partition_point(|(until, _)| *until <= now);
        let over: Vec<_> = self.lingering.drain(..count).collect();
        let mut ended = Vec::new();
        for (_, id) in over {
            if let Some(subscriber) = self.remove(&id) {
                ended.push(Ended {
                    serial: id.1,
                    subscriber,
                    reason: None,
                    record: None,
                    peer: None,
                });
            }
        }
        ended
    }

    /// When to call [`take_lingered`](Self::take_lingered).
    pub fn linger_deadline(&self) -> Option<Instant> {
        self.lingering.front().map(|(until, _)| *until)
    }

    /// The rights to renew, given the agent's `epoch` if that is known. The job's own come first, so
    /// that an endpoint is reported before its connections.
    pub fn due(&self, now: Duration, epoch: Option<Epoch>) -> Vec<Arc<Right>> {
        let due = self.leases.iter().filter(|(_, lease)| lease.due <= now || lease.epoch != epoch);
        let mut rights: Vec<_> = due.map(|(right, _)| right.clone()).collect();
        rights.sort_by_key(|right| right.peer.is_some());
        rights
    }

    pub fn next_due(&self) -> Option<Duration> {
        self.leases.values().map(|lease| lease.due).min()
    }

    /// `epoch` is the one that was known before the agent was asked.
    pub fn renewed(&mut self, right: &Right, until: Duration, now: Duration, epoch: Option<Epoch>) {
        let Some(lease) = self.leases.get_mut(right) else { return };
        let half_left = until.saturating_sub(now) / 2;
        lease.until = until;
        lease.epoch = epoch;
        // An agent that can't tell us of changes is asked often, but none is asked without a pause.
        lease.due = if epoch.is_none() || until <= now {
            now + RETRY_INTERVAL
        } else if half_left < MIN_RENEW_INTERVAL {
            until
        } else {
            now + half_left
        };
    }

    /// Notes that the agent gave no answer, and tells whether the lease is still valid.
    pub fn unanswered(&mut self, right: &Right, now: Duration, epoch: Option<Epoch>) -> bool {
        let Some(lease) = self.leases.get_mut(right) else { return true };
        lease.due = lease.until.min(now + RETRY_INTERVAL);
        lease.epoch = epoch;
        now < lease.until
    }

    /// Takes all the subscribers to `right`.
    pub fn end(&mut self, right: &Right, reason: DenyReason) -> Vec<Ended> {
        let Some(lease) = self.leases.remove(right) else { return Vec::new() };
        let mut ended = Vec::new();
        for (serial, entry) in lease.entries {
            // A connection that closed before its peer's job ended has lost nothing.
            let is_cut = !entry.lingers || reason != DenyReason::JobEnded;
            let connection = entry.connection.filter(|_| is_cut);
            ended.push(Ended {
                serial,
                subscriber: entry.subscriber,
                reason: is_cut.then_some(reason),
                peer: connection.map(|attempt| attempt.peer()),
                record: connection.map(|attempt| Request::Cut(attempt, right.peer.clone(), reason)),
            });
        }
        ended
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RIGHT: Right = Right { key: Key::Default, peer: None };
    const NOW: Duration = Duration::from_secs(100);
    const HOUR: Duration = Duration::from_secs(3600);

    struct Ignore;

    impl Subscriber for Ignore {
        fn cut(&mut self, _: DenyReason) -> Result<()> {
            Ok(())
        }
    }

    fn table_with(until: Duration) -> (LeaseTable, SubscriptionId) {
        let mut table = LeaseTable::default();
        let (id, _) = table.add(RIGHT, (until, 7), NOW, None, Box::new(Ignore));
        (table, id)
    }

    #[test]
    fn a_right_is_confirmed_and_then_due_at_half_its_lease_or_at_a_new_epoch() {
        let now = NOW;
        let (mut table, _id) = table_with(now + 4 * HOUR);
        assert_eq!(table.next_due(), Some(now + RETRY_INTERVAL));
        table.renewed(&RIGHT, now + 4 * HOUR, now, Some(7));
        assert!(table.due(now + HOUR, Some(7)).is_empty());
        assert_eq!(table.due(now + 3 * HOUR, Some(7)).len(), 1);
        assert_eq!(table.due(now, Some(8)).len(), 1);

        // The answer is newer than any known epoch, so a later epoch still makes it due.
        table.renewed(&RIGHT, now + 8 * HOUR, now, Some(8));
        assert_eq!(table.next_due(), Some(now + 4 * HOUR));
        assert_eq!([8, 9].map(|epoch| table.due(now, Some(epoch)).len()), [0, 1]);
    }

    #[test]
    fn an_agent_with_no_known_epoch_is_asked_again_and_again() {
        let (now, until) = (NOW, NOW + HOUR);
        let (mut table, _id) = table_with(until);
        assert_eq!(table.due(now, None).len(), 1);
        table.renewed(&RIGHT, until, now, None);
        assert_eq!([now, now + RETRY_INTERVAL].map(|time| table.due(time, None).len()), [0, 1]);
    }

    #[test]
    fn a_silent_agent_ends_a_right_only_with_its_lease() {
        let until = NOW + HOUR;
        let (mut table, _id) = table_with(until);
        assert!(table.unanswered(&RIGHT, until - RETRY_INTERVAL / 2, None));
        assert_eq!(table.next_due(), Some(until));
        assert!(!table.unanswered(&RIGHT, until, None));
    }

    #[test]
    fn an_ended_connection_learns_of_a_revocation_for_a_while() {
        let reasons = |after: Duration, reason| {
            let ((mut table, id), now) = (table_with(NOW + HOUR), Instant::now());
            table.linger(id, now);
            let released = table.take_lingered(now + after).into_iter();
            released.chain(table.end(&RIGHT, reason)).map(|ended| ended.reason).collect::<Vec<_>>()
        };
        assert_eq!(
            reasons(LINGER_TIMEOUT / 2, DenyReason::KeyRevoked),
            [Some(DenyReason::KeyRevoked)]
        );
        assert_eq!(reasons(LINGER_TIMEOUT, DenyReason::KeyRevoked), [None]);
        assert_eq!(reasons(LINGER_TIMEOUT / 2, DenyReason::JobEnded), [None]);
    }
}
