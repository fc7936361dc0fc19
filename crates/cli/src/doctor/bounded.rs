//! Time limits: on programs, which are killed, and on calls, which are left behind in a thread.

use std::io::{self, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use rustix::process::{
    Pid, Resource, Rlimit, Signal, WaitId, WaitIdOptions, kill_process_group, setrlimit, waitid,
};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::low_level::signal_name;

const POLL: Duration = Duration::from_millis(5);
/// For a killed program to go, and for its caller to clear up.
const GRACE: Duration = Duration::from_millis(500);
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
        command.env("IPATH_NO_BACKTRACE", "1").env("HFI_NO_BACKTRACE", "1").process_group(0);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = match command.spawn() {
            Ok(child) => child,
            Err(error) => {
                let ending = Err(Failure::Unstarted(error));
                return Output { ending, stdout: String::new(), stderr: String::new() };
            }
        };
        let (stdout, stderr) = (drain(child.stdout.take()), drain(child.stderr.take()));
        let ending = self.finish(child);
        let deadline = Instant::now() + GRACE;
        let text = |pieces: Receiver<Vec<u8>>| {
            let next = || pieces.recv_timeout(deadline.saturating_duration_since(Instant::now()));
            let bytes: Vec<_> = std::iter::from_fn(|| next().ok()).flatten().collect();
            String::from_utf8_lossy(&bytes).into_owned()
        };
        Output { ending, stdout: text(stdout), stderr: text(stderr) }
    }

    fn finish(&self, mut child: Child) -> Result<(), Failure> {
        let pid = Pid::from_child(&child);
        // It is not reaped until after the kill, so that its group's number can't pass to another.
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let runs = || matches!(waitid(WaitId::Pid(pid), options), Ok(None));
        pause_while(self.limit, || runs() && self.signal().is_none());
        let is_late = runs();
        let _ = kill_process_group(pid, Signal::KILL);
        pause_while(GRACE, runs);
        match child.try_wait().map_err(Failure::Unstarted)? {
            Some(status) if status.success() => Ok(()),
            Some(status) if !is_late => Err(match status.signal() {
                Some(signal) => Failure::Crashed(signal),
                None => Failure::Status(status.code().unwrap_or_default()),
            }),
            _ => Err(Failure::Late(self.limit)),
        }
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
        }
    }
}

fn pause_while(limit: Duration, condition: impl Fn() -> bool) {
    let deadline = Instant::now() + limit;
    while condition() && Instant::now() < deadline {
        thread::sleep(POLL);
    }
}

/// Passes on a stream in pieces, since a stray descendant may hold it open for ever.
fn drain(stream: Option<impl Read + Send + 'static>) -> Receiver<Vec<u8>> {
    let (pass, pieces) = mpsc::channel();
    if let Some(mut stream) = stream.map(|stream| stream.take(MAX_OUTPUT)) {
        // Without the thread the stream closes, and the probe's failure is reported.
        let _ = thread::Builder::new().spawn(move || {
            let mut piece = [0; 16 * 1024];
            while let Ok(len @ 1..) = stream.read(&mut piece) {
                let _ = pass.send(piece[..len].to_vec());
            }
        });
    }
    pieces
}
