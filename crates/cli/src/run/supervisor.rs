//! Runs the job's command, passes signals on to it, and ends whatever it leaves behind.

use std::ffi::c_int;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use rustix::io::Errno;
use rustix::process::{self, Pid, Resource, Rlimit, Signal, WaitOptions, WaitStatus};
use signal_hook::consts::{SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::{WithOrigin, origin::Origin};
use signal_hook::low_level::siginfo::Cause;

const FORWARDED: [c_int; 7] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM];
/// How long leftover processes have between `SIGTERM` and `SIGKILL`.
const GRACE: Duration = Duration::from_secs(2);
/// How long a killed process may take to go. One that isn't ours to kill never does.
const LAST_WAIT: Duration = Duration::from_secs(5);

pub struct Supervisor(SignalsInfo<WithOrigin>);

impl Supervisor {
    /// From now on a signal no longer ends this process before it has cleaned up.
    pub fn new() -> io::Result<Self> {
        // Catching a signal that `nohup` ignores would restore its default action in the job.
        let ignored = ignored_signals();
        let caught = FORWARDED.into_iter().filter(|signal| ignored >> (signal - 1) & 1 == 0);
        SignalsInfo::new(caught.chain([SIGCHLD])).map(Self)
    }

    /// Gives the command's exit status, as a shell would, once all its descendants are gone.
    pub fn run(&mut self, command: &mut Command) -> io::Result<u8> {
        if let Some(early) = self.0.pending().find(|origin| origin.signal != SIGCHLD) {
            return Ok(128 + early.signal as u8);
        }
        // Orphans become our children, even those in sessions of their own.
        process::set_child_subreaper(Some(process::getpid()))?;
        let child = Pid::from_child(&command.spawn()?);
        // The agent takes a descriptor for each rank. The job keeps the limit that it was given.
        let maximum = process::getrlimit(Resource::Nofile).maximum;
        let _ = process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });

        let status = self.wait_for(child);
        end_descendants();
        let status = status?;
        Ok(status
            .terminating_signal()
            .map(|signal| 128 + signal)
            .or(status.exit_status())
            .unwrap_or(1) as u8)
    }

    fn wait_for(&mut self, child: Pid) -> io::Result<WaitStatus> {
        loop {
            while let Some((ended, status)) = process::wait(WaitOptions::NOHANG)? {
                if ended == child {
                    return Ok(status);
                }
            }
            // The child is not yet reaped, so its id is still its own.
            for signal in self.0.wait().filter_map(to_forward) {
                let _ = process::kill_process(child, signal);
            }
        }
    }
}

/// The terminal sends its keys' signals to the job itself, and `mpirun` takes a second interrupt as
/// an order to skip its own cleaning up.
fn to_forward(origin: Origin) -> Option<Signal> {
    let from_terminal = origin.cause == Cause::Kernel && matches!(origin.signal, SIGINT | SIGQUIT);
    Signal::from_named_raw(origin.signal).filter(|_| origin.signal != SIGCHLD && !from_terminal)
}

/// Ends our children, and theirs as they become ours.
fn end_descendants() {
    let (start, mut asked) = (Instant::now(), Vec::new());
    while start.elapsed() < GRACE + LAST_WAIT {
        match process::wait(WaitOptions::NOHANG) {
            Ok(Some(_)) | Err(Errno::INTR) => continue,
            Ok(None) => {}
            Err(_) => return,
        }
        for child in children() {
            if start.elapsed() >= GRACE {
                let _ = process::kill_process(child, Signal::KILL);
            } else if !asked.contains(&child) {
                asked.push(child);
                let _ = process::kill_process(child, Signal::TERM);
            }
        }
        thread::sleep(Duration::from_millis(10));
    }
    crate::say(format_args!("could not end the job's processes {:?}", children()));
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
