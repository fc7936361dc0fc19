//! Runs the job's command, passes signals on to it, and ends whatever it leaves behind.

use std::ffi::c_int;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, io, panic, thread};

use rustix::process::{self, Pid, Signal, WaitOptions, WaitStatus};
use signal_hook::consts::{SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::{WithOrigin, origin::Origin};
use signal_hook::low_level::siginfo::Cause;

const FORWARDED: [c_int; 7] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM];
/// How long leftover processes have between `SIGTERM` and `SIGKILL`.
const GRACE: Duration = Duration::from_secs(2);
/// How long a killed process may take to go. One that isn't ours to kill never does.
const LAST_WAIT: Duration = Duration::from_secs(5);

/// How the job ended, and so how this process should.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Status(u8),
    Signal(c_int),
}

impl Ending {
    /// The status that a shell would give. An interrupt ends this process here instead: a script
    /// stops only if its command died of one.
    pub fn follow(self) -> u8 {
        match self {
            Self::Status(status) => status,
            Self::Signal(signal) => {
                if signal == SIGINT {
                    let _ = signal_hook::low_level::emulate_default_handler(signal);
                }
                128 + signal as u8
            }
        }
    }
}

pub struct Supervisor {
    signals: SignalsInfo<WithOrigin>,
    /// Children that a shell left us by `exec`, such as the `tee` of `2> >(tee log)`, and those
    /// that serve the job.
    bystanders: Vec<Pid>,
}

impl Supervisor {
    /// From now on a signal no longer ends this process before it has cleaned up.
    pub fn new() -> io::Result<Self> {
        // Catching a signal that `nohup` ignores would restore its default action in the job.
        let ignored = ignored_signals();
        let caught = FORWARDED.into_iter().filter(|signal| ignored >> (signal - 1) & 1 == 0);
        Ok(Self { signals: SignalsInfo::new(caught.chain([SIGCHLD]))?, bystanders: children() })
    }

    /// Runs set-up `work` that may wait long, and abandons it if a signal comes.
    pub fn unless_signalled<T: Send + 'static>(
        &mut self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Ending> {
        let worker = thread::spawn(work);
        loop {
            let finished = worker.is_finished();
            if let Some(origin) = self.signals.pending().find(|origin| origin.signal != SIGCHLD) {
                return Err(Ending::Signal(origin.signal));
            }
            if finished {
                return Ok(worker.join().unwrap_or_else(|panic| panic::resume_unwind(panic)));
            }
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// Notes that a child is no part of the job.
    pub fn spare(&mut self, child: Pid) {
        self.bystanders.push(child);
    }

    /// Tells how the command ended. Its descendants may still be running.
    pub fn run(&mut self, command: &mut Command) -> io::Result<Ending> {
        // Orphans become our children, even those in sessions of their own.
        process::set_child_subreaper(Some(process::getpid()))?;
        let child = Pid::from_child(&command.spawn()?);
        let status = self.wait_for(child);
        Ok(match (status.terminating_signal(), status.exit_status()) {
            (Some(signal), _) => Ending::Signal(signal),
            (None, status) => Ending::Status(status.unwrap_or(1) as u8),
        })
    }

    fn wait_for(&mut self, child: Pid) -> WaitStatus {
        loop {
            if let Some((_, status)) =
                std::iter::from_fn(|| self.reap()).find(|(ended, _)| *ended == child)
            {
                return status;
            }
            // The child is not yet reaped, so its id is still its own.
            for signal in self.signals.wait().filter_map(|origin| to_forward(origin, child)) {
                let _ = process::kill_process(child, signal);
            }
        }
    }

    fn reap(&mut self) -> Option<(Pid, WaitStatus)> {
        let (ended, status) = process::wait(WaitOptions::NOHANG).ok()??;
        self.bystanders.retain(|bystander| *bystander != ended);
        Some((ended, status))
    }

    /// Ends the job's processes that are our children, and theirs as they become ours.
    pub fn end_descendants(&mut self) {
        let (start, mut asked) = (Instant::now(), Vec::new());
        loop {
            // Before reaping: a child that has just died has already left us its own.
            let left: Vec<_> =
                children().into_iter().filter(|child| !self.bystanders.contains(child)).collect();
            if left.is_empty() {
                return;
            }
            if start.elapsed() > GRACE + LAST_WAIT {
                return crate::say(format_args!("could not end the job's processes {left:?}"));
            }
            for child in left {
                if start.elapsed() >= GRACE {
                    let _ = process::kill_process(child, Signal::KILL);
                } else if !asked.contains(&child) {
                    asked.push(child);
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
    let us = process::getpid().as_raw_nonzero().to_string();
    let child = |entry: io::Result<fs::DirEntry>| {
        let pid = entry.ok()?.file_name().into_string().ok()?.parse().ok()?;
        (status_field(&format!("/proc/{pid}/status"), "PPid:")? == us)
            .then(|| Pid::from_raw(pid))?
    };
    fs::read_dir("/proc").into_iter().flatten().filter_map(child).collect()
}

/// A bit for each signal that this process was started ignoring, the lowest for signal 1.
fn ignored_signals() -> u64 {
    status_field("/proc/self/status", "SigIgn:")
        .and_then(|mask| u64::from_str_radix(&mask, 16).ok())
        .unwrap_or(0)
}

fn status_field(path: &str, name: &str) -> Option<String> {
    // A process's name need not be UTF-8, but the kernel escapes any newline in it.
    let status = fs::read(path).ok()?;
    String::from_utf8_lossy(&status)
        .lines()
        .find_map(|line| Some(line.strip_prefix(name)?.trim().to_owned()))
}
