//! Guesses which transport a process of the job uses.

use std::path::Path;
use std::{fmt, fs};

use authkey_io::rank;
use serde::{Deserialize, Serialize};

use crate::procfs::{self, Descriptors};

/// The programs of launchers and their daemons, whose own channels don't count. authkey holds the
/// sockets that the job merely inherited.
const LAUNCHERS: &str = "authkey hydra_bstrap_proxy hydra_nameserver hydra_pmi_proxy mpiexec \
                         mpiexec.gforker mpiexec.hydra mpirun mpirun_rsh mpispawn ompi-server \
                         orte-server orted orterun prte prted prterun prun slurmstepd srun";

/// A way around the provider.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub enum Transport {
    Ucx,
    /// `is_named` if the list of btls names it, and doesn't merely leave it in.
    BtlTcp {
        is_named: bool,
    },
    /// One of the providers in this value of `FI_PROVIDER`.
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

pub struct Process {
    pid: u32,
    program: String,
    /// The environment with which the process was started.
    environment: String,
}

impl Process {
    /// Gives `None` for a launcher, and for a process that has gone.
    pub fn read_unless_launcher(pid: u32) -> Option<Self> {
        let path = procfs::read_link(pid, "exe");
        let program = path.trim_end_matches(" (deleted)").rsplit_once('/')?.1.to_owned();
        if LAUNCHERS.split(' ').any(|launcher| launcher == program) {
            return None;
        }
        Some(Self { pid, program, environment: procfs::read(pid, "environ") })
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
        if descriptors.uses_provider() { None } else { descriptors.device.map(Transport::Device) }
    }

    /// Whether it is a rank whose launcher says that there are ranks on other hosts.
    pub fn has_remote_ranks(&self) -> bool {
        let number = |name| self.var(name)?.parse::<u32>().ok();
        let exceeds = |all, local| number(all).zip(number(local)).is_some_and(|(a, b)| a > b);
        exceeds("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
            || exceeds("PMI_SIZE", "MPI_LOCALNRANKS")
            || number("SLURM_STEP_NUM_NODES").is_some_and(|nodes| nodes > 1)
    }

    /// Whether its MPI is sure to use an adapter without the provider, and is not merely slow to start.
    pub fn bypasses_by_adapter(&self) -> bool {
        self.has_remote_ranks()
            && Descriptors::of(self.pid).device.is_some()
            && (self.runs_ucx()
                || (self.has_loaded("/libmpi") && !self.has_loaded("/libauthkey_fi.")))
    }

    /// Why setting MPI's variables would not bring its traffic to the provider.
    pub fn obstacle(&self) -> Option<&'static str> {
        let maps = procfs::read(self.pid, "maps");
        let paths = || maps.lines().filter_map(|line| line.find('/').map(|start| &line[start..]));
        // Open MPI unloads the components that it has not chosen, and libfabric with them.
        let has_ofi_beside = |path: &str| {
            let component = Path::new(path).with_file_name("mca_btl_ofi.so");
            path.contains("/mca_")
                && fs::symlink_metadata(format!("/proc/{}/root{}", self.pid, component.display()))
                    .is_ok()
        };
        if maps.contains("/liboshmem") {
            Some("OpenSHMEM's data goes only by UCX")
        } else if maps.contains("/libnccl") || maps.contains("/librccl") {
            Some("NCCL and RCCL have sockets of their own")
        } else if maps.contains("/libfabric.") || paths().any(has_ofi_beside) {
            None
        } else if maps.contains("/libmpi") {
            Some("its MPI was built without libfabric")
        } else {
            Some("it uses neither libfabric nor an MPI library that is loaded dynamically")
        }
    }

    /// A library may be linked with UCX and never use it. One that does has UCX's thread.
    fn runs_ucx(&self) -> bool {
        let is_async = |thread| procfs::read(self.pid, &format!("task/{thread}/comm")) == "async\n";
        procfs::threads(self.pid).into_iter().any(is_async) && self.has_loaded("/libuct.")
    }

    fn has_loaded(&self, library: &str) -> bool {
        procfs::read(self.pid, "maps").contains(library)
    }

    fn rank(&self) -> Option<u32> {
        rank::VARIABLES.iter().find_map(|name| self.var(name)?.parse().ok())
    }

    pub fn var(&self, name: &str) -> Option<&str> {
        self.environment.split('\0').find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rank = self.rank().map(|rank| format!("rank {rank}, ")).unwrap_or_default();
        write!(f, "{} ({rank}pid {})", self.program, self.pid)
    }
}
