//! Ways to wait for a process or a condition. Each has a time limit, and fails with a message.

use std::io::{BufRead, BufReader};
use std::process::{Child, ChildStdout, Command, Output, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal, kill_process};

const CONDITION_TIMEOUT: Duration = Duration::from_secs(60);
/// This is longer than any time limit that a test gives to a command of `peer`.
const LINE_TIMEOUT: Duration = Duration::from_secs(150);
/// This is enough for a program under valgrind or in an emulator.
const PROCESS_TIMEOUT: Duration = Duration::from_secs(300);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// How a command ended.
#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert_eq!(self.code, Some(0), "{}\n{}", self.stdout, self.stderr);
        self
    }
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).into_owned();
        Self {
            code: output.status.code(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }
}

#[track_caller]
pub fn run(command: &mut Command) -> Ran {
    output_of(command).into()
}

/// Runs `command` with no input, and captures its stdout and stderr.
#[track_caller]
pub fn output_of(command: &mut Command) -> Output {
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    await_output(command.spawn().unwrap())
}

/// Closes `child`'s input, and waits for its exit and the end of its output.
#[track_caller]
pub fn await_output(child: Child) -> Output {
    let pid = Pid::from_child(&child);
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || sender.send(child.wait_with_output()));
    let Ok(output) = receiver.recv_timeout(PROCESS_TIMEOUT) else {
        // `authkey run` and `timeout` pass this signal on.
        let _ = kill_process(pid, Signal::TERM);
        let output = receiver.recv_timeout(Duration::from_secs(5));
        panic!("a process still ran after {PROCESS_TIMEOUT:?}: {output:?}");
    };
    output.unwrap()
}

/// Waits for a `child` that has been asked to exit, and kills it if it doesn't. This never panics,
/// so a destructor may call it.
pub fn reap(child: &mut Child) {
    if !comes_true(|| !matches!(child.try_wait(), Ok(None))) {
        eprintln!("the process {} didn't exit, and is killed", child.id());
        let _ = child.kill();
        let _ = child.wait();
    }
}

/// Gives the next line without its newline, or nothing if the output has ended.
#[track_caller]
pub fn read_line(stdout: &mut BufReader<ChildStdout>) -> String {
    if stdout.buffer().is_empty() {
        let mut fds = [PollFd::new(stdout.get_ref(), PollFlags::IN)];
        let timeout = LINE_TIMEOUT.try_into().unwrap();
        let ready = retry_on_intr(|| poll(&mut fds, Some(&timeout))).unwrap();
        assert_ne!(ready, 0, "a process printed nothing for {LINE_TIMEOUT:?}");
    }
    stdout.lines().next().transpose().unwrap().unwrap_or_default()
}

/// Takes `child`'s stdout, and gives the first line of it.
#[track_caller]
pub fn first_line(child: &mut Child) -> String {
    read_line(&mut BufReader::new(child.stdout.take().unwrap()))
}

/// Waits for `condition`, which must come true.
#[track_caller]
pub fn eventually(what: &str, condition: impl FnMut() -> bool) {
    assert!(comes_true(condition), "never happened: {what}");
}

fn comes_true(mut condition: impl FnMut() -> bool) -> bool {
    let began = Instant::now();
    while !condition() {
        if began.elapsed() > CONDITION_TIMEOUT {
            return false;
        }
        thread::sleep((began.elapsed() / 4).clamp(Duration::from_millis(1), MAX_POLL_INTERVAL));
    }
    true
}
