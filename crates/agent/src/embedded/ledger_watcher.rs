//! Keeps a policy cache up to date with the ledger, from a thread, so that a slow disk holds up no
//! request.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use authkey_io::{Waker, Worker, WorkerContext, lock};
use authkey_policy::Policy;
use authkey_proto::Clock;
use authkey_trust::Grant;

use super::clock_jump::JumpDetector;
use super::folder_watch::{FolderWatch, POLL_INTERVAL};
use super::{Error, Home, ledger};
use crate::PolicyCache;

/// Reads may fail, or find no file, for this long before that is believed. On NFS either can happen
/// while another host replaces the file.
const FAILURE_TIMEOUT: Duration = Duration::from_secs(1);
/// While a read hangs, the last policy holds for as long as a grant does, and at least this long.
const MIN_POLICY_LIFETIME: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(super) struct LedgerWatcher {
    pub(super) policy_cache: Arc<PolicyCache>,
    refreshes: Arc<(Mutex<Refreshes>, Condvar)>,
    worker: Worker,
}

#[derive(Debug, Default)]
struct Refreshes {
    requested: u64,
    /// How many had been requested when the last finished read began.
    completed: u64,
    /// A wait has timed out, and no read has finished since.
    is_stalled: bool,
}

impl LedgerWatcher {
    /// `on_read` is woken whenever the cache has taken in a read.
    pub(super) fn start(
        home: Home,
        grant: &Grant,
        clock: Arc<dyn Clock>,
        on_read: Waker,
    ) -> Result<Self, Error> {
        let policy_cache =
            Arc::new(PolicyCache::new(grant.identity().clone()).map_err(Error::System)?);
        let mut reader = Reader {
            home,
            policy_cache: policy_cache.clone(),
            jumps: JumpDetector::new(grant.identity().clone(), clock.now(), Instant::now()),
            clock,
            policy_lifetime: grant.lifetime().max(MIN_POLICY_LIFETIME),
            bytes: None,
            policy: Arc::default(),
            failing_since: None,
        };
        reader.update_cache(ledger::read_bytes(reader.home.path())?)?;
        let refreshes = Arc::default();
        let shared = Arc::clone(&refreshes);
        let worker =
            Worker::spawn("authkey-ledger", move |context| reader.run(context, &shared, &on_read));
        Ok(Self { policy_cache, refreshes, worker: worker.map_err(Error::System)? })
    }

    /// Waits for a read that begins after this call, unless a read is known to hang.
    pub(super) fn refresh(&self, timeout: Duration) {
        let (refreshes, read_finished) = &*self.refreshes;
        let mut refreshes = lock(refreshes);
        if refreshes.is_stalled {
            return;
        }
        refreshes.requested += 1;
        let ours = refreshes.requested;
        self.worker.wake();
        let (mut refreshes, wait) = read_finished
            .wait_timeout_while(refreshes, timeout, |refreshes| refreshes.completed < ours)
            .unwrap_or_else(PoisonError::into_inner);
        refreshes.is_stalled |= wait.timed_out();
    }
}

struct Reader {
    home: Home,
    policy_cache: Arc<PolicyCache>,
    clock: Arc<dyn Clock>,
    jumps: JumpDetector,
    policy_lifetime: Duration,
    /// The last good contents, if there was a file, and the policy that they hold.
    bytes: Option<Vec<u8>>,
    policy: Arc<Policy>,
    failing_since: Option<Instant>,
}

impl Reader {
    fn run(
        mut self,
        context: &WorkerContext,
        shared: &(Mutex<Refreshes>, Condvar),
        on_read: &Waker,
    ) {
        let (refreshes, read_finished) = shared;
        let mut watch = FolderWatch::new(self.home.path(), context.waker().clone());
        loop {
            let is_failing = self.failing_since.is_some();
            watch.wait(if is_failing { POLL_INTERVAL } else { self.policy_lifetime / 8 });
            if context.is_stopping() {
                return;
            }
            let requested = lock(refreshes).requested;
            self.handle_read(ledger::read_bytes(self.home.path()), Instant::now());
            on_read.wake();
            let mut refreshes = lock(refreshes);
            refreshes.completed = requested;
            refreshes.is_stalled = false;
            read_finished.notify_all();
        }
    }

    fn handle_read(&mut self, read: Result<Option<Vec<u8>>, Error>, now: Instant) {
        let has_vanished = matches!(read, Ok(None)) && self.bytes.is_some();
        if (has_vanished || matches!(read, Err(Error::Io(..))))
            && now - *self.failing_since.get_or_insert(now) < FAILURE_TIMEOUT
        {
            return;
        }
        match read.and_then(|bytes| self.update_cache(bytes)) {
            Ok(()) => self.failing_since = None,
            Err(_) => self.policy_cache.invalidate(),
        }
    }

    fn update_cache(&mut self, bytes: Option<Vec<u8>>) -> Result<(), Error> {
        let previous = self.policy.clone();
        if bytes != self.bytes {
            self.policy = ledger::decode_or_reread(self.home.path(), bytes.as_deref())?.into();
            self.bytes = bytes;
            self.home.clock().catch_up(&self.home.shared_clock_path());
        }
        let now = self.clock.now();
        self.jumps.observe(previous, now, Instant::now());
        self.policy_cache.update(
            self.jumps.extend_runs(&self.policy, now),
            self.policy_lifetime,
            now,
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io;
    use std::time::SystemTime;

    use authkey_io::host::SystemClock;
    use authkey_proto::Identity;
    use tempfile::TempDir;

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    fn job() -> Identity {
        Identity { job: "j".parse().unwrap(), uid: 1, node: "n".parse().unwrap() }
    }

    fn policy_cache() -> Arc<PolicyCache> {
        Arc::new(PolicyCache::new(job()).unwrap())
    }

    #[test]
    fn a_failing_read_or_a_missing_file_is_believed_only_after_the_timeout() {
        let scratch = TempDir::new().unwrap();
        let mut good = Policy::default();
        good.revoke_job(1, "k".parse().unwrap(), HOUR, SystemTime::now()).unwrap();
        let mut reader = Reader {
            home: Home::open(&scratch.path().join("home")).unwrap(),
            policy_cache: policy_cache(),
            clock: Arc::new(SystemClock),
            jumps: JumpDetector::new(job(), SystemTime::now(), Instant::now()),
            policy_lifetime: HOUR,
            bytes: None,
            policy: Arc::default(),
            failing_since: None,
        };
        let mut now = Instant::now();
        let mut after = |pause, read| {
            now += pause;
            reader.handle_read(read, now);
            reader.policy_cache.read().1.as_deref().cloned()
        };
        let failing: fn() -> _ = || Err(Error::Io("ledger".into(), io::ErrorKind::Other.into()));
        let whole = || Ok(Some(good.to_bytes().unwrap()));
        let kept = Some(good.clone());
        for (bad, outcome) in [(failing, None), (|| Ok(None), Some(Policy::default()))] {
            // Each good read starts the timeout again.
            for _ in 0..2 {
                assert_eq!(after(HOUR, whole()), kept);
                assert_eq!(after(HOUR, bad()), kept);
                assert_eq!(after(FAILURE_TIMEOUT - POLL_INTERVAL, bad()), kept);
            }
            assert_eq!(after(POLL_INTERVAL, bad()), outcome);
        }
        assert_eq!(after(HOUR, whole()), kept);
        assert_eq!(after(Duration::ZERO, Ok(Some(b"damaged".into()))), None);
    }

    #[test]
    fn a_hung_read_is_waited_for_only_once() {
        let watcher = LedgerWatcher {
            policy_cache: policy_cache(),
            refreshes: Arc::default(),
            worker: Worker::spawn("idle", |_| ()).unwrap(),
        };
        for timeout in [Duration::from_millis(1), HOUR, HOUR] {
            watcher.refresh(timeout);
            assert_eq!(lock(&watcher.refreshes.0).requested, 1);
        }
    }
}
