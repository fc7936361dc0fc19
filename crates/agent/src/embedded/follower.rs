//! Keeps an agent's bulletin up to date with the ledger's file.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use authkey_io::{Worker, WorkerContext};
use authkey_policy::Policy;
use authkey_proto::Clock;
use authkey_trust::Grant;

use super::jump::Jumps;
use super::vigil::{INTERVAL, Vigil};
use super::{Error, PolicyStore};
use crate::{PolicyCache, lock};

/// How long reads may fail, or find the file gone, before that is believed. On NFS either can
/// happen while another host replaces the file.
const GRACE: Duration = Duration::from_secs(1);
/// While a read hangs, the last ledger holds for as long as a grant does, and at least this long.
const LEAST_TRUST: Duration = Duration::from_secs(10);
/// How long a request waits for a fresh read.
const PATIENCE: Duration = Duration::from_secs(1);

/// The thread that does it, so that a slow disk holds up no request. It stops when dropped.
#[derive(Debug)]
pub(super) struct Follower {
    pub(super) policy_cache: Arc<PolicyCache>,
    signal: Arc<(Mutex<Progress>, Condvar)>,
    worker: Worker,
}

#[derive(Debug, Default)]
struct Progress {
    /// How many fresh reads have been asked for, and how many of those a finished read answers.
    asked: u64,
    answered: u64,
    /// A wait has run out, and no read has finished since.
    stalled: bool,
}

impl Follower {
    /// `posted` is called whenever a read has been acted on.
    pub(super) fn start(
        store: PolicyStore,
        grant: &Grant,
        clock: Arc<dyn Clock>,
        posted: impl Fn() + Send + 'static,
    ) -> Result<Self, Error> {
        let policy_cache =
            Arc::new(PolicyCache::new(grant.identity().clone()).map_err(Error::System)?);
        let mut reader = Reader {
            store,
            policy_cache: policy_cache.clone(),
            jumps: Jumps::new(grant.identity().clone(), clock.now(), Instant::now()),
            clock,
            trust: grant.lifetime().max(LEAST_TRUST),
            last: Default::default(),
            failing_since: None,
        };
        reader.post(reader.store.read_bytes()?)?;
        let signal = Arc::default();
        let theirs = Arc::clone(&signal);
        let follow = move |context: &WorkerContext| reader.run(context, &theirs, posted);
        let worker = Worker::spawn("authkey-ledger", follow).map_err(Error::System)?;
        Ok(Self { policy_cache, signal, worker })
    }

    /// Waits for a read that begins after this call, unless one is known to hang.
    pub(super) fn catch_up(&self) {
        let (progress, changed) = &*self.signal;
        let mut progress = lock(progress);
        if progress.stalled {
            return;
        }
        progress.asked += 1;
        let ours = progress.asked;
        self.worker.wake();
        let (mut progress, wait) = changed
            .wait_timeout_while(progress, PATIENCE, |it| it.answered < ours)
            .unwrap_or_else(PoisonError::into_inner);
        progress.stalled |= wait.timed_out();
    }
}

struct Reader {
    store: PolicyStore,
    policy_cache: Arc<PolicyCache>,
    clock: Arc<dyn Clock>,
    jumps: Jumps,
    trust: Duration,
    /// The last good contents, if there was a file, and what they say.
    last: (Option<Vec<u8>>, Arc<Policy>),
    failing_since: Option<Instant>,
}

impl Reader {
    fn run(
        mut self,
        context: &WorkerContext,
        (progress, changed): &(Mutex<Progress>, Condvar),
        posted: impl Fn(),
    ) {
        let mut vigil = Vigil::new(self.store.folder(), context.waker().clone());
        loop {
            vigil.sleep(if self.failing_since.is_some() { INTERVAL } else { self.trust / 8 });
            if context.is_stopping() {
                return;
            }
            let asked = lock(progress).asked;
            self.digest(self.store.read_bytes(), Instant::now());
            posted();
            let mut state = lock(progress);
            (state.answered, state.stalled) = (asked, false);
            changed.notify_all();
        }
    }

    /// Acts on a read that ended at `now`.
    fn digest(&mut self, read: Result<Option<Vec<u8>>, Error>, now: Instant) {
        let vanished = matches!(read, Ok(None)) && self.last.0.is_some();
        if (vanished || matches!(read, Err(Error::Io(..))))
            && now - *self.failing_since.get_or_insert(now) < GRACE
        {
            return;
        }
        match read.and_then(|bytes| self.post(bytes)) {
            Ok(()) => self.failing_since = None,
            Err(_) => self.policy_cache.invalidate(),
        }
    }

    fn post(&mut self, bytes: Option<Vec<u8>>) -> Result<(), Error> {
        let older = self.last.1.clone();
        if bytes != self.last.0 {
            let (policy, home) = (self.store.decode(bytes.as_deref())?, &self.store.home);
            home.clock().catch_up(&home.shared_clock());
            self.last = (bytes, Arc::new(policy));
        }
        let now = self.clock.now();
        self.jumps.observe(older, now, Instant::now());
        self.policy_cache.update(self.jumps.allow_for(&self.last.1, now), self.trust, now);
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
    use crate::embedded::Home;

    fn us() -> Identity {
        Identity { job: "j".parse().unwrap(), uid: 1, node: "n".parse().unwrap() }
    }

    fn policy_cache() -> Arc<PolicyCache> {
        Arc::new(PolicyCache::new(us()).unwrap())
    }

    #[test]
    fn a_failing_read_or_a_missing_file_is_believed_only_after_the_grace() {
        let (scratch, hour) = (TempDir::new().unwrap(), Duration::from_secs(3600));
        let mut good = Policy::default();
        good.revoke_job(1, "k".parse().unwrap(), hour, SystemTime::now()).unwrap();
        let mut reader = Reader {
            store: PolicyStore::new(&Home::open(&scratch.path().join("home")).unwrap()),
            policy_cache: policy_cache(),
            clock: Arc::new(SystemClock),
            jumps: Jumps::new(us(), SystemTime::now(), Instant::now()),
            trust: hour,
            last: Default::default(),
            failing_since: None,
        };
        let mut now = Instant::now();
        let mut after = |pause, read| {
            now += pause;
            reader.digest(read, now);
            reader.policy_cache.read().1.as_deref().cloned()
        };
        let failing: fn() -> _ = || Err(Error::Io("ledger".into(), io::ErrorKind::Other.into()));
        let (whole, kept) = (|| Ok(Some(good.to_bytes().unwrap())), Some(good.clone()));
        for (bad, outcome) in [(failing, None), (|| Ok(None), Some(Policy::default()))] {
            // Each good read starts the grace afresh.
            for _ in 0..2 {
                assert_eq!(after(hour, whole()), kept);
                assert_eq!(after(hour, bad()), kept);
                assert_eq!(after(GRACE - INTERVAL, bad()), kept);
            }
            assert_eq!(after(INTERVAL, bad()), outcome);
        }
        assert_eq!(after(hour, whole()), kept);
        assert_eq!(after(Duration::ZERO, Ok(Some(b"damaged".into()))), None);
    }

    #[test]
    fn a_hung_read_is_waited_for_only_once() {
        let follower = Follower {
            policy_cache: policy_cache(),
            signal: Arc::default(),
            worker: Worker::spawn("idle", |_| ()).unwrap(),
        };
        for _ in 0..3 {
            follower.catch_up();
            assert_eq!(lock(&follower.signal.0).asked, 1);
        }
    }
}
