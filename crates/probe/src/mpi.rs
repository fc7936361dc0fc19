//! Acts as a rank of an MPI library that is loaded at run time, so that no compiler is needed.

use std::ffi::{c_char, c_int, c_void};
use std::path::Path;
use std::ptr;

use crate::library::Library;

/// `MPI_COMM_WORLD` in the ABI that MPICH, MVAPICH and Intel MPI share.
const MPICH_WORLD: c_int = 0x4400_0000;

type Init = unsafe extern "C" fn(*mut c_int, *mut *mut *mut c_char) -> c_int;
type Barrier<Communicator> = unsafe extern "C" fn(Communicator) -> c_int;
type Finalize = unsafe extern "C" fn() -> c_int;

/// Initializes `library`, meets the other ranks in a barrier, and finalizes.
pub fn run_rank(library: &Path) -> Result<(), String> {
    // Open MPI's components look for the library's symbols among the global ones.
    let library = Library::open(library, libc::RTLD_GLOBAL)?;
    let check = |call: &str, status: c_int| match status {
        0 => Ok(()),
        _ => Err(format!("{call} failed with {status}")),
    };
    // SAFETY: these are the types that the standard gives the functions. A communicator is a pointer
    // in the library that has Open MPI's symbol, and an `int` in the others.
    unsafe {
        let init: Init = library.symbol("MPI_Init")?;
        let finalize: Finalize = library.symbol("MPI_Finalize")?;
        check("MPI_Init", init(ptr::null_mut(), ptr::null_mut()))?;
        let status = match library.symbol::<*mut c_void>("ompi_mpi_comm_world") {
            Ok(world) => library.symbol::<Barrier<*mut c_void>>("MPI_Barrier")?(world),
            Err(_) => library.symbol::<Barrier<c_int>>("MPI_Barrier")?(MPICH_WORLD),
        };
        check("MPI_Barrier", status)?;
        check("MPI_Finalize", finalize())
    }
}
