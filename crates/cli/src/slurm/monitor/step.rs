//! Writes to a step's standard error, and ends a step.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{IsTerminal, Write};
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use authkey_cluster::config::Config;
use authkey_observer::procfs;
use authkey_proto::text::one_line;
use authkey_scheduler::slurm::site;
use rustix::fs::{FileType, fstat};
use rustix::process::{
    Pid, PidfdFlags, PidfdGetfdFlags, Signal, pidfd_getfd, pidfd_open, pidfd_send_signal,
};
use tracing::warn;

use crate::slurm::job_file::JobFile;

const STDERR: i32 = 2;
/// A pipe may be full, and its reader stopped.
const WRITE_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_BLOCKED_WRITES: usize = 4;
/// Processes may be forking while they are killed.
const KILL_ROUNDS: usize = 3;

pub struct Step<'a> {
    pub config: &'a Config,
    pub file: &'a JobFile,
    pub name: Option<&'a str>,
    /// Each of the job's unfinished writes holds a clone.
    pub writers: &'a Arc<()>,
}

impl Step<'_> {
    /// The user's processes in this step, or in any of the job's. Slurm's own are root's.
    fn processes(&self, of_any_step: bool) -> BTreeSet<u32> {
        let all = self.file.cgroups(self.config).processes();
        let ours = all.into_iter().filter(|(_, step)| of_any_step || step.as_deref() == self.name);
        ours.map(|(pid, _)| pid).filter(|pid| procfs::uid(*pid) == Some(self.file.uid)).collect()
    }

    /// The process's number may have passed to another user's, so that is checked once it is held.
    fn open(&self, pid: u32) -> Option<OwnedFd> {
        let process = pidfd_open(Pid::from_raw(pid.try_into().ok()?)?, PidfdFlags::empty()).ok()?;
        (procfs::uid(pid) == Some(self.file.uid)).then_some(process)
    }

    /// Writes to the standard error of the task that `pid` belongs to. If the step has ended, another of
    /// the job's on this node gets the message.
    pub fn tell(&self, pid: u32, message: &str) {
        let mut processes = self.processes(false);
        if processes.is_empty() {
            processes = self.processes(true);
        }
        // A rank's own may be a pipe to its launcher, which is about to be killed too.
        let parent = |pid: &u32| {
            procfs::status(*pid, "PPid:")?.parse().ok().filter(|parent| processes.contains(parent))
        };
        let first = processes.get(&pid).or(processes.first()).copied();
        let task = std::iter::successors(first, parent).take(processes.len()).last();
        let Some(mut stderr) = task.and_then(|task| self.stderr_of(task)) else { return };
        let line = format!("authkey: {}\n", one_line(message));
        let (done, written) = mpsc::channel();
        let writer = self.writers.clone();
        let write = move || {
            let _writer = writer;
            done.send(stderr.write_all(line.as_bytes()))
        };
        if Arc::strong_count(self.writers) <= MAX_BLOCKED_WRITES + 1
            && thread::Builder::new().spawn(write).is_ok()
        {
            let _ = written.recv_timeout(WRITE_TIMEOUT);
        }
    }

    /// This is the process's own open file. Opening its path as root could write where the user may not.
    fn stderr_of(&self, pid: u32) -> Option<File> {
        let stderr = pidfd_getfd(self.open(pid)?, STDERR, PidfdGetfdFlags::empty()).ok()?;
        let kind = FileType::from_raw_mode(fstat(&stderr).ok()?.st_mode);
        let is_plain =
            matches!(kind, FileType::Fifo | FileType::RegularFile) || stderr.is_terminal();
        is_plain.then(|| stderr.into())
    }

    pub fn end(&self) {
        // This needs no slurmctld.
        for _ in 0..KILL_ROUNDS {
            for process in self.processes(false).into_iter().filter_map(|pid| self.open(pid)) {
                // It fails only if the process has gone.
                let _ = pidfd_send_signal(process, Signal::KILL);
            }
        }
        if let Some(step) = self.name.and_then(|name| name.parse().ok())
            && let Err(why) = site::kill_step(&self.config.slurm, self.file.number, step)
        {
            warn!("step {step} of job {} may go on on other nodes: {why}", self.file.job);
        }
    }
}
