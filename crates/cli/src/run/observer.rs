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

use self::process::Process;
pub use self::process::Transport;
use self::sockets::{DestroyedSockets, Socket};
use crate::procfs::{self, Descriptors};

/// The pause between two scans. It is shortest after the job has started a process or a thread, as
/// `MPI_Init` does, and grows from then on.
const MIN_INTERVAL: Duration = Duration::from_millis(5);
const MAX_INTERVAL: Duration = Duration::from_secs(1);
/// The longest pause between two checks of whether anything on the host has started.
const START_CHECK_INTERVAL: Duration = Duration::from_millis(25);
/// Over time, the pauses are at least this many times the processor time that the work takes.
const PAUSE_FACTOR: u32 = 20;
/// The processor time that may be used ahead of that, so that a short job is watched closely.
const MAX_BURST: Duration = Duration::from_millis(250);
/// How long a rank's threads must stay the same for it to count as initialized. Until then a library
/// may merely be trying a device.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(1);
/// A rank whose threads keep changing counts as initialized after this long.
const MAX_SETTLE_TIME: Duration = Duration::from_secs(5);
/// How long after a port has closed the ends of its connections may still be announced.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
/// The limits apply to one host, and to one observation.
const MAX_OBSERVATIONS: usize = 512;
const MAX_PEERS: usize = 16;

/// A transport that a process had open.
#[derive(Deserialize, Serialize)]
pub struct Observation {
    /// The program's name, the rank and the pid.
    pub process: String,
    pub transport: Transport,
    pub port: Option<u16>,
    /// The hosts that connected to the port.
    pub peers: BTreeSet<IpAddr>,
    pub has_remote_ranks: bool,
}

/// Watches this process's descendants, from a thread.
pub struct Observer {
    worker: io::Result<Worker>,
    observations: Receiver<io::Result<Vec<Observation>>>,
}

impl Observer {
    pub fn start() -> Self {
        let (sender, observations) = mpsc::channel();
        let worker = DestroyedSockets::subscribe().and_then(|destroyed| {
            Worker::spawn("authkey-observer", move |context| {
                let _ = sender.send(Scanner::default().run(&destroyed, context));
            })
        });
        Self { worker, observations }
    }

    pub fn finish(self) -> io::Result<Vec<Observation>> {
        self.worker?.stop();
        self.observations.recv().unwrap_or_else(|_| Err(io::Error::other("the observer panicked")))
    }
}

/// A port of the job that is neither the provider's nor a launcher's.
struct Port {
    inode: u32,
    pid: u32,
    address: SocketAddr,
    closed: Option<Instant>,
    observation: Observation,
}

#[derive(Default)]
struct Scanner {
    /// The job's processes, parents first.
    pids: Vec<u32>,
    threads: BTreeMap<u32, Vec<u32>>,
    /// When each process's threads first and last changed, until it has been checked as settled.
    unsettled: BTreeMap<u32, (Instant, Instant)>,
    /// The inodes of all listening sockets at the last scan.
    listening: BTreeSet<u32>,
    ports: Vec<Port>,
    /// What settled ranks have open that needs no port.
    devices: BTreeMap<u32, Observation>,
}

impl Scanner {
    fn run(
        mut self,
        destroyed: &DestroyedSockets,
        context: &WorkerContext,
    ) -> io::Result<Vec<Observation>> {
        let mut last_pid = None;
        let mut changed = Instant::now();
        let mut scanned = changed;
        let mut pause_owed = Duration::ZERO;
        loop {
            let started = processor_time();
            let newest = newest_pid();
            // A scan that fails, as for want of descriptors, is made up for by the next.
            if newest != last_pid && self.update_processes().unwrap_or(false) {
                changed = Instant::now();
            }
            last_pid = newest;
            let interval = (changed.elapsed() / 16).clamp(MIN_INTERVAL, MAX_INTERVAL);
            if scanned.elapsed() >= interval && self.scan(destroyed).is_ok() {
                scanned = Instant::now();
            }
            pause_owed += (processor_time() - started) * PAUSE_FACTOR;
            let pause = interval
                .min(START_CHECK_INTERVAL)
                .max(pause_owed.saturating_sub(MAX_BURST * PAUSE_FACTOR));
            pause_owed = pause_owed.saturating_sub(pause);
            context.sleep(pause);
            if context.is_stopping() {
                break;
            }
        }
        if !self.ports.is_empty() {
            // The kernel announces from a work queue.
            thread::sleep(START_CHECK_INTERVAL);
        }
        let last_scan = self.update_processes().and_then(|_| self.scan(destroyed));
        if self.ports.is_empty() && self.devices.is_empty() {
            last_scan?;
        }
        let ucx_ports =
            self.ports.iter().filter(|port| port.observation.transport == Transport::Ucx);
        let with_port: BTreeSet<_> = ucx_ports.map(|port| port.pid).collect();
        self.devices
            .retain(|pid, seen| seen.transport != Transport::Ucx || !with_port.contains(pid));
        let ports = self.ports.into_iter().map(|port| port.observation);
        Ok(ports.chain(self.devices.into_values()).collect())
    }

    /// Tells whether the job has a new process or thread.
    fn update_processes(&mut self) -> io::Result<bool> {
        let descendants = procfs::descendants()?;
        let mut has_changed = false;
        for (pid, threads) in &descendants {
            if self.threads.get(pid) == Some(threads) {
                continue;
            }
            has_changed = true;
            let now = Instant::now();
            self.unsettled.entry(*pid).or_insert((now, now)).1 = now;
            // A slow start looks like another transport until the provider is open.
            let is_device = |observation: &Observation| observation.transport != Transport::Ucx;
            if self.devices.get(pid).is_some_and(is_device) && Descriptors::of(*pid).uses_provider()
            {
                self.devices.remove(pid);
            }
        }
        self.pids = descendants.iter().map(|(pid, _)| *pid).collect();
        self.threads = descendants.into_iter().collect();
        Ok(has_changed)
    }

    fn scan(&mut self, destroyed: &DestroyedSockets) -> io::Result<()> {
        let mut new = sockets::dump(sockets::LISTEN)?;
        let listening = new.iter().map(|socket| socket.inode).collect();
        new.retain(|socket| !self.listening.contains(&socket.inode));
        self.listening = listening;
        for port in self.ports.iter_mut().filter(|port| !self.listening.contains(&port.inode)) {
            port.closed.get_or_insert_with(Instant::now);
        }
        if new.iter().any(Socket::belongs_to_this_user) {
            self.update_processes()?;
            self.add_ports(&new);
        }

        let mut connections = destroyed.take();
        let is_watched =
            |port: &Port| port.closed.is_none_or(|time| time.elapsed() < CLOSE_TIMEOUT);
        if self
            .ports
            .iter()
            .any(|port| is_watched(port) && port.observation.peers.len() < MAX_PEERS)
        {
            connections.extend(sockets::dump(sockets::CONNECTED)?);
        }
        // A closed port's number may have passed to another listener, such as the provider's.
        for port in &mut self.ports {
            if port.closed.is_some()
                && new.iter().any(|new| new.local.port() == port.address.port())
            {
                port.address.set_port(0);
            }
        }
        for port in self.ports.iter_mut().filter(|port| is_watched(port)) {
            let peers = &mut port.observation.peers;
            for connection in &connections {
                if connection.was_accepted_at(port.address) && peers.len() < MAX_PEERS {
                    peers.insert(connection.peer.ip());
                }
            }
        }
        self.check_settled();
        Ok(())
    }

    fn add_ports(&mut self, new: &[Socket]) {
        let mut unowned: BTreeMap<_, _> = new.iter().map(|new| (new.inode, new.local)).collect();
        // Parents come first, so a socket that a rank has only inherited is its launcher's.
        for &pid in &self.pids {
            let descriptors = Descriptors::of(pid);
            for (inode, fd) in &descriptors.sockets {
                let Some(address) = unowned.remove(inode) else { continue };
                // A socket that closed while its process was being read may have lost its label.
                if descriptors.provider_ports.contains(&address.port())
                    || !procfs::is_still_socket(pid, *fd, *inode)
                {
                    continue;
                }
                let Some(process) = Process::read_unless_launcher(pid) else {
                    continue;
                };
                if self.ports.len() >= MAX_OBSERVATIONS {
                    // Ports that nobody used make room, so that a long job is watched to its end.
                    self.ports
                        .retain(|port| port.closed.is_none() || !port.observation.peers.is_empty());
                }
                if self.ports.len() < MAX_OBSERVATIONS {
                    let observation =
                        observe(&process, process.port_transport(), Some(address.port()));
                    self.ports.push(Port {
                        inode: *inode,
                        pid,
                        address,
                        closed: None,
                        observation,
                    });
                }
            }
        }
    }

    fn check_settled(&mut self) {
        for (pid, (first, last)) in self.unsettled.clone() {
            if last.elapsed() < SETTLE_TIMEOUT && first.elapsed() < MAX_SETTLE_TIME {
                continue;
            }
            self.unsettled.remove(&pid);
            if let Some(process) = Process::read_unless_launcher(pid)
                && let Some(transport) = process.portless_transport()
                && self.devices.len() < MAX_OBSERVATIONS
            {
                self.devices.insert(pid, observe(&process, transport, None));
            }
        }
    }
}

fn observe(process: &Process, transport: Transport, port: Option<u16>) -> Observation {
    Observation {
        process: process.to_string(),
        transport,
        port,
        peers: BTreeSet::new(),
        has_remote_ranks: process.has_remote_ranks(),
    }
}

/// The id of the last process or thread that started on this host.
fn newest_pid() -> Option<u32> {
    fs::read_to_string("/proc/loadavg").ok()?.split_whitespace().last()?.parse().ok()
}

fn processor_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}
