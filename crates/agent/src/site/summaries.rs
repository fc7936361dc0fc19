//! Sums up each job's connections with each other node, with the bytes that the kernel has counted.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};
use std::{io, mem};

use authkey_audit::{Event, Record};
use authkey_io::{Waker, WorkerContext, lock};
use authkey_observer::sockets::{self, Bytes, DestroyedSockets, Socket};
use authkey_proto::{JobId, Role};

/// How long a pair's first periods last. The later ones are as long as the last.
const PERIODS: [Duration; 3] =
    [Duration::from_secs(5), Duration::from_secs(5 * 60), Duration::from_secs(60 * 60)];
const TICK: Duration = Duration::from_secs(1);
/// The kernel may drop a socket's last count when many close at once. The one before is at most this old.
const SAMPLE_INTERVAL: Duration = Duration::from_secs(60);
/// How long after its connection or its job has ended a socket's last count may still come.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
/// Beyond these, the bytes of further connections are not counted, and all periods end early.
const MAX_CONNECTIONS: usize = 1 << 20;
const MAX_PAIRS: usize = 1 << 16;

/// Our end of a connection, and the peer's.
type Ends = [(IpAddr, u16); 2];

fn ends(local: SocketAddr, peer: SocketAddr) -> Ends {
    [local, peer].map(|end| (end.ip().to_canonical(), end.port()))
}

/// What the connections of one summary have in common.
#[derive(Debug, PartialEq, Eq, Hash)]
struct PairKey {
    job: Option<JobId>,
    is_caller: bool,
    peer_ip: IpAddr,
    peer_job: Option<JobId>,
    encrypted: Option<bool>,
}

#[derive(Debug)]
struct Pair {
    /// The summary of the present period so far.
    summary: Record,
    /// How many connections have ended in it without their last count.
    uncounted: u64,
    periods_ended: usize,
    due: Instant,
}

#[derive(Debug)]
struct Connection {
    pair: Arc<PairKey>,
    counted: Bytes,
    closed: Option<Instant>,
}

#[derive(Debug, Default)]
struct Table {
    pairs: HashMap<Arc<PairKey>, Pair>,
    connections: HashMap<Ends, Connection>,
    /// Each job's `job_end` follows its last summaries.
    ending_jobs: Vec<(Instant, Record)>,
    /// The kernel announces every socket of the host, so it is asked to only while there are connections.
    destroyed: Option<Arc<DestroyedSockets>>,
}

#[derive(Debug)]
pub(super) struct Summaries {
    table: Mutex<Table>,
    pub(super) waker: Waker,
}

impl Summaries {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self { table: Mutex::default(), waker: Waker::new()? })
    }

    /// Notes the start or the end of a connection.
    pub(super) fn note(&self, record: &Record) {
        let mut table = lock(&self.table);
        if record.event == Event::Allow && table.destroyed.is_none() {
            table.destroyed = DestroyedSockets::subscribe().ok().map(Arc::new);
            self.waker.wake();
        }
        table.note(record, Instant::now());
    }

    pub(super) fn end_job(&self, record: Record) {
        lock(&self.table).ending_jobs.push((Instant::now() + CLOSE_TIMEOUT, record));
        self.waker.wake();
    }

    /// The thread that counts bytes, and gives each summary to `write` when its period ends.
    pub(super) fn run(&self, context: &WorkerContext, write: impl Fn(Record)) {
        let (mut next_tick, mut next_sample) = (Instant::now(), Instant::now());
        loop {
            let is_last = context.is_stopping();
            let destroyed = lock(&self.table).destroyed.clone();
            let ended = destroyed.as_ref().map(|destroyed| destroyed.take()).unwrap_or_default();
            lock(&self.table).count(&ended, true);
            let now = Instant::now();
            if next_tick <= now || is_last {
                next_tick = now + TICK;
                if destroyed.is_some()
                    && (is_last || next_sample <= now || lock(&self.table).has_due(now))
                {
                    next_sample = now + SAMPLE_INTERVAL;
                    let live = sockets::dump(sockets::CONNECTED).unwrap_or_default();
                    lock(&self.table).count(&live, false);
                }
                let due = lock(&self.table).take_due(now, is_last);
                due.into_iter().for_each(&write);
            }
            if is_last {
                return;
            }
            let mut table = lock(&self.table);
            if table.connections.is_empty() {
                table.destroyed = None;
            }
            let (destroyed, is_idle) =
                (table.destroyed.clone(), table.pairs.is_empty() && table.ending_jobs.is_empty());
            drop(table);
            let fds = Vec::from_iter(destroyed.iter().map(|destroyed| destroyed.as_fd()));
            context.wait_until(&fds, (!is_idle).then_some(next_tick));
        }
    }
}

impl Table {
    fn note(&mut self, record: &Record, now: Instant) {
        let (Some(local), Some(peer)) = (record.local, record.peer) else { return };
        if record.event != Event::Allow {
            if let Some(connection) = self.connections.get_mut(&ends(local, peer)) {
                connection.closed.get_or_insert(now);
            }
            return;
        }
        let key = Arc::new(PairKey {
            job: record.job.clone(),
            is_caller: record.role == Some(Role::Caller),
            peer_ip: peer.ip(),
            peer_job: record.peer_job.clone(),
            encrypted: record.encrypted,
        });
        let entry = self.pairs.entry(key);
        let key = entry.key().clone();
        let pair = entry.or_insert_with(|| {
            let summary = Record {
                event: Event::Traffic,
                peer: Some(SocketAddr::new(peer.ip(), 0)),
                since: Some(record.time.clone()),
                count: 0,
                local: None,
                key_id: None,
                connection: None,
                pid: None,
                step: None,
                detail: None,
                ..record.clone()
            };
            Pair { summary, uncounted: 0, periods_ended: 0, due: now + PERIODS[0] }
        });
        pair.summary.count += 1;
        if self.connections.len() >= MAX_CONNECTIONS {
            pair.uncounted += 1;
            return;
        }
        self.connections.insert(
            ends(local, peer),
            Connection { pair: key, counted: Bytes::default(), closed: None },
        );
    }

    /// Adds what `sockets` have moved since they were last counted.
    fn count(&mut self, sockets: &[Socket], have_ended: bool) {
        for socket in sockets {
            let ends = ends(socket.local, socket.peer);
            let (Some(bytes), Some(connection)) = (socket.bytes, self.connections.get_mut(&ends))
            else {
                continue;
            };
            let before = mem::replace(&mut connection.counted, bytes);
            if let Some(Pair { summary, .. }) = self.pairs.get_mut(&connection.pair) {
                *summary.sent.get_or_insert(0) += bytes.sent.saturating_sub(before.sent);
                *summary.received.get_or_insert(0) +=
                    bytes.received.saturating_sub(before.received);
            }
            if have_ended {
                self.connections.remove(&ends);
            }
        }
    }

    fn has_due(&self, now: Instant) -> bool {
        self.pairs.values().any(|pair| pair.due <= now)
            || self.ending_jobs.iter().any(|(due, _)| *due <= now)
    }

    /// Ends the periods that are due, or `all`.
    fn take_due(&mut self, now: Instant, all: bool) -> Vec<Record> {
        let all = all || self.pairs.len() >= MAX_PAIRS;
        if !all && !self.has_due(now) {
            return Vec::new();
        }
        let job_ends: Vec<_> = self
            .ending_jobs
            .extract_if(.., |(due, _)| all || *due <= now)
            .map(|(_, end)| end)
            .collect();
        let has_ended = |key: &PairKey| job_ends.iter().any(|end| end.job == key.job);
        self.connections.retain(|_, connection| {
            let is_closed = connection.closed.is_some_and(|closed| closed + CLOSE_TIMEOUT <= now);
            let is_over = is_closed || has_ended(&connection.pair);
            if is_over && let Some(pair) = self.pairs.get_mut(&connection.pair) {
                pair.uncounted += 1;
            }
            !is_over
        });
        let mut records = Vec::new();
        let is_full = self.pairs.len() >= MAX_PAIRS;
        self.pairs.retain(|key, pair| {
            if all || pair.due <= now || has_ended(key) {
                records.extend(pair.end_period(now));
            }
            let is_unused = Arc::strong_count(key) == 1;
            !(has_ended(key) || (is_full && is_unused))
        });
        records.sort_by(|a, b| (&a.job, &a.peer_job).cmp(&(&b.job, &b.peer_job)));
        // They are all dated now, so that a job's end is the last of its records.
        records.extend(job_ends);
        let time = SystemTime::now();
        records.into_iter().map(|record| record.at(time)).collect()
    }
}

impl Pair {
    /// Gives nothing for a period in which nothing happened.
    fn end_period(&mut self, now: Instant) -> Option<Record> {
        self.periods_ended += 1;
        self.due = now + PERIODS[self.periods_ended.min(PERIODS.len() - 1)];
        let (sent, received) = (self.summary.sent.map(|_| 0), self.summary.received.map(|_| 0));
        let next = Record {
            count: 0,
            sent,
            received,
            ..self.summary.clone().beginning(SystemTime::now())
        };
        let summary = mem::replace(&mut self.summary, next);
        let uncounted = mem::take(&mut self.uncounted);
        if summary.sent.is_some() && uncounted > 0 {
            return Some(
                summary
                    .detailed(format!("the last bytes of {uncounted} connections are not counted")),
            );
        }
        (summary.count > 0 || summary.sent > sent || summary.received > received).then_some(summary)
    }
}

#[cfg(test)]
mod tests {
    use authkey_audit::Origin;

    use super::*;

    fn record(event: Event, host: u8, port: u16) -> Record {
        let origin = Origin { job: "7".parse().ok(), uid: 1, node: "n0".into() };
        Record {
            local: Some(([192, 0, 2, 0], port).into()),
            peer: Some(([192, 0, 2, host], 5000).into()),
            peer_node: Some(format!("n{host}")),
            peer_job: origin.job.clone(),
            role: Some(Role::Caller),
            ..Record::new(SystemTime::now(), event, &origin)
        }
    }

    fn socket(port: u16, sent: u64) -> Socket {
        let Record { local, peer, .. } = record(Event::Allow, 1, port);
        Socket {
            local: local.unwrap(),
            peer: peer.unwrap(),
            uid: 1,
            inode: 0,
            bytes: Some(Bytes { sent, received: 1 }),
        }
    }

    fn figures(mut records: Vec<Record>) -> Vec<(Event, u64, Option<u64>, bool)> {
        records.sort_by_key(|record| (record.event == Event::JobEnd, record.peer_node.clone()));
        records
            .iter()
            .map(|record| (record.event, record.count, record.sent, record.detail.is_some()))
            .collect()
    }

    #[test]
    fn each_byte_is_in_one_summary_and_unknown_bytes_are_null() {
        let (mut table, start) = (Table::default(), Instant::now());
        // The connection with n2 is on verbs, so no socket is its.
        for (host, port) in [(1, 1), (1, 2), (1, 3), (2, 4)] {
            table.note(&record(Event::Allow, host, port), start);
        }
        table.count(&[socket(1, 100), socket(2, 10), socket(9, 5)], false);
        assert_eq!(table.take_due(start, false), []);
        let first = figures(table.take_due(start + PERIODS[0], false));
        assert_eq!(
            first,
            [(Event::Traffic, 3, Some(110), false), (Event::Traffic, 1, None, false)]
        );
        assert_eq!(table.take_due(start + PERIODS[2], false), []);

        table.count(&[socket(1, 150), socket(2, 10)], true);
        table.ending_jobs.push((start, record(Event::JobEnd, 0, 0)));
        let last = figures(table.take_due(start + PERIODS[2], false));
        assert_eq!(last, [(Event::Traffic, 0, Some(50), true), (Event::JobEnd, 1, None, false)]);
        assert!(table.pairs.is_empty() && table.connections.is_empty());
    }

    #[test]
    fn a_job_of_1024_ranks_gives_one_summary_for_each_other_node() {
        let (mut table, now) = (Table::default(), Instant::now());
        for (host, port) in (1..8).flat_map(|host| (0..128 * 128).map(move |port| (host, port))) {
            table.note(&record(Event::Allow, host, port), now);
        }
        assert_eq!(
            figures(table.take_due(now, true)),
            [(Event::Traffic, 128 * 128, None, false); 7]
        );
    }
}
