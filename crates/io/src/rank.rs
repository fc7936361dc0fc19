//! Whether a process is a rank of an MPI job, as its launcher tells it.

use std::env;

/// The variables that hold a rank's number: PMIx's, for Open MPI, and PMI's two, for MPICH and its
/// relatives. Slurm sets the same ones.
pub const VARIABLES: [&str; 3] = ["PMIX_RANK", "PMI_RANK", "PMI_ID"];

pub fn own() -> Option<u32> {
    VARIABLES.iter().find_map(|name| env::var(name).ok()?.parse().ok())
}
