//! Runs the provider's event loops, and takes them out of libfabric when the process exits.

use std::mem::ManuallyDrop;
use std::os::fd::{BorrowedFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};
use std::{io, thread};

use authkey_io::{Worker, WorkerContext, lock};
use libfabric::{Errno, Result};

use crate::log;

/// The pause after a failure, which keeps a lasting one from taking a whole core.
const FAILURE_BACKOFF: Duration = Duration::from_millis(10);
/// How long `exit` waits for the threads to finish what they are doing.
const EXIT_TIMEOUT: Duration = Duration::from_millis(500);

static IS_EXITING: AtomicBool = AtomicBool::new(false);
static ALL: Mutex<Vec<Weak<Thread>>> = Mutex::new(Vec::new());

/// What to sleep on. Whoever closes one of the descriptors meanwhile must wake the thread.
pub struct WaitFor {
    pub fds: Vec<RawFd>,
    pub deadline: Option<Instant>,
}

/// What a thread does.
pub trait Task: Send + 'static {
    /// Does what is due. After `None` it is polled again at once.
    fn poll(&mut self) -> Result<Option<WaitFor>>;

    /// Follows the last poll. When the process `is_exiting`, it must close nothing.
    fn finish(&mut self, _is_exiting: bool) {}
}

pub struct Thread {
    pub worker: Worker,
    has_finished: Arc<AtomicBool>,
}

impl Thread {
    pub fn spawn(name: &'static str, task: impl Task) -> Result<Arc<Self>> {
        if IS_EXITING.load(Ordering::Acquire) {
            return Err(Errno::BADSTATE);
        }
        let has_finished = Arc::new(AtomicBool::new(false));
        let flag = has_finished.clone();
        let worker = Worker::spawn(name, move |context| {
            let mut task = task;
            run(name, context, &mut task);
            flag.store(true, Ordering::Release);
        })
        .map_err(spawn_failed)?;
        let thread = Arc::new(Self { worker, has_finished });
        let mut all = lock(&ALL);
        all.retain(|thread| thread.strong_count() > 0);
        all.push(Arc::downgrade(&thread));
        Ok(thread)
    }
}

/// `pthread_create` reports a lack of threads or memory as `EAGAIN`, which callers retry for ever.
pub fn spawn_failed(error: io::Error) -> Errno {
    if error.kind() != io::ErrorKind::WouldBlock {
        return error.into();
    }
    log::error(
        Errno::NOMEM,
        "this process can't start a thread; raise its limit with `ulimit -u`, or give it more memory",
    )
}

fn run(name: &str, context: &WorkerContext, task: &mut impl Task) {
    log::never_block();
    let is_exiting = || IS_EXITING.load(Ordering::Acquire);
    while !context.is_stopping() && !is_exiting() {
        match catch_unwind(AssertUnwindSafe(|| task.poll())).unwrap_or(Err(Errno::OTHER)) {
            Ok(Some(WaitFor { fds, deadline })) => {
                #[expect(
                    unsafe_code,
                    reason = "the thread holds no lock on the owners as it sleeps"
                )]
                // SAFETY: polling disturbs no descriptor, and returns at once on one that is closed.
                let fds: Vec<_> =
                    fds.iter().map(|fd| unsafe { BorrowedFd::borrow_raw(*fd) }).collect();
                context.wait_until(&fds, deadline);
            }
            Ok(None) => {}
            Err(errno) => {
                log::debug(format_args!("the thread {name} failed, and tries again: {errno:?}"));
                thread::sleep(FAILURE_BACKOFF);
            }
        }
    }
    let _ = catch_unwind(AssertUnwindSafe(|| task.finish(is_exiting())));
}

/// Takes every thread of ours out of libfabric, which is about to tear down its providers.
///
/// Debian's libfabric links a library that calls `exit` from signal handlers, so this thread may
/// hold any lock, even `malloc`'s. It therefore waits only briefly, and joins and frees nothing.
pub fn stop_all() {
    IS_EXITING.store(true, Ordering::Release);
    let Ok(all) = ALL.try_lock() else { return };
    let deadline = Instant::now() + EXIT_TIMEOUT;
    for ours in all.iter().filter_map(Weak::upgrade).map(ManuallyDrop::new) {
        if ours.worker.is_running() {
            ours.worker.request_stop();
            while !ours.has_finished.load(Ordering::Acquire) && Instant::now() < deadline {
                thread::sleep(Duration::from_micros(100));
            }
        }
    }
}
