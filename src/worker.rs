//! A thread of the provider: starting it, waking it and ending it.

use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{io, process, ptr};

use rustix::event::{EventfdFlags, eventfd};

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
    bell: OwnedFd,
    stopping: AtomicBool,
    ended: AtomicBool,
    thread: Mutex<Option<JoinHandle<()>>>,
    /// A forked child has all of this, but not the thread.
    process: u32,
}

impl Worker {
    pub fn new() -> Result<Arc<Self>> {
        if EXITING.load(Ordering::Acquire) {
            return Err(Errno::BADSTATE);
        }
        Ok(Arc::new(Self {
            bell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            stopping: AtomicBool::new(false),
            ended: AtomicBool::new(false),
            thread: Mutex::default(),
            process: process::id(),
        }))
    }

    pub fn start(self: &Arc<Self>, name: &'static str, work: impl Work) -> Result<()> {
        let worker = self.clone();
        *lock(&self.thread) = Some(spawn_without_signals(name, move || worker.run(name, work))?);
        let mut all = lock(&ALL);
        all.retain(|worker| worker.strong_count() > 0);
        all.push(Arc::downgrade(self));
        Ok(())
    }

    pub fn is_running(&self) -> bool {
        self.process == process::id() && !self.should_stop()
    }

    /// Asks for another turn.
    pub fn ring(&self) {
        // It fails only when the counter is full, and then the bell is ringing anyway.
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }

    /// Ends the thread, and waits for it.
    pub fn stop(&self) {
        if self.process != process::id() {
            return;
        }
        self.stopping.store(true, Ordering::Release);
        self.ring();
        if let Some(thread) = lock(&self.thread).take()
            && thread.thread().id() != thread::current().id()
        {
            let _ = thread.join();
        }
    }

    fn should_stop(&self) -> bool {
        self.stopping.load(Ordering::Acquire) || EXITING.load(Ordering::Acquire)
    }

    fn run(&self, name: &str, mut work: impl Work) {
        report::never_block();
        while !self.should_stop() {
            let _ = rustix::io::read(&self.bell, &mut [0; 8]);
            match catch_unwind(AssertUnwindSafe(|| work.turn())).unwrap_or(Err(Errno::OTHER)) {
                // `stop` sets the flag before it rings, and this turn may have silenced the bell.
                Ok(Some(rest)) if !self.should_stop() => self.sleep(rest),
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
        let fds = rest.fds.into_iter().chain([self.bell.as_raw_fd()]);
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
        if worker.process == process::id() {
            worker.ring();
            while !worker.ended.load(Ordering::Acquire) && Instant::now() < deadline {
                thread::sleep(Duration::from_micros(100));
            }
        }
    }
}

/// The application's signals are for its own threads.
pub fn spawn_without_signals(
    name: &str,
    body: impl FnOnce() + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled before it is read. A new thread inherits its maker's mask.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let thread = thread::Builder::new().name(name.to_owned()).spawn(body);
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
        thread
    }
}
