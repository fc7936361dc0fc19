//! A thread of the provider: starting it, waking it and ending it.

use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread;
use std::time::{Duration, Instant};

use authkey_io::{Waker, WorkerContext};

use crate::abi::{Errno, Result, lock};
use crate::report;

/// The pause after a failure, which keeps a lasting one from taking a whole core.
const BACK_OFF: Duration = Duration::from_millis(10);

/// How long `exit` waits for the threads to finish their turns.
const EXIT_PATIENCE: Duration = Duration::from_millis(500);

static EXITING: AtomicBool = AtomicBool::new(false);
static ALL: Mutex<Vec<Weak<Worker>>> = Mutex::new(Vec::new());

/// What to sleep on.
pub struct Rest {
    pub fds: Vec<RawFd>,
    pub until: Option<Instant>,
}

/// What a thread does.
pub trait Work: Send + 'static {
    /// Does what is due. With `None` the next turn follows at once.
    fn turn(&mut self) -> Result<Option<Rest>>;

    /// Follows the last turn. When the process is `exiting`, it must close nothing.
    fn finish(&mut self, _exiting: bool) {}
}

pub struct Worker {
    waker: Waker,
    ended: AtomicBool,
    thread: OnceLock<authkey_io::Worker>,
}

impl Worker {
    pub fn new() -> Result<Arc<Self>> {
        if EXITING.load(Ordering::Acquire) {
            return Err(Errno::BADSTATE);
        }
        Ok(Arc::new(Self {
            waker: Waker::new()?,
            ended: AtomicBool::new(false),
            thread: OnceLock::new(),
        }))
    }

    pub fn start(self: &Arc<Self>, name: &'static str, work: impl Work) -> Result<()> {
        let worker = self.clone();
        let run = move |context: &WorkerContext| worker.run(name, work, context);
        let thread = authkey_io::Worker::spawn_with(name, self.waker.clone(), run)?;
        self.thread.set(thread).map_err(|_| Errno::BADSTATE)?;
        let mut all = lock(&ALL);
        all.retain(|worker| worker.strong_count() > 0);
        all.push(Arc::downgrade(self));
        Ok(())
    }

    pub fn is_running(&self) -> bool {
        self.thread.get().is_some_and(authkey_io::Worker::is_running)
            && !EXITING.load(Ordering::Acquire)
    }

    /// Asks for another turn.
    pub fn ring(&self) {
        self.waker.wake();
    }

    /// Ends the thread, and waits for it.
    pub fn stop(&self) {
        if let Some(thread) = self.thread.get() {
            thread.stop();
        }
    }

    fn run(&self, name: &str, mut work: impl Work, context: &WorkerContext) {
        let should_stop = || context.is_stopping() || EXITING.load(Ordering::Acquire);
        report::never_block();
        while !should_stop() {
            self.waker.clear();
            match catch_unwind(AssertUnwindSafe(|| work.turn())).unwrap_or(Err(Errno::OTHER)) {
                // `stop` sets the flag before it rings, and this turn may have silenced the bell.
                Ok(Some(rest)) if !should_stop() => self.sleep(rest),
                Ok(_) => {}
                Err(errno) => {
                    report::trace(format_args!("a turn of the thread {name} failed: {errno:?}"));
                    thread::sleep(BACK_OFF);
                }
            }
        }
        let _ = catch_unwind(AssertUnwindSafe(|| work.finish(EXITING.load(Ordering::Acquire))));
        self.ended.store(true, Ordering::Release);
    }

    /// Whoever closes one of the descriptors meanwhile must ring too.
    fn sleep(&self, rest: Rest) {
        let fds = rest.fds.into_iter().chain([self.waker.as_fd().as_raw_fd()]);
        let mut fds: Vec<_> =
            fds.map(|fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 }).collect();
        let millis =
            |until: Instant| until.saturating_duration_since(Instant::now()).as_millis() as i32 + 1;
        // SAFETY: the pointer and length are a vector's.
        unsafe { libc::poll(fds.as_mut_ptr(), fds.len() as _, rest.until.map_or(-1, millis)) };
    }
}

/// Takes every thread of ours out of libfabric, which is about to tear down its providers.
///
/// Debian's libfabric links a library that calls `exit` from signal handlers, so this thread may
/// hold any lock, `malloc`'s included. Hence it waits only briefly, and joins and frees nothing.
pub fn stop_all() {
    EXITING.store(true, Ordering::Release);
    let Ok(all) = ALL.try_lock() else { return };
    let deadline = Instant::now() + EXIT_PATIENCE;
    for worker in all.iter().filter_map(Weak::upgrade).map(ManuallyDrop::new) {
        if let Some(thread) = worker.thread.get().filter(|thread| !thread.is_inherited()) {
            thread.request_stop();
            while !worker.ended.load(Ordering::Acquire) && Instant::now() < deadline {
                thread::sleep(Duration::from_micros(100));
            }
        }
    }
}
