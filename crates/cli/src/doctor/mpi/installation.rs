//! What an MPI's own tool says about its installation.

use std::path::PathBuf;

pub struct Installation {
    pub name: String,
    /// Why it can't use libfabric at all, and how to build one that can.
    pub unsupported: Option<(String, &'static str)>,
    /// The file that calls libfabric.
    pub libfabric_user: PathBuf,
    /// The libfabric that it loads by its path, if it is not linked with one.
    pub libfabric: Option<PathBuf>,
    /// The MPI library itself, if its tool is not linked with it.
    pub library: Option<PathBuf>,
    pub bypasses: Vec<Bypass>,
}

/// A setting that would take traffic around the provider.
pub struct Bypass {
    pub variable: &'static str,
    /// The value that `authkey run` sets.
    pub forced: &'static str,
    pub value: Option<String>,
}
