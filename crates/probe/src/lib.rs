//! Loads a libfabric and the plugin at run time, and asks what they offer; or an MPI library, to
//! try it.
//!
//! This runs the libraries' code, which may crash or hang, so it belongs in a process of its own.
//! Nothing is unloaded or freed. Only types come from the bindings: no libfabric is linked.

#[expect(unsafe_code, reason = "it calls libfabric's C functions, and reads their results")]
mod libfabric;
#[expect(unsafe_code, reason = "it loads a library, which runs that library's code")]
mod library;
#[expect(unsafe_code, reason = "it calls an MPI library's C functions")]
mod mpi;

pub use crate::libfabric::{Libfabric, MIN_VERSION, Offer, Version, try_plugin};
pub use crate::mpi::run_rank;
