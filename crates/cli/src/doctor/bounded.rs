//! Time limits: on programs, which are killed, and on calls, which are left behind in a thread.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

use authkey_process::{Limits, Outcome};
use rustix::process::{Resource, Rlimit, setrlimit};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::low_level::signal_name;

const POLL: Duration = Duration::from_millis(5);
/// How long a killed program has to go, and its caller to clear up.
const GRACE: Duration = authkey_process::KILL_TIMEOUT;
/// Of each stream. `ompi_info --all` prints about 600 KB.
const MAX_OUTPUT: u64 = 8 << 20;

#[derive(Clone)]
pub struct Bounds {
    limit: Duration,
    signal: Arc<AtomicUsize>,
}

/// How a probe failed. It displays as a predicate: "crashed with SIGSEGV".
#[derive(Debug)]
pub enum Failure {
    Unstarted(io::Error),
    Late(Duration),
    Crashed(i32),
    Status(i32),
    TooMuchOutput,
}

pub struct Output {
    pub ending: Result<(), Failure>,
    pub stdout: String,
    pub stderr: String,
}

/// A call that runs in a thread.
pub struct Pending<T> {
    outcome: io::Result<Receiver<T>>,
    began: Instant,
    bounds: Bounds,
}

impl Bounds {
    /// From now on a signal only cuts the probes short, so that they can clear up.
    pub fn new(limit: Duration) -> io::Result<Self> {
        // A probe that crashes must leave no core file.
        setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
        let signal = Arc::<AtomicUsize>::default();
        for number in [SIGHUP, SIGINT, SIGTERM] {
            signal_hook::flag::register_usize(number, signal.clone(), number as usize)?;
        }
        Ok(Self { limit, signal })
    }

    pub fn signal(&self) -> Option<u8> {
        Some(self.signal.load(Ordering::Relaxed) as u8).filter(|number| *number != 0)
    }

    /// Starts a call that makes at most `probes` probes, one after another.
    pub fn start<T: Send + 'static>(
        &self,
        probes: u32,
        call: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> Pending<T> {
        let ((report, outcome), bounds) = (mpsc::channel(), self.clone());
        let started = thread::Builder::new().spawn(move || drop(report.send(call(&bounds))));
        let bounds = Self { limit: self.limit * probes, ..self.clone() };
        Pending { outcome: started.map(|_| outcome), began: Instant::now(), bounds }
    }

    /// Runs `command`, and then kills whatever is left of its process group.
    pub fn run(&self, command: &mut Command) -> Output {
        // The PSM libraries, which libfabric may link, write a file when their process crashes.
        command.env("IPATH_NO_BACKTRACE", "1").env("HFI_NO_BACKTRACE", "1");
        let limits = Limits { total: self.limit, idle: None, output: MAX_OUTPUT };
        let output = match authkey_process::run(command, b"", limits, || self.signal().is_some()) {
            Ok(output) => output,
            Err(error) => {
                let ending = Err(Failure::Unstarted(error));
                return Output { ending, stdout: String::new(), stderr: String::new() };
            }
        };
        let ending = match output.outcome {
            Outcome::Exited(status) if status.success() => Ok(()),
            Outcome::Exited(status) => Err(match status.signal() {
                Some(signal) => Failure::Crashed(signal),
                None => Failure::Status(status.code().unwrap_or_default()),
            }),
            Outcome::TimedOut => Err(Failure::Late(self.limit)),
            Outcome::TooMuchOutput => Err(Failure::TooMuchOutput),
        };
        Output { ending, stdout: output.stdout, stderr: output.stderr }
    }
}

impl<T> Pending<T> {
    pub fn wait(self) -> Result<T, Failure> {
        let (outcome, limit) = (self.outcome.map_err(Failure::Unstarted)?, self.bounds.limit);
        // A program that the call runs is given up first, since its finding says more.
        let mut deadline = self.began + limit + 3 * GRACE;
        loop {
            if self.bounds.signal().is_some() {
                deadline = deadline.min(Instant::now() + 3 * GRACE);
            }
            match outcome.recv_timeout(POLL) {
                Ok(value) => return Ok(value),
                Err(RecvTimeoutError::Timeout) if Instant::now() < deadline => {}
                Err(RecvTimeoutError::Timeout) => return Err(Failure::Late(limit)),
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(Failure::Unstarted(io::Error::other("it panicked")));
                }
            }
        }
    }
}

impl Output {
    /// The last of our own messages on stderr.
    pub fn complaint(&self) -> Option<&str> {
        self.stderr.lines().rev().find_map(|line| line.strip_prefix("authkey: "))
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unstarted(error) => write!(f, "could not be run ({error})"),
            Self::Late(limit) => {
                write!(f, "gave no answer in {}", humantime::format_duration(*limit))
            }
            Self::Crashed(signal) => {
                write!(f, "crashed with {}", signal_name(*signal).unwrap_or("a signal"))
            }
            Self::Status(status) => write!(f, "exited with {status}"),
            Self::TooMuchOutput => write!(f, "printed more than {} MiB", MAX_OUTPUT >> 20),
        }
    }
}
