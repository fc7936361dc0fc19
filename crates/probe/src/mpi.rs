//! Acts as a rank of an MPI library that is loaded at run time, so that no compiler is needed.

use std::ffi::{c_char, c_int, c_void};
use std::mem::transmute;
use std::path::Path;
use std::ptr;

use crate::{open, symbol};

/// `MPI_COMM_WORLD` in the ABI that MPICH, MVAPICH and Intel MPI share.
const MPICH_WORLD: c_int = 0x4400_0000;

type Init = unsafe extern "C" fn(*mut c_int, *mut *mut *mut c_char) -> c_int;
type Barrier<Communicator> = unsafe extern "C" fn(Communicator) -> c_int;
type Finalize = unsafe extern "C" fn() -> c_int;

/// Initializes `library`, meets the other ranks in a barrier, and finalizes.
pub fn run_rank(library: &Path) -> Result<(), String> {
    // Open MPI's components look for the library's symbols among the global ones.
    let handle = open(library, libc::RTLD_GLOBAL)?;
    let (init, barrier) = (symbol(handle, c"MPI_Init")?, symbol(handle, c"MPI_Barrier")?);
    let finalize = symbol(handle, c"MPI_Finalize")?;
    let check = |call: &str, status: c_int| match status {
        0 => Ok(()),
        _ => Err(format!("{call} failed with {status}")),
    };
    // SAFETY: these are the types that the standard gives the functions. A communicator is a pointer
    // in the library that has Open MPI's symbol, and an `int` in the others.
    unsafe {
        check("MPI_Init", transmute::<*mut c_void, Init>(init)(ptr::null_mut(), ptr::null_mut()))?;
        let status = match symbol(handle, c"ompi_mpi_comm_world") {
            Ok(world) => transmute::<*mut c_void, Barrier<*mut c_void>>(barrier)(world),
            Err(_) => transmute::<*mut c_void, Barrier<c_int>>(barrier)(MPICH_WORLD),
        };
        check("MPI_Barrier", status)?;
        check("MPI_Finalize", transmute::<*mut c_void, Finalize>(finalize)())
    }
}
