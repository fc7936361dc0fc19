//! Frees a thread that the tcp core has left waiting for a stranger.
//!
//! The core reads a request from a blocking socket, header first. A stranger who sends the header
//! alone would stop the door for as long as they liked, and with it every listener of the process.

use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::{Duration, Instant};
use std::{fs, thread};

use authkey_io::{Worker, WorkerContext};
use rustix::net::{AddressFamily, Shutdown, shutdown, sockopt};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

use crate::abi::Result;
use crate::report;

/// An honest caller sends its whole request in one segment, so the core never waits at all.
const PATIENCE: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
/// After one such stranger, the thread is looked at this often for this long. Otherwise each of a
/// thousand would cost the whole of `PATIENCE`.
const GLANCE: Duration = Duration::from_micros(20);
const VIGIL: Duration = Duration::from_millis(20);
const NEVER: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };

pub struct Watchdog {
    shared: Arc<Shared>,
    _worker: Worker,
}

struct Shared {
    timer: OwnedFd,
    /// The id of the thread being watched.
    watched: AtomicI32,
}

/// While this lives, the thread that made it is watched.
pub struct Watch(Arc<Shared>);

impl Watchdog {
    pub fn start() -> Result<Self> {
        let timer = timerfd_create(
            TimerfdClockId::Monotonic,
            TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK,
        )?;
        let shared = Arc::new(Shared { timer, watched: AtomicI32::new(0) });
        let theirs = shared.clone();
        Ok(Self {
            shared,
            _worker: Worker::spawn("authkey-watch", move |context| theirs.run(context))?,
        })
    }

    pub fn watch(&self) -> Watch {
        self.shared.set(rustix::thread::gettid().as_raw_nonzero().get(), PATIENCE);
        Watch(self.shared.clone())
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.0.set(0, NEVER);
    }
}

impl Shared {
    fn set(&self, watched: i32, period: Timespec) {
        self.watched.store(watched, Ordering::Release);
        // It fails only for a bad descriptor or period.
        let _ = timerfd_settime(
            &self.timer,
            TimerfdTimerFlags::empty(),
            &Itimerspec { it_interval: period, it_value: period },
        );
    }

    fn run(&self, context: &WorkerContext) {
        while !context.is_stopping() {
            context.wait(&[self.timer.as_fd()], None);
            if rustix::io::read(&self.timer, &mut [0; 8]).is_err() {
                continue;
            }
            let mut alert_until = Instant::now();
            loop {
                match self.watched.load(Ordering::Acquire) {
                    _ if context.is_stopping() => return,
                    thread if hang_up_for(thread).is_some() => alert_until = Instant::now() + VIGIL,
                    _ if Instant::now() >= alert_until => break,
                    _ => {}
                }
                thread::sleep(GLANCE);
            }
        }
    }
}

/// Shuts the TCP socket on which `thread` is asleep in `recv`, or gives `None` if it isn't.
fn hang_up_for(thread: i32) -> Option<()> {
    let fd = receiving_on(thread)?;
    // SAFETY: this gives a descriptor of our own, or fails; either way `fd` is undisturbed.
    let socket = unsafe {
        let copy = libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 0);
        (copy >= 0).then(|| OwnedFd::from_raw_fd(copy))
    }?;
    // The thread may have woken meanwhile, and the number may now be one of the application's.
    let target = |fd: RawFd| fs::read_link(format!("/proc/self/fd/{fd}")).ok();
    let is_same = receiving_on(thread) == Some(fd) && target(fd)? == target(socket.as_raw_fd())?;
    // Not the agent's socket, nor one that the thread was merely passing through.
    let is_ip =
        matches!(sockopt::socket_domain(&socket).ok()?, AddressFamily::INET | AddressFamily::INET6);
    let blocks = !rustix::fs::fcntl_getfl(&socket).ok()?.contains(rustix::fs::OFlags::NONBLOCK);
    if !(is_same && is_ip && blocks && rustix::io::ioctl_fionread(&socket) == Ok(0)) {
        return None;
    }
    report::trace("hung up on a caller that sent half a request");
    shutdown(&socket, Shutdown::Both).ok()
}

fn receiving_on(thread: i32) -> Option<RawFd> {
    let call = fs::read_to_string(format!("/proc/self/task/{thread}/syscall")).ok()?;
    let mut words = call.split(' ');
    words.next().filter(|number| number.parse() == Ok(libc::SYS_recvfrom))?;
    RawFd::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok()
}
