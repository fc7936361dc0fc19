//! The door's thread: starting it, waking it and ending it.

use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::fd::{AsRawFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{io, process, ptr};

use rustix::event::{EventfdFlags, eventfd};

use super::dialling::Task;
use super::hall::{Hall, Rest};
use super::{ErrandId, Manner};
use crate::abi::{Errno, Result, lock, lower};
use crate::credentials::Credentials;
use crate::report;

/// The pause after a failure, which keeps a lasting one from taking a whole core.
const BACK_OFF: Duration = Duration::from_millis(10);

/// How long `exit` waits for the doors to finish their turns.
const EXIT_PATIENCE: Duration = Duration::from_millis(500);

static EXITING: AtomicBool = AtomicBool::new(false);
static ALL: Mutex<Vec<Weak<Shared>>> = Mutex::new(Vec::new());

/// What the application's threads ask for without waiting.
pub enum Order {
    Knock(Box<Task>),
    GiveUp(ErrandId),
}

pub struct Shared {
    /// Held while the thread works, and free while it sleeps. Empty once it has ended.
    hall: Mutex<Option<Hall>>,
    /// Held while waiting for `hall`, so that a busy thread can't take it straight back.
    turnstile: Mutex<()>,
    orders: Mutex<Vec<Order>>,
    bell: OwnedFd,
    stopping: AtomicBool,
    ended: AtomicBool,
    thread: Mutex<Option<JoinHandle<()>>>,
    /// A forked child has all of this, but not the thread.
    process: u32,
}

impl Shared {
    pub fn start(fabric: &Arc<lower::Fabric>, manner: Manner) -> Result<Arc<Self>> {
        if EXITING.load(Ordering::Acquire) {
            return Err(Errno::BADSTATE);
        }
        let shared = Arc::new(Self {
            hall: Mutex::new(Some(Hall::new(fabric, manner, Credentials::get()?)?)),
            turnstile: Mutex::default(),
            orders: Mutex::default(),
            bell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            stopping: AtomicBool::new(false),
            ended: AtomicBool::new(false),
            thread: Mutex::default(),
            process: process::id(),
        });
        let theirs = shared.clone();
        *lock(&shared.thread) = Some(spawn_without_signals("authkey", move || theirs.run())?);
        let mut all = lock(&ALL);
        all.retain(|door| door.strong_count() > 0);
        all.push(Arc::downgrade(&shared));
        Ok(shared)
    }

    pub fn is_running(&self) -> bool {
        self.process == process::id() && !self.should_stop()
    }

    pub fn order(&self, order: Order) {
        if self.is_running() {
            lock(&self.orders).push(order);
            self.ring();
        }
    }

    /// Changes the hall between two of the thread's turns.
    pub fn with_hall<T>(&self, change: impl FnOnce(&mut Hall) -> T) -> Result<T> {
        if !self.is_running() {
            return Err(Errno::BADSTATE);
        }
        let result = change(self.hall().as_mut().ok_or(Errno::BADSTATE)?);
        self.ring();
        Ok(result)
    }

    /// Ends the thread, which closes the quarantine.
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

    fn hall(&self) -> MutexGuard<'_, Option<Hall>> {
        let _next_in_line = lock(&self.turnstile);
        lock(&self.hall)
    }

    fn should_stop(&self) -> bool {
        self.stopping.load(Ordering::Acquire) || EXITING.load(Ordering::Acquire)
    }

    fn ring(&self) {
        // It fails only when the counter is full, and then the bell is ringing anyway.
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }

    fn run(&self) {
        while !self.should_stop() {
            let _ = rustix::io::read(&self.bell, &mut [0; 8]);
            match catch_unwind(AssertUnwindSafe(|| self.turn())).unwrap_or(Err(Errno::OTHER)) {
                // `stop` sets the flag before it rings, and this turn may have silenced the bell.
                Ok(Some(rest)) if !self.should_stop() => self.sleep(rest),
                Ok(_) => {}
                Err(errno) => {
                    report::trace(format_args!("the door's turn failed: {errno:?}"));
                    thread::sleep(BACK_OFF);
                }
            }
        }
        let _ = catch_unwind(AssertUnwindSafe(|| {
            let mut hall = self.hall();
            hall.iter().for_each(Hall::flush_audit);
            if !EXITING.load(Ordering::Acquire) {
                *hall = None;
            }
        }));
        self.ended.store(true, Ordering::Release);
    }

    fn turn(&self) -> Result<Option<Rest>> {
        let orders = std::mem::take(&mut *lock(&self.orders));
        self.hall().as_mut().ok_or(Errno::BADSTATE)?.turn(orders)
    }

    /// A listener may close one of the descriptors meanwhile, but then the bell rings too.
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

/// Takes every door's thread out of libfabric, which is about to tear down its providers.
///
/// Debian's libfabric links a library that calls `exit` from signal handlers, so this thread may
/// hold any lock, `malloc`'s included. Hence it waits only briefly, and joins and frees nothing.
pub fn stop_all() {
    EXITING.store(true, Ordering::Release);
    let Ok(all) = ALL.try_lock() else { return };
    let deadline = Instant::now() + EXIT_PATIENCE;
    for door in all.iter().filter_map(Weak::upgrade).map(ManuallyDrop::new) {
        if door.process == process::id() {
            door.ring();
            while !door.ended.load(Ordering::Acquire) && Instant::now() < deadline {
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
