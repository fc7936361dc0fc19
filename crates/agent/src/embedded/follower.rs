//! Keeps an agent's bulletin up to date with the ledger's file.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use authkey_trust::ledger::Ledger;
use authkey_trust::{Clock, Grant};

use super::jump::Jumps;
use super::vigil::{Bell, INTERVAL, Vigil};
use super::{Error, Store};
use crate::{Bulletin, lock};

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
    pub(super) bulletin: Arc<Bulletin>,
    signal: Arc<(Mutex<Progress>, Condvar)>,
    bell: Bell,
    thread: Option<JoinHandle<()>>,
}

#[derive(Debug, Default)]
struct Progress {
    /// How many fresh reads have been asked for, and how many of those a finished read answers.
    asked: u64,
    answered: u64,
    /// A wait has run out, and no read has finished since.
    stalled: bool,
    stopping: bool,
}

impl Follower {
    /// `posted` is called whenever a read has been acted on.
    pub(super) fn start(
        store: Store,
        grant: &Grant,
        clock: Arc<dyn Clock>,
        posted: impl Fn() + Send + 'static,
    ) -> Result<Self, Error> {
        let bulletin = Arc::new(Bulletin::new(grant.identity().clone()).map_err(Error::System)?);
        let mut reader = Reader {
            store,
            bulletin: bulletin.clone(),
            jumps: Jumps::new(grant.identity().clone(), clock.now(), Instant::now()),
            clock,
            trust: grant.lifetime().max(LEAST_TRUST),
            last: Default::default(),
            failing_since: None,
        };
        reader.post(reader.store.read_bytes()?)?;
        let (signal, bell) =
            (Arc::default(), Bell::new().map_err(|why| Error::System(why.into()))?);
        let (theirs, vigil) =
            (Arc::clone(&signal), Vigil::new(reader.store.folder(), bell.clone()));
        let follow = move || reader.run(vigil, &theirs, posted);
        let thread = thread::Builder::new().name("authkey-ledger".into()).spawn(follow);
        Ok(Self { bulletin, signal, bell, thread: Some(thread.map_err(Error::System)?) })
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
        self.bell.ring();
        let (mut progress, wait) = changed
            .wait_timeout_while(progress, PATIENCE, |it| it.answered < ours)
            .unwrap_or_else(PoisonError::into_inner);
        progress.stalled |= wait.timed_out();
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        lock(&self.signal.0).stopping = true;
        self.bell.ring();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

struct Reader {
    store: Store,
    bulletin: Arc<Bulletin>,
    clock: Arc<dyn Clock>,
    jumps: Jumps,
    trust: Duration,
    /// The last good contents, if there was a file, and what they say.
    last: (Option<Vec<u8>>, Arc<Ledger>),
    failing_since: Option<Instant>,
}

impl Reader {
    fn run(
        mut self,
        mut vigil: Vigil,
        (progress, changed): &(Mutex<Progress>, Condvar),
        posted: impl Fn(),
    ) {
        loop {
            vigil.sleep(if self.failing_since.is_some() { INTERVAL } else { self.trust / 8 });
            let state = lock(progress);
            if state.stopping {
                return;
            }
            let asked = state.asked;
            drop(state);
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
            Err(_) => self.bulletin.withdraw(),
        }
    }

    fn post(&mut self, bytes: Option<Vec<u8>>) -> Result<(), Error> {
        let older = self.last.1.clone();
        if bytes != self.last.0 {
            let (ledger, home) = (self.store.decode(bytes.as_deref())?, &self.store.home);
            home.clock().catch_up(&home.shared_clock());
            self.last = (bytes, Arc::new(ledger));
        }
        let now = self.clock.now();
        self.jumps.observe(older, now, Instant::now());
        self.bulletin.post(self.jumps.allow_for(&self.last.1, now), self.trust, now);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io;
    use std::time::SystemTime;

    use authkey_trust::{Identity, SystemClock};
    use tempfile::TempDir;

    use super::*;
    use crate::embedded::Home;

    fn us() -> Identity {
        Identity { job: "j".parse().unwrap(), uid: 1, node: "n".parse().unwrap() }
    }

    fn bulletin() -> Arc<Bulletin> {
        Arc::new(Bulletin::new(us()).unwrap())
    }

    #[test]
    fn a_failing_read_or_a_missing_file_is_believed_only_after_the_grace() {
        let (scratch, hour) = (TempDir::new().unwrap(), Duration::from_secs(3600));
        let mut good = Ledger::default();
        good.revoke_job(1, "k".parse().unwrap(), hour, SystemTime::now()).unwrap();
        let mut reader = Reader {
            store: Store::new(&Home::open(&scratch.path().join("home")).unwrap()),
            bulletin: bulletin(),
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
            reader.bulletin.read().1.as_deref().cloned()
        };
        let failing: fn() -> _ = || Err(Error::Io("ledger".into(), io::ErrorKind::Other.into()));
        let (whole, kept) = (|| Ok(Some(good.to_bytes().unwrap())), Some(good.clone()));
        for (bad, outcome) in [(failing, None), (|| Ok(None), Some(Ledger::default()))] {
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
            bulletin: bulletin(),
            signal: Arc::default(),
            bell: Bell::new().unwrap(),
            thread: None,
        };
        for _ in 0..3 {
            follower.catch_up();
            assert_eq!(lock(&follower.signal.0).asked, 1);
        }
    }
}
