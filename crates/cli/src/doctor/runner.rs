//! Runs checks with a time limit. A late program is killed, and a late thread is left behind.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{io, thread};

use authkey_process::{KILL_TIMEOUT, Limits, Outcome};
use rustix::process::{Resource, Rlimit, setrlimit};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::low_level::signal_name;

use super::finding::Finding;

const SIGNAL_CHECK_INTERVAL: Duration = Duration::from_millis(5);
/// How long a thread has to kill its program and clean up.
const CLEANUP_TIMEOUT: Duration = KILL_TIMEOUT.saturating_mul(3);
/// The limit for each stream. `ompi_info --all` prints about 600 KB.
const MAX_OUTPUT: u64 = 8 << 20;

#[derive(Clone)]
pub struct Runner {
    timeout: Duration,
    signal: Arc<AtomicUsize>,
}

#[derive(Default)]
pub struct Output {
    /// How the program failed, as the end of a sentence: "crashed with SIGSEGV".
    pub failure: Option<String>,
    /// Whether it ended by itself with an exit status, zero or not.
    pub has_exited: bool,
    pub stdout: String,
    pub stderr: String,
}

/// A check that runs in a thread.
pub struct PendingCheck<T> {
    name: &'static str,
    result: io::Result<Receiver<T>>,
    started: Instant,
    runner: Runner,
}

impl Runner {
    /// From now on a signal only ends the probes early, so that they can clean up.
    pub fn new(timeout: Duration) -> io::Result<Self> {
        // A probe that crashes must leave no core file.
        setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
        let signal = Arc::<AtomicUsize>::default();
        for number in [SIGHUP, SIGINT, SIGTERM] {
            signal_hook::flag::register_usize(number, signal.clone(), number as usize)?;
        }
        Ok(Self { timeout, signal })
    }

    pub fn signal(&self) -> Option<u8> {
        Some(self.signal.load(Ordering::Relaxed) as u8).filter(|number| *number != 0)
    }

    /// Starts a check that runs at most `probes` probes, one after another.
    pub fn start<T: Send + 'static>(
        &self,
        name: &'static str,
        probes: u32,
        check: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> PendingCheck<T> {
        let (sender, receiver) = mpsc::channel();
        let runner = self.clone();
        let thread = thread::Builder::new().spawn(move || drop(sender.send(check(&runner))));
        let runner = Self { timeout: self.timeout * probes, ..self.clone() };
        PendingCheck { name, result: thread.map(|_| receiver), started: Instant::now(), runner }
    }

    /// Runs `command`, and then kills whatever is left of its process group.
    pub fn run(&self, command: &mut Command) -> Output {
        // The PSM libraries, which libfabric may link, write a file when their process crashes.
        command.env("IPATH_NO_BACKTRACE", "1").env("HFI_NO_BACKTRACE", "1");
        // The checks read the child's messages, which a log level would hide or add to.
        command.env_remove("AUTHKEY_LOG");
        let limits = Limits { total: self.timeout, idle: None, output: MAX_OUTPUT };
        let output = match authkey_process::run(command, b"", limits, || self.signal().is_some()) {
            Ok(output) => output,
            Err(why) => return Output { failure: Some(not_run(why)), ..Output::default() },
        };
        let failure = match output.outcome {
            Outcome::Exited(status) if status.success() => None,
            Outcome::Exited(status) => Some(match status.signal() {
                Some(signal) => {
                    format!("crashed with {}", signal_name(signal).unwrap_or("a signal"))
                }
                None => format!("exited with {}", status.code().unwrap_or_default()),
            }),
            Outcome::TimedOut => Some(self.timed_out()),
            Outcome::TooMuchOutput => Some(format!("printed more than {} MiB", MAX_OUTPUT >> 20)),
        };
        let has_exited =
            matches!(output.outcome, Outcome::Exited(status) if status.code().is_some());
        Output { failure, has_exited, stdout: output.stdout, stderr: output.stderr }
    }

    fn timed_out(&self) -> String {
        format!("gave no answer in {}", humantime::format_duration(self.timeout))
    }
}

impl<T> PendingCheck<T> {
    /// The error is the finding for a check that didn't finish.
    pub fn wait(self) -> Result<T, Finding> {
        let fix = "look for a stopped process or a stalled file system; on a slow host, raise \
                   --time-limit";
        let unfinished = |why| Finding::problem(self.name, format!("the check {why}"), fix);
        let result = self.result.map_err(|why| unfinished(not_run(why)))?;
        // A program that the check runs times out first, since its finding says more.
        let mut deadline = self.started + self.runner.timeout + CLEANUP_TIMEOUT;
        loop {
            if self.runner.signal().is_some() {
                deadline = deadline.min(Instant::now() + CLEANUP_TIMEOUT);
            }
            match result.recv_timeout(SIGNAL_CHECK_INTERVAL) {
                Ok(value) => return Ok(value),
                Err(RecvTimeoutError::Timeout) if Instant::now() < deadline => {}
                Err(RecvTimeoutError::Timeout) => return Err(unfinished(self.runner.timed_out())),
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(unfinished(not_run("it panicked")));
                }
            }
        }
    }
}

impl Output {
    /// The last of authkey's own messages on stderr.
    pub fn last_message(&self) -> Option<&str> {
        self.stderr.lines().rev().find_map(|line| line.strip_prefix("authkey: "))
    }
}

fn not_run(why: impl std::fmt::Display) -> String {
    format!("could not be run ({why})")
}
