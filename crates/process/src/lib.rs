//! Runs another program to its end, within limits, or for as long as it is needed.
//!
//! The crate `wait-timeout` is not used, because its handler for `SIGCHLD` would interrupt the
//! calls of other threads.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, OFlags, fcntl_setfl, memfd_create};
use rustix::process::{self, Pid, PidfdFlags, Signal, WaitId, WaitIdOptions};

const CHECK_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
/// How long a killed program has to end.
pub const KILL_TIMEOUT: Duration = Duration::from_millis(500);

/// When a program is killed.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub total: Duration,
    /// How long it may go without using the processor.
    pub idle: Option<Duration>,
    /// How many bytes it may write to each of stdout and stderr.
    pub output: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Exited(ExitStatus),
    /// It ran into a time limit, or the caller cancelled it.
    TimedOut,
    /// It wrote too much, and its output is incomplete.
    TooMuchOutput,
}

#[derive(Debug)]
pub struct Output {
    pub outcome: Outcome,
    pub stdout: String,
    pub stderr: String,
    /// The program, if it was killed but is stuck in the kernel.
    pub survivor: Option<Child>,
}

/// A program that is killed and reaped when this is dropped.
#[derive(Debug)]
pub struct KillOnDrop(pub Child);

impl KillOnDrop {
    pub fn has_exited(&mut self) -> bool {
        !matches!(self.0.try_wait(), Ok(None))
    }
}

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        // Both fail only if it has been reaped.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Runs `command` with `input` in a process group of its own, until it ends, runs into `limits` or
/// `is_cancelled`. Then kills whatever is left of that group.
///
/// The streams are files in memory. With pipes, our death would cut the input short, and `tc` would
/// take half a line for a wider rule. A stray descendant could also hold a pipe open for ever.
pub fn run(
    command: &mut Command,
    input: &[u8],
    limits: Limits,
    is_cancelled: impl Fn() -> bool,
) -> io::Result<Output> {
    let stdout = output_file()?;
    let stderr = output_file()?;
    command.stdin(input_file(input)?).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
    let mut child = command.process_group(0).spawn()?;
    let is_too_long = |file: &File| file.metadata().is_ok_and(|file| file.len() > limits.output);
    let wrote_too_much = || is_too_long(&stdout) || is_too_long(&stderr);

    let has_exited = wait_without_reaping(&child, limits, || is_cancelled() || wrote_too_much());
    // Until the program is reaped, no other process can get its id, which is also its group's.
    let _ = process::kill_process_group(Pid::from_child(&child), Signal::KILL);
    // The program may have left its group.
    let _ = child.kill();
    wait_without_reaping(&child, Limits { total: KILL_TIMEOUT, idle: None, ..limits }, || false)?;
    let status = child.try_wait()?;
    let outcome = match (has_exited?, status) {
        _ if wrote_too_much() => Outcome::TooMuchOutput,
        (true, Some(status)) => Outcome::Exited(status),
        _ => Outcome::TimedOut,
    };
    Ok(Output {
        outcome,
        stdout: read_text(&stdout, limits.output)?,
        stderr: read_text(&stderr, limits.output)?,
        survivor: status.is_none().then_some(child),
    })
}

/// Gives whether the program exited before it had to be stopped.
fn wait_without_reaping(
    child: &Child,
    limits: Limits,
    must_stop: impl Fn() -> bool,
) -> io::Result<bool> {
    let pid = Pid::from_child(child);
    // Linux before 5.3 has no pidfd. There `poll` only sleeps, and an exit is noticed after that.
    let pidfd = process::pidfd_open(pid, PidfdFlags::empty());
    let mut exit = Vec::from_iter(pidfd.iter().map(|pidfd| PollFd::new(pidfd, PollFlags::IN)));
    let started = Instant::now();
    let mut last_active = started;
    let mut last_ticks = None;
    loop {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        if process::waitid(WaitId::Pid(pid), options)?.is_some() {
            return Ok(true);
        }
        let ticks = processor_ticks(child);
        if ticks > last_ticks {
            last_ticks = ticks;
            last_active = Instant::now();
        }
        let is_idle = limits.idle.is_some_and(|idle| last_active.elapsed() >= idle);
        if is_idle || started.elapsed() >= limits.total || must_stop() {
            return Ok(false);
        }
        // If a signal interrupts this, the next check only comes sooner.
        let _ = poll(&mut exit, Some(&CHECK_INTERVAL));
    }
}

/// `utime` and `stime`, as proc(5) has them.
fn processor_ticks(child: &Child) -> Option<u64> {
    let stat = fs::read_to_string(format!("/proc/{}/stat", child.id())).ok()?;
    let fields = stat.rsplit_once(')')?.1.split_whitespace();
    fields.skip(11).take(2).map(|ticks| ticks.parse::<u64>().ok()).sum()
}

fn input_file(input: &[u8]) -> io::Result<Stdio> {
    if input.is_empty() {
        return Ok(Stdio::null());
    }
    let file = File::from(memfd_create("authkey-input", MemfdFlags::CLOEXEC)?);
    file.write_all_at(input, 0)?;
    Ok(file.into())
}

fn output_file() -> io::Result<File> {
    let file = memfd_create("authkey-output", MemfdFlags::CLOEXEC)?;
    // Without this, processes that write at the same moment could overwrite each other.
    fcntl_setfl(&file, OFlags::APPEND)?;
    Ok(file.into())
}

fn read_text(file: &File, limit: u64) -> io::Result<String> {
    let mut bytes = vec![0; file.metadata()?.len().min(limit) as usize];
    file.read_exact_at(&mut bytes, 0)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    const LIMITS: Limits = Limits { total: Duration::from_secs(30), idle: None, output: 4 };

    fn shell(script: &str, limits: Limits, is_cancelled: bool) -> Output {
        run(Command::new("sh").args(["-c", script]), b"", limits, || is_cancelled).unwrap()
    }

    #[test]
    fn output_over_the_limit_is_never_taken_for_whole() {
        let whole = shell("printf 1234; printf ab >&2", LIMITS, false);
        assert!(matches!(whole.outcome, Outcome::Exited(status) if status.success()));
        assert_eq!([whole.stdout, whole.stderr], ["1234", "ab"]);
        assert_eq!(shell("printf 12345", LIMITS, false).outcome, Outcome::TooMuchOutput);
    }

    #[test]
    fn no_signal_handler_is_installed() {
        let caught = || {
            let status = fs::read_to_string("/proc/self/status").unwrap();
            status.lines().find(|line| line.starts_with("SigCgt:")).unwrap().to_owned()
        };
        let before = caught();
        shell("true", LIMITS, false);
        assert_eq!(caught(), before);
    }

    #[test]
    fn a_late_or_cancelled_program_is_killed() {
        let brief = Limits { total: Duration::ZERO, ..LIMITS };
        for output in [shell("sleep 20", brief, false), shell("sleep 20", LIMITS, true)] {
            assert!(output.outcome == Outcome::TimedOut && output.survivor.is_none());
        }
    }

    #[test]
    fn a_program_that_has_exited_keeps_its_id_until_it_is_reaped() {
        let mut child = Command::new("true").spawn().unwrap();
        assert!(wait_without_reaping(&child, LIMITS, || false).unwrap());
        let stat = fs::read_to_string(format!("/proc/{}/stat", child.id())).unwrap();
        assert!(stat.contains("(true) Z"), "{stat}");
        assert!(child.wait().unwrap().success());
    }

    #[test]
    fn what_a_program_leaves_running_is_killed() {
        let output = shell("sleep 60 & echo $!", Limits { output: 100, ..LIMITS }, false);
        let pid: u32 = output.stdout.trim().parse().unwrap();
        let started = Instant::now();
        while fs::read_to_string(format!("/proc/{pid}/stat"))
            .is_ok_and(|stat| !stat.contains(") Z"))
        {
            assert!(started.elapsed() < LIMITS.total);
            thread::sleep(Duration::from_millis(5));
        }
    }
}
