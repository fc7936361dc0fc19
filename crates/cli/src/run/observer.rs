//! Finds the transports that a job's processes use besides the provider, from what the kernel shows.
//!
//! A connection within a job has an end that some process of the job accepted. So it is enough to
//! find the job's listening ports, leave out the provider's and the launcher's, and note who connects
//! to the rest. The kernel announces each socket that it destroys, so no connection is too short for
//! that. A process that listens for less than [`MIN_INTERVAL`] may be missed.

mod process;
mod sockets;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use authkey_io::{Worker, WorkerContext};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

pub use self::process::Transport;
use self::process::{Descriptors, Process};
use self::sockets::{Destroyed, Socket};

/// The pause between two scans. It is shortest after the job has started a process or a thread, as
/// `MPI_Init` does, and grows from then on.
const MIN_INTERVAL: Duration = Duration::from_millis(5);
const MAX_INTERVAL: Duration = Duration::from_secs(1);
/// The longest pause between two looks at whether anything on the host has started.
const START_INTERVAL: Duration = Duration::from_millis(25);
/// Over time, the pauses are at least this many times the processor time that the work takes.
const PAUSE_FACTOR: u32 = 20;
/// The processor time that may be used ahead of that, so that a short job is watched closely.
const BURST: Duration = Duration::from_millis(250);
/// How long a rank's threads must stay the same for it to count as initialized. Until then a library
/// may merely be trying a device.
const SETTLING_TIME: Duration = Duration::from_secs(1);
/// A rank whose threads keep changing counts as initialized after this long.
const MAX_SETTLING_TIME: Duration = Duration::from_secs(5);
/// How long after a port has closed the ends of its connections may still be announced.
const CLOSING_TIME: Duration = Duration::from_secs(2);
/// Of findings on one host, and of peers in one finding.
const MAX_FINDINGS: usize = 512;
const MAX_PEERS: usize = 16;

/// A transport that a process had open.
#[derive(Deserialize, Serialize)]
pub struct Finding {
    /// Its description.
    pub process: String,
    pub transport: Transport,
    pub port: Option<u16>,
    /// Those that connected to the port.
    pub peers: BTreeSet<IpAddr>,
    pub has_remote_ranks: bool,
}

/// Watches this process's descendants, from a thread.
pub struct Observer {
    worker: io::Result<Worker>,
    findings: Receiver<io::Result<Vec<Finding>>>,
}

impl Observer {
    pub fn start() -> Self {
        let (sender, findings) = mpsc::channel();
        let worker = Destroyed::subscribe().and_then(|destroyed| {
            Worker::spawn("authkey-observer", move |context| {
                let _ = sender.send(Scanner::new(destroyed).run(context));
            })
        });
        Self { worker, findings }
    }

    pub fn finish(self) -> io::Result<Vec<Finding>> {
        self.worker?.stop();
        self.findings.recv().unwrap_or_else(|_| Err(io::Error::other("the observer panicked")))
    }
}

/// A port of the job that is neither the provider's nor a launcher's.
struct Port {
    inode: u32,
    pid: u32,
    address: SocketAddr,
    closed: Option<Instant>,
    finding: Finding,
}

struct Scanner {
    destroyed: Destroyed,
    /// The job's processes, parents first.
    pids: Vec<u32>,
    threads: BTreeMap<u32, Vec<u32>>,
    /// When each process's threads first and last changed, until it has been looked at as settled.
    unsettled: BTreeMap<u32, (Instant, Instant)>,
    /// The inodes of all listening sockets at the last scan.
    listening: BTreeSet<u32>,
    ports: Vec<Port>,
    /// What settled ranks have open that needs no port.
    devices: BTreeMap<u32, Finding>,
}

impl Scanner {
    fn new(destroyed: Destroyed) -> Self {
        Self {
            destroyed,
            pids: Vec::new(),
            threads: BTreeMap::new(),
            unsettled: BTreeMap::new(),
            listening: BTreeSet::new(),
            ports: Vec::new(),
            devices: BTreeMap::new(),
        }
    }

    fn run(mut self, context: &WorkerContext) -> io::Result<Vec<Finding>> {
        let (mut last_pid, mut changed, mut scanned) = (None, Instant::now(), Instant::now());
        let mut owed = Duration::ZERO;
        loop {
            let began = processor_time();
            let newest = newest_pid();
            // A look that fails, as for want of descriptors, is made up for by the next.
            if newest != last_pid && self.update_processes().unwrap_or(false) {
                changed = Instant::now();
            }
            last_pid = newest;
            let interval = (changed.elapsed() / 16).clamp(MIN_INTERVAL, MAX_INTERVAL);
            if scanned.elapsed() >= interval && self.scan().is_ok() {
                scanned = Instant::now();
            }
            owed += (processor_time() - began) * PAUSE_FACTOR;
            let pause = interval.min(START_INTERVAL).max(owed.saturating_sub(BURST * PAUSE_FACTOR));
            owed = owed.saturating_sub(pause);
            context.sleep(pause);
            if context.is_stopping() {
                break;
            }
        }
        if !self.ports.is_empty() {
            // The kernel announces from a work queue.
            thread::sleep(START_INTERVAL);
        }
        let last_look = self.update_processes().and_then(|_| self.scan());
        if self.ports.is_empty() && self.devices.is_empty() {
            last_look?;
        }
        let ucx_ports = self.ports.iter().filter(|port| port.finding.transport == Transport::Ucx);
        let with_port: BTreeSet<_> = ucx_ports.map(|port| port.pid).collect();
        self.devices.retain(|pid, it| it.transport != Transport::Ucx || !with_port.contains(pid));
        let ports = self.ports.into_iter().map(|port| port.finding);
        Ok(ports.chain(self.devices.into_values()).collect())
    }

    /// Tells whether the job has a new process or thread.
    fn update_processes(&mut self) -> io::Result<bool> {
        let (descendants, mut has_changed) = (process::descendants()?, false);
        for (pid, threads) in &descendants {
            if self.threads.get(pid) == Some(threads) {
                continue;
            }
            has_changed = true;
            let now = Instant::now();
            self.unsettled.entry(*pid).or_insert((now, now)).1 = now;
            // A slow start looks like another transport until the provider is open.
            let is_device = |finding: &Finding| finding.transport != Transport::Ucx;
            if self.devices.get(pid).is_some_and(is_device) && Descriptors::of(*pid).uses_provider()
            {
                self.devices.remove(pid);
            }
        }
        self.pids = descendants.iter().map(|(pid, _)| *pid).collect();
        self.threads = descendants.into_iter().collect();
        Ok(has_changed)
    }

    fn scan(&mut self) -> io::Result<()> {
        let listeners = sockets::listening()?;
        let before =
            std::mem::replace(&mut self.listening, listeners.iter().map(|it| it.inode).collect());
        for port in self.ports.iter_mut().filter(|port| !self.listening.contains(&port.inode)) {
            port.closed.get_or_insert_with(Instant::now);
        }
        let new: Vec<_> = listeners.into_iter().filter(|it| !before.contains(&it.inode)).collect();
        if new.iter().any(Socket::is_this_users) {
            self.update_processes()?;
            self.add_ports(&new);
        }

        let mut connections = self.destroyed.take();
        let is_watched = |port: &Port| port.closed.is_none_or(|it| it.elapsed() < CLOSING_TIME);
        if self.ports.iter().any(|port| is_watched(port) && port.finding.peers.len() < MAX_PEERS) {
            connections.extend(sockets::connected()?);
        }
        // A closed port's number may have passed to another listener, such as the provider's.
        for port in &mut self.ports {
            if port.closed.is_some() && new.iter().any(|it| it.local.port() == port.address.port())
            {
                port.address.set_port(0);
            }
        }
        for port in self.ports.iter_mut().filter(|port| is_watched(port)) {
            let accepted = connections.iter().filter(|it| it.was_accepted_at(port.address));
            for connection in accepted {
                if port.finding.peers.len() < MAX_PEERS {
                    port.finding.peers.insert(connection.peer.ip());
                }
            }
        }
        self.examine_settled();
        Ok(())
    }

    fn add_ports(&mut self, new: &[Socket]) {
        let mut unowned: BTreeMap<_, _> = new.iter().map(|it| (it.inode, it.local)).collect();
        // Parents come first, so a socket that a rank has only inherited is its launcher's.
        for &pid in &self.pids {
            let descriptors = Descriptors::of(pid);
            for (inode, fd) in &descriptors.sockets {
                let Some(address) = unowned.remove(inode) else { continue };
                // A socket that closed while its process was being read may have lost its label.
                if descriptors.labels.contains(&address.port()) || !process::holds(pid, *fd, *inode)
                {
                    continue;
                }
                let Some(process) = Process::read(pid).filter(|it| !it.is_launcher()) else {
                    continue;
                };
                if self.ports.len() >= MAX_FINDINGS {
                    // Ports that nobody used make room, so that a long job is watched to its end.
                    self.ports.retain(|it| it.closed.is_none() || !it.finding.peers.is_empty());
                }
                if self.ports.len() < MAX_FINDINGS {
                    let finding = finding(&process, process.port_transport(), Some(address.port()));
                    self.ports.push(Port { inode: *inode, pid, address, closed: None, finding });
                }
            }
        }
    }

    fn examine_settled(&mut self) {
        let is_settled = |(first, last): &(Instant, Instant)| {
            last.elapsed() >= SETTLING_TIME || first.elapsed() >= MAX_SETTLING_TIME
        };
        let settled: Vec<_> =
            self.unsettled.iter().filter(|(_, since)| is_settled(since)).map(|it| *it.0).collect();
        for pid in settled {
            self.unsettled.remove(&pid);
            if let Some(process) = Process::read(pid).filter(|it| !it.is_launcher())
                && let Some(transport) = process.portless_transport()
                && self.devices.len() < MAX_FINDINGS
            {
                self.devices.insert(pid, finding(&process, transport, None));
            }
        }
    }
}

fn finding(process: &Process, transport: Transport, port: Option<u16>) -> Finding {
    let has_remote_ranks = process.has_remote_ranks();
    Finding {
        process: process.to_string(),
        transport,
        port,
        peers: BTreeSet::new(),
        has_remote_ranks,
    }
}

/// The id of the last process or thread that started on this host.
fn newest_pid() -> Option<u32> {
    fs::read_to_string("/proc/loadavg").ok()?.split_whitespace().last()?.parse().ok()
}

fn processor_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}
