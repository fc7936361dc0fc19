//! Background threads, and how to wake and stop them.
//!
//! These also run inside other people's processes. So they take none of the application's signals,
//! and a forked child, which has the handles but not the threads, leaves them alone.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{io, mem, process};

use nix::sys::signal::{SigSet, SigmaskHow};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use crate::lock;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wakeup {
    /// One of the other descriptors is ready. A wake-up may have come too.
    Ready,
    Woken,
    /// The time ran out, or a signal came.
    TimedOut,
}

/// Ends a thread's current or next wait. Its descriptor is readable from then until it is cleared.
#[derive(Clone, Debug)]
pub struct Waker {
    eventfd: Arc<OwnedFd>,
    process: u32,
}

impl Waker {
    pub fn new() -> io::Result<Self> {
        let eventfd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self { eventfd: eventfd.into(), process: process::id() })
    }

    /// Wakes the waiting thread. It never blocks or allocates, and does nothing in a forked child.
    pub fn wake(&self) {
        if !self.is_inherited() {
            // This fails only when the counter is full, and then the descriptor is readable already.
            let _ = rustix::io::write(self, &1u64.to_ne_bytes());
        }
    }

    /// Forgets the wake-ups so far, and gives whether there were any. The caller must then look at
    /// whatever they were about.
    pub fn clear(&self) -> bool {
        rustix::io::read(self, &mut [0; 8]).is_ok()
    }

    /// Waits for a wake-up, for one of `fds` to be readable, or for `timeout`, and then clears.
    pub fn wait(&self, fds: &[BorrowedFd<'_>], timeout: Option<Duration>) -> Wakeup {
        let mut sources = vec![PollFd::new(self, PollFlags::IN)];
        sources.extend(fds.iter().map(|fd| PollFd::new(fd, PollFlags::IN)));
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let _ = poll(&mut sources, timeout.as_ref());
        let was_woken = self.clear();
        if sources[1..].iter().any(|source| !source.revents().is_empty()) {
            Wakeup::Ready
        } else if was_woken {
            Wakeup::Woken
        } else {
            Wakeup::TimedOut
        }
    }

    fn is_inherited(&self) -> bool {
        self.process != process::id()
    }
}

impl AsFd for Waker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.eventfd.as_fd()
    }
}

/// What a [`Worker`]'s thread knows of its owner.
#[derive(Clone, Debug)]
pub struct WorkerContext {
    waker: Waker,
    stopping: Arc<AtomicBool>,
}

impl WorkerContext {
    /// Whether the thread should return. It must check this after each wait.
    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Acquire)
    }

    pub fn waker(&self) -> &Waker {
        &self.waker
    }

    /// As [`Waker::wait`], but it returns at once if the thread should stop.
    pub fn wait(&self, fds: &[BorrowedFd<'_>], timeout: Option<Duration>) -> Wakeup {
        if self.is_stopping() { Wakeup::Woken } else { self.waker.wait(fds, timeout) }
    }

    pub fn wait_until(&self, fds: &[BorrowedFd<'_>], deadline: Option<Instant>) -> Wakeup {
        self.wait(fds, deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())))
    }

    /// Sleeps for all of `duration`, through any wake-up, unless the thread should stop.
    pub fn sleep(&self, duration: Duration) {
        let deadline = Instant::now() + duration;
        while !self.is_stopping() && Instant::now() < deadline {
            self.wait_until(&[], Some(deadline));
        }
    }
}

/// A thread with all signals blocked. Dropping the handle stops the thread and joins it.
#[derive(Debug)]
pub struct Worker {
    context: WorkerContext,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Worker {
    pub fn spawn(
        name: &str,
        body: impl FnOnce(&WorkerContext) + Send + 'static,
    ) -> io::Result<Self> {
        Self::spawn_with(name, Waker::new()?, body)
    }

    /// Spawns the thread with a waker that others already hold.
    pub fn spawn_with(
        name: &str,
        waker: Waker,
        body: impl FnOnce(&WorkerContext) + Send + 'static,
    ) -> io::Result<Self> {
        let context = WorkerContext { waker, stopping: Arc::default() };
        let thread_context = context.clone();
        // A thread inherits its creator's mask, so there is no moment at which it could take a signal.
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        let thread = thread::Builder::new().name(name.into()).spawn(move || body(&thread_context));
        mask.thread_set_mask()?;
        Ok(Self { context, thread: Some(thread?).into() })
    }

    /// Ends the thread's current or next wait.
    pub fn wake(&self) {
        self.context.waker.wake();
    }

    /// Whether the thread belongs to this process, and has not been told to stop.
    pub fn is_running(&self) -> bool {
        !self.is_inherited() && !self.context.is_stopping()
    }

    /// Whether this process is a forked child of the one that has the thread.
    fn is_inherited(&self) -> bool {
        self.context.waker.is_inherited()
    }

    /// Tells the thread to stop, without waiting, locking or allocating.
    pub fn request_stop(&self) {
        self.context.stopping.store(true, Ordering::Release);
        self.wake();
    }

    /// Tells the thread to stop, and waits for it unless the caller is that thread or a forked child.
    pub fn stop(&self) {
        if self.is_inherited() {
            return;
        }
        self.request_stop();
        let thread = lock(&self.thread).take();
        if let Some(thread) = thread
            && thread.thread().id() != thread::current().id()
        {
            // A panic has been reported by the thread itself.
            let _ = thread.join();
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.stop();
        // Only a forked child still has the handle. Dropping it would detach a thread that isn't there.
        mem::forget(self.thread.get_mut().unwrap_or_else(PoisonError::into_inner).take());
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use nix::sys::signal::Signal;

    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(30);

    #[test]
    fn a_worker_blocks_signals_wakes_and_is_joined() {
        let blocks = || SigSet::thread_get_mask().unwrap().contains(Signal::SIGTERM);
        let (sender, turns) = mpsc::channel();
        let worker = Worker::spawn("test", move |context| {
            while !context.is_stopping() {
                sender.send(blocks()).unwrap();
                context.wait(&[], None);
            }
        })
        .unwrap();
        assert!(turns.recv_timeout(TIMEOUT).unwrap() && !blocks());
        worker.wake();
        turns.recv_timeout(TIMEOUT).unwrap();
        drop(worker);
        assert_eq!(turns.try_recv(), Err(mpsc::TryRecvError::Disconnected));
    }

    #[test]
    fn another_process_neither_wakes_nor_stops_the_thread() {
        let (sender, woken) = mpsc::channel();
        let (start, started) = mpsc::channel();
        let mut worker = Worker::spawn("test", move |context| {
            // The thread must not clear a wake-up before the test has looked for one.
            started.recv().unwrap();
            context.wait(&[], None);
            sender.send(context.is_stopping()).unwrap();
        })
        .unwrap();
        let waker = worker.context.waker.clone();
        worker.context.waker.process += 1;
        assert!(!worker.is_running());
        worker.wake();
        drop(worker);
        assert!(!waker.clear(), "the thread was woken");
        start.send(()).unwrap();
        waker.wake();
        assert_eq!(woken.recv_timeout(TIMEOUT), Ok(false));
    }
}
