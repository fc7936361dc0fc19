//! Finds the transports that a job's processes use besides the provider, from what the kernel shows.
//!
//! A connection within a job has an end that some process of the job accepted. So it is enough to
//! find the job's listening ports, leave out the provider's and the launcher's, and note who connects
//! to the rest. The kernel announces each socket that it destroys, so no connection is too short for
//! that. A process that listens for less than [`MIN_INTERVAL`] may be missed.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use authkey_io::WorkerContext;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::process::{Process, Transport};
use crate::procfs::{self, Descriptors};
use crate::sockets::{self, DestroyedSockets, Socket};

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
const MAX_VALUE_CHARS: usize = 64;
const MAX_PEERS: usize = 16;

/// A transport that a process had open.
#[derive(Clone, Deserialize, Serialize)]
pub struct Observation {
    /// The program's name, the rank and the pid.
    pub process: String,
    pub transport: Transport,
    pub port: Option<u16>,
    /// The hosts that connected to the port.
    pub peers: BTreeSet<IpAddr>,
    pub has_remote_ranks: bool,
    #[serde(skip)]
    pub evidence: Evidence,
}

/// What is needed to act on an observation on its own host, perhaps after its process has gone.
#[derive(Clone, Default)]
pub struct Evidence {
    pub pid: u32,
    pub step: Option<String>,
    /// For each other host that has moved data through the port, its end of one connection.
    pub data_peers: BTreeMap<IpAddr, SocketAddr>,
    pub bypasses_by_adapter: bool,
    /// Why authkey could not have carried the process's traffic.
    pub obstacle: Option<&'static str>,
    /// The process's value of the variable that the scanner was asked to note.
    pub variable: Option<String>,
}

/// A job's processes, each with the name of its step.
pub type Processes = BTreeMap<u32, Option<String>>;

/// A port of the job that is neither the provider's nor a launcher's.
struct Port {
    inode: u32,
    pid: u32,
    address: SocketAddr,
    closed: Option<Instant>,
    observation: Observation,
}

impl Port {
    fn is_watched(&self) -> bool {
        self.closed.is_none_or(|time| time.elapsed() < CLOSE_TIMEOUT)
    }
}

pub struct Scanner {
    uid: u32,
    list_processes: Box<dyn FnMut() -> io::Result<Processes> + Send>,
    /// The name of a variable to note of each process.
    pub variable: &'static str,
    destroyed: DestroyedSockets,
    processes: Processes,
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
    /// Watches the processes that `list_processes` gives, which belong to the user `uid`.
    pub fn new(
        uid: u32,
        list_processes: impl FnMut() -> io::Result<Processes> + Send + 'static,
    ) -> io::Result<Self> {
        Ok(Self {
            uid,
            list_processes: Box::new(list_processes),
            variable: "",
            destroyed: DestroyedSockets::subscribe()?,
            processes: Processes::new(),
            threads: BTreeMap::new(),
            unsettled: BTreeMap::new(),
            listening: BTreeSet::new(),
            ports: Vec::new(),
            devices: BTreeMap::new(),
        })
    }

    /// Scans until `context` is stopping, and gives the observations that are left.
    ///
    /// After each scan it gives `judge` the observations, each with whether it may still grow. It keeps
    /// those for which the answer has `true`, or has nothing.
    pub fn run(
        mut self,
        context: &WorkerContext,
        mut judge: impl FnMut(Vec<(&Observation, bool)>) -> Vec<bool>,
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
            if scanned.elapsed() >= interval && self.scan().is_ok() {
                scanned = Instant::now();
                let ports = self.ports.iter().map(|port| (&port.observation, port.is_watched()));
                let devices = self.devices.values().map(|observation| (observation, false));
                let mut keep = judge(ports.chain(devices).collect()).into_iter();
                self.ports.retain(|_| keep.next().unwrap_or(true));
                self.devices.retain(|_, _| keep.next().unwrap_or(true));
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
        let last_scan = self.update_processes().and_then(|_| self.scan());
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
        self.processes = (self.list_processes)()?;
        let all: BTreeMap<_, _> =
            self.processes.keys().map(|&pid| (pid, procfs::threads(pid))).collect();
        let mut has_changed = false;
        for (pid, threads) in &all {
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
        self.threads = all;
        Ok(has_changed)
    }

    fn scan(&mut self) -> io::Result<()> {
        let mut new = sockets::dump(sockets::LISTEN)?;
        let listening = new.iter().map(|socket| socket.inode).collect();
        new.retain(|socket| !self.listening.contains(&socket.inode));
        self.listening = listening;
        for port in self.ports.iter_mut().filter(|port| !self.listening.contains(&port.inode)) {
            port.closed.get_or_insert_with(Instant::now);
        }
        if new.iter().any(|socket| socket.uid == self.uid) {
            self.update_processes()?;
            self.add_ports(&new);
        }

        let mut connections = self.destroyed.take();
        if self
            .ports
            .iter()
            .any(|port| port.is_watched() && port.observation.evidence.data_peers.len() < MAX_PEERS)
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
        for port in self.ports.iter_mut().filter(|port| port.is_watched()) {
            let Observation { peers, evidence: Evidence { data_peers, .. }, .. } =
                &mut port.observation;
            for connection in
                connections.iter().filter(|connection| connection.was_accepted_at(port.address))
            {
                if peers.len() < MAX_PEERS {
                    peers.insert(connection.peer.ip());
                }
                if data_peers.len() < MAX_PEERS && connection.has_remote_data() {
                    data_peers.entry(connection.peer.ip()).or_insert(connection.peer);
                }
            }
        }
        self.check_settled();
        Ok(())
    }

    fn add_ports(&mut self, new: &[Socket]) {
        let mut candidates: BTreeMap<_, _> = new.iter().map(|new| (new.inode, new.local)).collect();
        let mut owners = BTreeMap::new();
        for &pid in self.processes.keys() {
            let descriptors = Descriptors::of(pid);
            let of_process = LazyCell::new(|| {
                let process = Process::read_unless_launcher(pid)?;
                Some(self.observe(pid, &process, process.port_transport(), Some(0)))
            });
            for (inode, fd) in &descriptors.sockets {
                let Some(address) = candidates.get(inode) else { continue };
                // A socket that closed while its process was being read may have lost its label.
                let is_ours = descriptors.provider_ports.contains(&address.port());
                let seen = (!is_ours).then(|| of_process.clone()).flatten();
                match seen.filter(|_| procfs::is_still_socket(pid, *fd, *inode)) {
                    Some(seen) => drop(owners.entry(*inode).or_insert((pid, seen))),
                    // Any other process that has it has only inherited it.
                    None => drop(candidates.remove(inode)),
                }
            }
        }
        for (inode, (pid, seen)) in owners {
            let Some(&address) = candidates.get(&inode) else { continue };
            if self.ports.len() >= MAX_OBSERVATIONS {
                // Ports that nobody used make room, so that a long job is watched to its end.
                self.ports
                    .retain(|port| port.closed.is_none() || !port.observation.peers.is_empty());
            }
            if self.ports.len() < MAX_OBSERVATIONS {
                let observation = Observation { port: Some(address.port()), ..seen };
                self.ports.push(Port { inode, pid, address, closed: None, observation });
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
                self.devices.insert(pid, self.observe(pid, &process, transport, None));
            }
        }
    }

    fn observe(
        &self,
        pid: u32,
        process: &Process,
        transport: Transport,
        port: Option<u16>,
    ) -> Observation {
        let evidence = Evidence {
            pid,
            step: self.processes.get(&pid).cloned().flatten(),
            data_peers: BTreeMap::new(),
            bypasses_by_adapter: port.is_none() && process.bypasses_by_adapter(),
            obstacle: process.obstacle(),
            variable: process
                .var(self.variable)
                .map(|value| value.chars().take(MAX_VALUE_CHARS).collect()),
        };
        Observation {
            process: process.to_string(),
            transport,
            port,
            peers: BTreeSet::new(),
            has_remote_ranks: process.has_remote_ranks(),
            evidence,
        }
    }
}

/// The id of the last process or thread that started on this host.
fn newest_pid() -> Option<u32> {
    fs::read_to_string("/proc/loadavg").ok()?.split_whitespace().last()?.parse().ok()
}

fn processor_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}
