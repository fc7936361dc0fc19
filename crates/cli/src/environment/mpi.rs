//! What MPI libraries are told. Each ignores the others' variables. `docs/mpi.md` lists them.

use std::env;
use std::path::Path;

type Variable = (&'static str, &'static str);

/// With only `FI_PROVIDER` set, MPI libraries quietly use UCX or their own TCP.
const FORCED: &[Variable] = &[
    // Open MPI's other route to libfabric, pml/cm, has no shared memory, and in 4.1 sends the wrong
    // bytes of a type with an offset.
    ("OMPI_MCA_pml", "ob1"),
    // This mode carries messages as well as one-sided calls.
    ("OMPI_MCA_btl_ofi_mode", "2"),
    // A file's value for the second name would win over the environment's for the first.
    ("OMPI_MCA_opal_common_ofi_provider_include", "authkey"),
    ("OMPI_MCA_btl_ofi_provider_include", "authkey"),
    ("OMPI_MCA_osc", "^ucx"),
    // This is below osc/pt2pt, which only 4.1 has. There osc/rdma over btl/ofi follows a null pointer
    // in MPI_Compare_and_swap (`mca_btl_ofi_acswap`), and no parameter keeps it off that btl.
    ("OMPI_MCA_osc_rdma_priority", "5"),
    // osc/rdma would give a btl atomic operations that it lacks, such as MPI_MAX.
    ("OMPI_MCA_osc_rdma_acc_use_amo", "0"),
    ("OMPI_MCA_coll_hcoll_enable", "0"),
    ("OMPI_MCA_coll_ucc_enable", "0"),
    // MPICH and MVAPICH.
    ("MPIR_CVAR_CH4_NETMOD", "ofi"),
    ("I_MPI_OFI_PROVIDER", "authkey"),
];

/// Open MPI's btls are excluded rather than listed, so that one for GPUs' shared memory stays.
const WITH_SHM: &[Variable] =
    &[("OMPI_MCA_btl", "^tcp,uct,openib,usnic,ugni,portals4"), ("I_MPI_FABRICS", "shm:ofi")];

pub const WITHOUT_SHM: &[Variable] = &[
    ("OMPI_MCA_btl", "self,ofi"),
    // It is lowered rather than excluded, since nothing else can serve MPI_Win_allocate_shared.
    ("OMPI_MCA_osc_sm_priority", "1"),
    ("MPIR_CVAR_NOLOCAL", "1"),
    ("I_MPI_FABRICS", "ofi"),
];

/// The variables that replace the user's.
pub fn forced(shm: bool) -> impl Iterator<Item = Variable> {
    FORCED.iter().chain(if shm { WITH_SHM } else { WITHOUT_SHM }).copied()
}

/// The variables that are set unless the user has set them.
pub fn defaults() -> impl Iterator<Item = (&'static str, String)> {
    // How many microseconds a polling rxm lets a new connection wait. Its own default is 10,000.
    let interval = ("FI_OFI_RXM_CM_PROGRESS_INTERVAL", "500".to_owned());
    // Intel's own libfabric has no ofi_rxm that runs on a plugin.
    let intel = system_libfabric().map(|path| ("I_MPI_OFI_LIBRARY", path));
    [interval].into_iter().chain(intel)
}

/// It is named by its path, because Intel MPI puts its own first in `LD_LIBRARY_PATH`.
fn system_libfabric() -> Option<String> {
    let debian = format!("/usr/lib/{}-linux-gnu", env::consts::ARCH);
    let folders = [&debian, "/usr/lib64", "/usr/lib", "/usr/local/lib"];
    let mut paths = folders.into_iter().map(|folder| format!("{folder}/libfabric.so.1"));
    paths.find(|path| Path::new(path).exists())
}
