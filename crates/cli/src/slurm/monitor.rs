//! The service that watches a node's jobs for data that goes around authkey.
//!
//! It must read and signal users' processes, which the agent may not. So it is a process of its own,
//! which listens to nobody. Each job has a thread, so that a process whose files hang hides no other job.

mod job;
mod step;

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use authkey_cluster::NodeList;
use authkey_cluster::config::Level;
use authkey_io::file::FileError;
use authkey_io::{Waker, Worker};
use authkey_scheduler::notes::{self, FOLDER};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tracing::error;

use super::job_file::{self, JobFile, MONITOR_SOCKET};
use crate::admin::ConfigArg;

/// A job whose thread could not be started is tried again after this long.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

pub fn start(config_arg: ConfigArg) -> Result<UnixDatagram> {
    notes::create_folder(FOLDER.as_ref()).map_err(FileError::at(FOLDER.as_ref()))?;
    ensure!(!job_file::monitor_runs(), "a monitor is running already; stop it first");
    let changes = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
    inotify::add_watch(&changes, FOLDER, WatchFlags::MOVED_TO | WatchFlags::DELETE)?;
    let waker = Waker::new()?;
    // The thread is never joined, so that stopping the service doesn't wait for a job's thread.
    thread::Builder::new().spawn(move || {
        let mut jobs = BTreeMap::new();
        loop {
            let is_complete = follow_files(&mut jobs, &config_arg);
            waker.wait(&[changes.as_fd()], (!is_complete).then_some(RETRY_INTERVAL));
            let mut buffer = [MaybeUninit::uninit(); 4096];
            let mut events = inotify::Reader::new(&changes, &mut buffer);
            while events.next().is_ok() {}
        }
    })?;
    let _ = fs::remove_file(MONITOR_SOCKET);
    let socket = UnixDatagram::bind(MONITOR_SOCKET)?;
    fs::set_permissions(MONITOR_SOCKET, Permissions::from_mode(0o666))?;
    Ok(socket)
}

/// Starts and stops the jobs' threads, and gives whether each job that needs one has it.
fn follow_files(jobs: &mut BTreeMap<u32, (JobFile, Worker)>, config_arg: &ConfigArg) -> bool {
    let Ok(entries) = fs::read_dir(FOLDER) else { return false };
    let numbers = entries.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let files: Vec<_> = numbers.filter_map(JobFile::read).filter(needs_watching).collect();
    let (kept, ended): (BTreeMap<_, _>, _) =
        std::mem::take(jobs).into_iter().partition(|(_, (file, _))| files.contains(file));
    *jobs = kept;
    if !ended.is_empty() {
        // A thread takes a last look before it stops.
        let _ = thread::Builder::new().spawn(move || drop(ended));
    }
    let mut is_complete = true;
    for file in files {
        if jobs.contains_key(&file.number) {
            continue;
        }
        match job::watch(file.clone(), config_arg.clone()) {
            Ok(worker) => drop(jobs.insert(file.number, (file, worker))),
            Err(why) => {
                error!("cannot watch job {}: {why}", file.job);
                is_complete = false;
            }
        }
    }
    is_complete
}

/// A job on one node has no data between nodes.
fn needs_watching(file: &JobFile) -> bool {
    let nodes = file.nodes.as_ref().and_then(|nodes| nodes.parse::<NodeList>().ok());
    file.levels.level > Level::Off && nodes.is_none_or(|nodes| nodes.names().len() > 1)
}
