//! Runs the job's command, passes signals on to it, and ends whatever it leaves behind.

use std::ffi::c_int;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fmt, io, panic, thread};

use authkey_observer::procfs;
use rustix::process::{self, Pid, Signal, WaitOptions, WaitStatus};
use signal_hook::consts::{SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::{WithOrigin, origin::Origin};
use signal_hook::low_level::siginfo::Cause;

use crate::output::say;

const FORWARDED: [c_int; 7] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM];
/// How long leftover processes have between `SIGTERM` and `SIGKILL`.
const TERM_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a killed process may take to go. One that isn't ours to kill never does.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);

/// How the job ended, and so how this process should. As an error it ends the run early, with no
/// further message.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exit {
    Status(u8),
    Signal(c_int),
}

impl Exit {
    /// The status that a shell would give. An interrupt ends this process here instead: a script
    /// stops only if its command died of one.
    pub fn into_status(self) -> u8 {
        if self == Self::Signal(SIGINT) {
            let _ = signal_hook::low_level::emulate_default_handler(SIGINT);
        }
        match self {
            Self::Status(status) => status,
            Self::Signal(signal) => 128 + signal as u8,
        }
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the job ended with {self:?}")
    }
}

impl std::error::Error for Exit {}

pub struct Supervisor {
    signals: SignalsInfo<WithOrigin>,
    /// Children that a shell left us by `exec`, such as the `tee` of `2> >(tee log)`, and those
    /// that serve the job.
    unrelated: Vec<Pid>,
}

impl Supervisor {
    /// From now on a signal no longer ends this process before it has cleaned up.
    pub fn new() -> io::Result<Self> {
        // Catching a signal that `nohup` ignores would restore its default action in the job.
        let ignored = ignored_signals();
        let caught = FORWARDED.into_iter().filter(|signal| ignored >> (signal - 1) & 1 == 0);
        Ok(Self { signals: SignalsInfo::new(caught.chain([SIGCHLD]))?, unrelated: children() })
    }

    /// Runs set-up `work` that may wait long, and abandons it if a signal comes.
    pub fn unless_signalled<T: Send + 'static>(
        &mut self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Exit> {
        let worker = thread::spawn(work);
        loop {
            let finished = worker.is_finished();
            if let Some(origin) = self.signals.pending().find(|origin| origin.signal != SIGCHLD) {
                return Err(Exit::Signal(origin.signal));
            }
            if finished {
                return Ok(worker.join().unwrap_or_else(|panic| panic::resume_unwind(panic)));
            }
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// Notes that a child is no part of the job.
    pub fn exclude(&mut self, child: Pid) {
        self.unrelated.push(child);
    }

    /// Tells how the command ended. Its descendants may still be running.
    pub fn run(&mut self, command: &mut Command) -> io::Result<Exit> {
        // Orphans become our children, even those in sessions of their own.
        process::set_child_subreaper(Some(process::getpid()))?;
        let child = Pid::from_child(&command.spawn()?);
        let status = self.wait_for(child);
        Ok(match (status.terminating_signal(), status.exit_status()) {
            (Some(signal), _) => Exit::Signal(signal),
            (None, status) => Exit::Status(status.unwrap_or(1) as u8),
        })
    }

    fn wait_for(&mut self, child: Pid) -> WaitStatus {
        loop {
            while let Some((ended, status)) = self.reap() {
                if ended == child {
                    return status;
                }
            }
            // The child is not yet reaped, so its id is still its own.
            for signal in self.signals.wait().filter_map(|origin| to_forward(origin, child)) {
                let _ = process::kill_process(child, signal);
            }
        }
    }

    fn reap(&mut self) -> Option<(Pid, WaitStatus)> {
        let (ended, status) = process::wait(WaitOptions::NOHANG).ok()??;
        self.unrelated.retain(|pid| *pid != ended);
        Some((ended, status))
    }

    /// Ends the job's processes that are our children, and theirs as they become ours.
    pub fn end_descendants(&mut self) {
        let start = Instant::now();
        let mut signalled = Vec::new();
        loop {
            // This comes before reaping, as a child that has just died has already left us its own.
            let mut remaining = children();
            remaining.retain(|child| !self.unrelated.contains(child));
            if remaining.is_empty() {
                return;
            }
            if start.elapsed() > TERM_TIMEOUT + KILL_TIMEOUT {
                return say!("could not end the job's processes {remaining:?}");
            }
            for child in remaining {
                if start.elapsed() >= TERM_TIMEOUT {
                    let _ = process::kill_process(child, Signal::KILL);
                } else if !signalled.contains(&child) {
                    signalled.push(child);
                    let _ = process::kill_process(child, Signal::TERM);
                }
            }
            thread::sleep(Duration::from_millis(10));
            while self.reap().is_some() {}
        }
    }
}

/// The terminal's keys signal our whole process group, and `mpirun` takes a second interrupt as an
/// order to skip its own cleaning up.
fn to_forward(origin: Origin, child: Pid) -> Option<Signal> {
    let has_it_already = origin.cause == Cause::Kernel
        && matches!(origin.signal, SIGINT | SIGQUIT)
        && process::getpgid(Some(child)) == Ok(process::getpgrp());
    Signal::from_named_raw(origin.signal).filter(|_| origin.signal != SIGCHLD && !has_it_already)
}

fn children() -> Vec<Pid> {
    procfs::children().filter_map(|pid| Pid::from_raw(pid.cast_signed())).collect()
}

/// A bit for each signal that this process was started ignoring, the lowest for signal 1.
fn ignored_signals() -> u64 {
    let mask = procfs::status(procfs::own_pid(), "SigIgn:").unwrap_or_default();
    u64::from_str_radix(&mask, 16).unwrap_or(0)
}
