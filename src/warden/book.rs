//! The rights that a warden watches, and when each must be asked about. It does no I/O.
//!
//! Leases are counted in the host's uptime, which runs on in a suspend and is never set.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use authkey_proto::rpc::Request;
use authkey_proto::{Attempt, DenyReason, Epoch, Identity, Key};

use super::Verdict;

/// How long a connection that has ended is still watched.
const LINGER: Duration = Duration::from_secs(5);
/// A lease with less than this left is not asked about again until it ends.
const SHORTEST_WAIT: Duration = Duration::from_millis(250);
/// How often an agent that doesn't answer, or can't be heard, is asked.
pub const RETRY: Duration = Duration::from_millis(500);

/// This job's right to a key, and the peer's too if one is named. All the connections to one job
/// on one node share it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Right {
    pub key: Key,
    pub peer: Option<Identity>,
}

pub struct WardId(Arc<Right>, u64);

struct Ward {
    verdict: Verdict,
    connection: Option<Attempt>,
    lingers: bool,
}

/// A ward whose right has ended.
pub struct Ended {
    pub verdict: Verdict,
    /// What it is to hear.
    pub news: Option<DenyReason>,
    pub record: Option<Request>,
}

struct Page {
    until: Duration,
    due: Duration,
    /// What the agent knew at least, when it last said yes.
    epoch: Option<Epoch>,
    /// Boxed, because up to half of a map's places are empty.
    wards: HashMap<u64, Box<Ward>>,
}

#[derive(Default)]
pub struct Book {
    pages: HashMap<Arc<Right>, Page>,
    lingering: VecDeque<(Instant, WardId)>,
    /// The connections whose end has yet to be audited.
    pub closed: Vec<Attempt>,
    serial: u64,
}

impl Book {
    /// Adds a ward, with the end and the epoch of its lease. Also tells whether the right is new.
    pub fn add(
        &mut self,
        right: Right,
        (until, epoch): (Duration, Epoch),
        now: Duration,
        connection: Option<Attempt>,
        verdict: Verdict,
    ) -> (WardId, bool) {
        let known = self.pages.get_key_value(&right).map(|(known, _)| known.clone());
        let (is_new, right) = (known.is_none(), known.unwrap_or_else(|| Arc::new(right)));
        let page = self.pages.entry(right.clone()).or_insert_with(|| Page {
            until,
            // The wall clock may have been set since the agent gave this lease, so it is confirmed.
            due: until.min(now + RETRY),
            epoch: Some(epoch),
            wards: HashMap::new(),
        });
        self.serial += 1;
        page.wards.insert(self.serial, Box::new(Ward { verdict, connection, lingers: false }));
        (WardId(right, self.serial), is_new)
    }

    pub fn remove(&mut self, WardId(right, serial): &WardId) -> Option<Verdict> {
        let page = self.pages.get_mut(right)?;
        let ward = page.wards.remove(serial)?;
        if page.wards.is_empty() {
            self.pages.remove(right);
        }
        self.closed.extend(ward.connection.filter(|_| !ward.lingers));
        Some(ward.verdict)
    }

    pub fn linger(&mut self, id: WardId, now: Instant) {
        if let Some(ward) = self.pages.get_mut(&id.0).and_then(|page| page.wards.get_mut(&id.1)) {
            ward.lingers = true;
            self.closed.extend(ward.connection);
        }
        self.lingering.push_back((now + LINGER, id));
    }

    /// Takes those that have lingered long enough.
    pub fn sweep(&mut self, now: Instant) -> Vec<Verdict> {
        let over = self.lingering.partition_point(|(until, _)| *until <= now);
        let over: Vec<_> = self.lingering.drain(..over).collect();
        over.iter().filter_map(|(_, ward)| self.remove(ward)).collect()
    }

    pub fn next_sweep(&self) -> Option<Instant> {
        self.lingering.front().map(|(until, _)| *until)
    }

    /// The rights to ask about, given the agent's `epoch` if it can be heard. The job's own come
    /// first, so that an endpoint is reported before its connections.
    pub fn due(&self, now: Duration, epoch: Option<Epoch>) -> Vec<Arc<Right>> {
        let is_due = |page: &Page| page.due <= now || page.epoch != epoch;
        let pages = self.pages.iter().filter(|(_, page)| is_due(page));
        let mut rights: Vec<_> = pages.map(|(right, _)| right.clone()).collect();
        rights.sort_by_key(|right| right.peer.is_some());
        rights
    }

    pub fn next_due(&self) -> Option<Duration> {
        self.pages.values().map(|page| page.due).min()
    }

    /// `epoch` is what had been heard before the agent was asked.
    pub fn renewed(&mut self, right: &Right, until: Duration, now: Duration, epoch: Option<Epoch>) {
        if let Some(page) = self.pages.get_mut(right) {
            // An agent that can't tell us of changes is asked often, but none without pause.
            let due = match epoch.is_none() || until <= now {
                true => now + RETRY,
                false => half_way(now, until),
            };
            (page.until, page.due, page.epoch) = (until, due, epoch);
        }
    }

    /// Notes that the agent gave no answer, and tells whether the lease still stands.
    pub fn unanswered(&mut self, right: &Right, now: Duration, epoch: Option<Epoch>) -> bool {
        self.pages.get_mut(right).is_none_or(|page| {
            (page.due, page.epoch) = (page.until.min(now + RETRY), epoch);
            now < page.until
        })
    }

    /// Takes all that watch `right`. To a connection that closed before its peer's job ended, that
    /// is no news.
    pub fn end(&mut self, right: &Right, reason: DenyReason) -> Vec<Ended> {
        let wards = self.pages.remove(right).into_iter().flat_map(|page| page.wards.into_values());
        let end = |Ward { verdict, connection, lingers }| {
            let news = (!lingers || reason != DenyReason::JobEnded).then_some(reason);
            let record =
                news.and(connection).map(|it| Request::Cut(it, right.peer.clone(), reason));
            Ended { verdict, news, record }
        };
        wards.map(|ward| end(*ward)).collect()
    }
}

fn half_way(now: Duration, until: Duration) -> Duration {
    match until.saturating_sub(now) / 2 {
        half if half < SHORTEST_WAIT => until,
        half => now + half,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RIGHT: Right = Right { key: Key::Default, peer: None };
    const NOW: Duration = Duration::from_secs(100);
    const HOUR: Duration = Duration::from_secs(3600);

    fn book_with(until: Duration) -> (Book, WardId) {
        let mut book = Book::default();
        let (ward, _) = book.add(RIGHT, (until, 7), NOW, None, Box::new(drop));
        (book, ward)
    }

    #[test]
    fn a_right_is_confirmed_and_then_due_at_half_its_lease_or_at_a_new_epoch() {
        let now = NOW;
        let (mut book, _ward) = book_with(now + 4 * HOUR);
        assert_eq!(book.next_due(), Some(now + RETRY));
        book.renewed(&RIGHT, now + 4 * HOUR, now, Some(7));
        assert!(book.due(now + HOUR, Some(7)).is_empty());
        assert_eq!(book.due(now + 3 * HOUR, Some(7)).len(), 1);
        assert_eq!(book.due(now, Some(8)).len(), 1);

        // The answer is newer than anything heard: hearing of it must not be taken as handled.
        book.renewed(&RIGHT, now + 8 * HOUR, now, Some(8));
        assert_eq!(book.next_due(), Some(now + 4 * HOUR));
        assert_eq!([8, 9].map(|epoch| book.due(now, Some(epoch)).len()), [0, 1]);
    }

    #[test]
    fn an_agent_that_cannot_be_heard_is_asked_again_and_again() {
        let (now, until) = (NOW, NOW + HOUR);
        let (mut book, _ward) = book_with(until);
        assert_eq!(book.due(now, None).len(), 1);
        book.renewed(&RIGHT, until, now, None);
        assert_eq!([now, now + RETRY].map(|time| book.due(time, None).len()), [0, 1]);
    }

    #[test]
    fn a_silent_agent_ends_a_right_only_with_its_lease() {
        let until = NOW + HOUR;
        let (mut book, _ward) = book_with(until);
        assert!(book.unanswered(&RIGHT, until - RETRY / 2, None));
        assert_eq!(book.next_due(), Some(until));
        assert!(!book.unanswered(&RIGHT, until, None));
    }

    #[test]
    fn an_ended_connection_hears_of_a_revocation_for_a_while() {
        let heard = |after: Duration, reason| {
            let ((mut book, ward), now) = (book_with(NOW + HOUR), Instant::now());
            book.linger(ward, now);
            let swept = book.sweep(now + after).into_iter().map(|_| None);
            swept
                .chain(book.end(&RIGHT, reason).into_iter().map(|end| end.news))
                .collect::<Vec<_>>()
        };
        assert_eq!(heard(LINGER / 2, DenyReason::KeyRevoked), [Some(DenyReason::KeyRevoked)]);
        assert_eq!(heard(LINGER, DenyReason::KeyRevoked), [None]);
        assert_eq!(heard(LINGER / 2, DenyReason::JobEnded), [None]);
    }
}
