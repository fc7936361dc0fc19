//! Frees a thread that the core has left waiting for the rest of a stranger's request.
//!
//! A stranger who sends only a request's header could otherwise stop the handshake thread for ever,
//! and with it every listener of the process. See `Quirks::blocks_on_partial_request`.

use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::{Duration, Instant};
use std::{fs, thread};

use authkey_io::{Worker, WorkerContext};
use libfabric::Result;
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::net::{AddressFamily, Shutdown, shutdown, sockopt};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

use super::reserve::Reserve;
use crate::thread::spawn_failed;
use crate::{log, sockets};

/// An honest caller sends its whole request in one segment, so the core never waits this long.
const STALL_TIMEOUT: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
/// After one stall, the thread is checked this often for `FAST_CHECK_PERIOD`. Otherwise each of a
/// thousand strangers would cost the whole of `STALL_TIMEOUT`.
const FAST_CHECK_INTERVAL: Duration = Duration::from_micros(20);
const FAST_CHECK_PERIOD: Duration = Duration::from_millis(20);

pub struct Watchdog {
    shared: Arc<Shared>,
    _worker: Worker,
}

struct Shared {
    timer: OwnedFd,
    /// The id of the thread that is being watched, or zero.
    thread: AtomicI32,
}

/// While this lives, the thread that made it is watched.
pub struct Watched(Arc<Shared>);

impl Watchdog {
    pub fn start() -> Result<Self> {
        let timer = timerfd_create(
            TimerfdClockId::Monotonic,
            TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK,
        )?;
        let shared = Arc::new(Shared { timer, thread: AtomicI32::new(0) });
        let theirs = shared.clone();
        let reserve = Reserve::new();
        Ok(Self {
            shared,
            _worker: Worker::spawn("authkey-watch", move |context| theirs.run(context, reserve))
                .map_err(spawn_failed)?,
        })
    }

    pub fn watch(&self) -> Watched {
        self.shared.set(rustix::thread::gettid().as_raw_nonzero().get(), STALL_TIMEOUT);
        Watched(self.shared.clone())
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        self.0.set(0, Timespec::default());
    }
}

impl Shared {
    /// A period of zero stops the timer.
    fn set(&self, thread: i32, period: Timespec) {
        self.thread.store(thread, Ordering::Release);
        let setting = Itimerspec { it_interval: period, it_value: period };
        // This fails only for a bad descriptor or period.
        let _ = timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting);
    }

    /// A stranger may have taken the process's last descriptor, and [`unblock`] needs two.
    fn run(&self, context: &WorkerContext, mut reserve: Reserve<2>) {
        while !context.is_stopping() {
            context.wait(&[self.timer.as_fd()], None);
            let _ = rustix::io::read(&self.timer, &mut [0; 8]);
            let mut check_until = Instant::now();
            while !context.is_stopping() {
                if reserve.lend(|| unblock(self.thread.load(Ordering::Acquire))).is_some() {
                    check_until = Instant::now() + FAST_CHECK_PERIOD;
                } else if Instant::now() >= check_until {
                    break;
                }
                thread::sleep(FAST_CHECK_INTERVAL);
            }
        }
    }
}

/// Shuts down the TCP socket on which `thread` is asleep in `recv`, or gives `None` if it isn't.
fn unblock(thread: i32) -> Option<()> {
    let fd = receiving_on(thread)?;
    let socket = sockets::duplicate(fd)?;
    // The thread may have woken meanwhile, and the number may now be one of the application's.
    let target = |fd: RawFd| fs::read_link(format!("/proc/self/fd/{fd}")).ok();
    let is_same = receiving_on(thread) == Some(fd) && target(fd)? == target(socket.as_raw_fd())?;
    // These checks spare the agent's socket, and one that the thread is only passing through.
    let is_ip =
        matches!(sockopt::socket_domain(&socket).ok()?, AddressFamily::INET | AddressFamily::INET6);
    let blocks = !fcntl_getfl(&socket).ok()?.contains(OFlags::NONBLOCK);
    if !(is_same && is_ip && blocks && rustix::io::ioctl_fionread(&socket) == Ok(0)) {
        return None;
    }
    log::debug("hung up on a caller that sent half a request");
    shutdown(&socket, Shutdown::Both).ok()
}

fn receiving_on(thread: i32) -> Option<RawFd> {
    let call = fs::read_to_string(format!("/proc/self/task/{thread}/syscall")).ok()?;
    let mut words = call.split(' ');
    words.next().filter(|number| number.parse() == Ok(libc::SYS_recvfrom))?;
    RawFd::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok()
}
