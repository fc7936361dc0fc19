//! What `/proc` shows of a job's process. One that has gone, or hides itself, shows nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::{fmt, fs, io};

use authkey_io::{listener_label, rank};
use serde::{Deserialize, Serialize};

/// The programs of launchers and their daemons, whose own channels don't count. Ours has the sockets
/// that the job merely inherited.
const LAUNCHERS: &str = "authkey hydra_bstrap_proxy hydra_nameserver hydra_pmi_proxy mpiexec \
                         mpiexec.gforker mpiexec.hydra mpirun mpirun_rsh mpispawn ompi-server \
                         orte-server orted orterun prte prted prterun prun srun";
/// The devices through which a process reaches a fast fabric.
const DEVICES: [&str; 4] = ["/dev/infiniband/uverbs", "/dev/hfi1", "/dev/ipath", "/dev/cxi"];

/// A way around the provider.
#[derive(Debug, Deserialize, PartialEq, Serialize)]
pub enum Transport {
    Ucx,
    /// `is_named` if the list of btls names it, and doesn't merely leave it in.
    BtlTcp {
        is_named: bool,
    },
    /// One of those that `FI_PROVIDER` names.
    Provider(String),
    Sockets,
    Device(String),
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ucx => write!(f, "UCX"),
            Self::BtlTcp { .. } => write!(f, "Open MPI's btl/tcp"),
            Self::Provider(list) => write!(f, "TCP sockets under FI_PROVIDER={list}"),
            Self::Sockets => write!(f, "TCP sockets of its own"),
            Self::Device(path) => write!(f, "the adapter {path}"),
        }
    }
}

/// This process and its descendants, parents first, each with its threads.
pub fn descendants() -> io::Result<Vec<(u32, Vec<u32>)>> {
    // A kernel may be built without these files.
    fs::metadata("/proc/thread-self/children")?;
    let (mut all, mut next) = (vec![(std::process::id(), Vec::new())], 0);
    while let Some(&(pid, _)) = all.get(next) {
        let threads: Vec<_> = numbered(format!("/proc/{pid}/task")).collect();
        for thread in &threads {
            let children = text(format!("/proc/{pid}/task/{thread}/children"));
            all.extend(children.split_whitespace().flat_map(str::parse).map(|it| (it, Vec::new())));
        }
        all[next].1 = threads;
        next += 1;
    }
    Ok(all)
}

/// What a process has open.
#[derive(Default)]
pub struct Descriptors {
    /// Each socket's descriptor, by its inode.
    pub sockets: BTreeMap<u32, u32>,
    /// The provider's ports.
    pub labels: BTreeSet<u16>,
    device: Option<String>,
}

impl Descriptors {
    pub fn of(pid: u32) -> Self {
        let mut all = Self::default();
        for fd in numbered(format!("/proc/{pid}/fd")) {
            let link = link(format!("/proc/{pid}/fd/{fd}"));
            if let Some(inode) = socket_inode(&link) {
                all.sockets.insert(inode, fd);
            } else if let Some(port) = listener_label::port(&link) {
                all.labels.insert(port);
            } else if DEVICES.iter().any(|device| link.starts_with(device)) {
                all.device = Some(link);
            }
        }
        all
    }

    pub fn uses_provider(&self) -> bool {
        self.labels.contains(&listener_label::IN_USE)
    }
}

/// Whether a descriptor is still this socket.
pub fn holds(pid: u32, fd: u32, inode: u32) -> bool {
    socket_inode(&link(format!("/proc/{pid}/fd/{fd}"))) == Some(inode)
}

pub struct Process {
    pid: u32,
    /// Its program's.
    name: String,
    /// As it was started.
    environment: String,
}

impl Process {
    pub fn read(pid: u32) -> Option<Self> {
        let program = link(format!("/proc/{pid}/exe"));
        let name = program.trim_end_matches(" (deleted)").rsplit_once('/')?.1.to_owned();
        Some(Self { pid, name, environment: text(format!("/proc/{pid}/environ")) })
    }

    pub fn is_launcher(&self) -> bool {
        LAUNCHERS.split(' ').any(|launcher| launcher == self.name)
    }

    /// What a port of this process is likely to serve, if it is not the provider's.
    pub fn port_transport(&self) -> Transport {
        if self.runs_ucx() {
            return Transport::Ucx;
        }
        let names_tcp = |list: &str| list.split(',').any(|name| name == "tcp");
        let btls = self.var("OMPI_MCA_btl").unwrap_or("^");
        let excluded = btls.strip_prefix('^');
        let admits_tcp = excluded.map_or(names_tcp(btls), |excluded| !names_tcp(excluded));
        if admits_tcp && self.has_loaded("/libopen-pal.") {
            return Transport::BtlTcp { is_named: excluded.is_none() };
        }
        match self.var("FI_PROVIDER").unwrap_or_default() {
            list if list != "authkey" && self.has_loaded("/libfabric.") => {
                Transport::Provider(list.chars().take(100).collect())
            }
            _ => Transport::Sockets,
        }
    }

    /// The transport of a rank that may reach other hosts without TCP.
    pub fn portless_transport(&self) -> Option<Transport> {
        self.rank()?;
        if self.runs_ucx() {
            return Some(Transport::Ucx);
        }
        // libfabric opens every adapter, whichever the provider then uses.
        let descriptors = Descriptors::of(self.pid);
        descriptors.device.clone().filter(|_| !descriptors.uses_provider()).map(Transport::Device)
    }

    /// Whether it is a rank whose launcher says that there are ranks on other hosts.
    pub fn has_remote_ranks(&self) -> bool {
        let number = |name| self.var(name)?.parse::<u32>().ok();
        let sizes = [
            ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
            ("PMI_SIZE", "MPI_LOCALNRANKS"),
        ];
        sizes
            .into_iter()
            .any(|(all, here)| number(all).zip(number(here)).is_some_and(|(all, here)| all > here))
    }

    /// A library may be linked with UCX and never use it. One that does has UCX's thread.
    fn runs_ucx(&self) -> bool {
        let tasks = format!("/proc/{}/task", self.pid);
        let mut names =
            numbered(tasks.clone()).map(|thread| text(format!("{tasks}/{thread}/comm")));
        names.any(|name| name == "async\n") && self.has_loaded("/libuct.")
    }

    fn has_loaded(&self, library: &str) -> bool {
        text(format!("/proc/{}/maps", self.pid)).contains(library)
    }

    fn rank(&self) -> Option<u32> {
        rank::VARIABLES.iter().find_map(|name| self.var(name)?.parse().ok())
    }

    fn var(&self, name: &str) -> Option<&str> {
        self.environment.split('\0').find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rank = self.rank().map(|rank| format!("rank {rank}, ")).unwrap_or_default();
        write!(f, "{} ({rank}pid {})", self.name, self.pid)
    }
}

fn socket_inode(link: &str) -> Option<u32> {
    link.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
}

fn numbered(folder: String) -> impl Iterator<Item = u32> {
    let entries = fs::read_dir(folder).into_iter().flatten();
    entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

fn link(path: String) -> String {
    fs::read_link(path).unwrap_or_default().to_string_lossy().into_owned()
}

fn text(path: String) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}
