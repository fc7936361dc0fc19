//! Starts MPI jobs.

use std::process::Command;

use authkey_io::file_lock::FileLock;

use super::lock::lock_folder;
use super::{Job, dependency, program};

/// Takes a file and a rank's command, for a test of what that rank says as it aborts.
pub const KEEP_STDERR: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/mpi/keep-stderr");

pub const MPIRUN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/mpirun");
pub const TWO_HOSTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/two-hosts");

pub const MPI_LIBRARIES: [&str; 6] =
    ["openmpi4", "openmpi5", "mpich4", "mpich", "mvapich", "intel"];

/// Lets one test at a time run MPI jobs, because a job may keep every processor busy.
pub fn take_turn() -> FileLock {
    lock_folder(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/mpi"))
}

/// `library`'s launcher under `job`, with a time limit. Nothing here picks a transport.
pub fn launcher(job: &Job, library: &str) -> Command {
    let mut command = limited(job);
    let mpiexec = || dependency(&format!("{library}/bin/mpiexec"));
    match library {
        "openmpi4" => command.args(["mpirun.openmpi", "--oversubscribe"]),
        "openmpi5" => command.arg(dependency("openmpi5/bin/mpirun")).arg("--oversubscribe"),
        "intel" => command.env("I_MPI_ROOT", dependency(library)).arg(mpiexec()),
        _ => command.env("MVP_ENABLE_AFFINITY", "0").arg(mpiexec()),
    };
    command
}

/// The launcher on the first of two new hosts, with a rank for each entry of `hosts`, such as `a,a,b`.
pub fn on_hosts(job: &Job, library: &str, hosts: &str) -> Command {
    let mut command = limited(&job.clone().inside([TWO_HOSTS]));
    // Jobs that run at once would race to make and remove Open MPI's session folder. Unlike
    // `TMPDIR`, these settings reach the second host too.
    for name in ["OMPI_MCA_orte_tmpdir_base", "PRTE_MCA_prte_tmpdir_base"] {
        command.env(name, job.audit.parent().unwrap());
    }
    command.args([MPIRUN, library, hosts]);
    command
}

/// The same as [`on_hosts`], with the test program `name` as each rank.
pub fn across(job: &Job, library: &str, hosts: &str, name: &str) -> Command {
    let mut command = on_hosts(job, library, hosts);
    command.arg(program(&format!("{library}/{name}")));
    command
}

/// The time limit and the environment of any MPI tool, whose command line is still to be added.
pub fn limited(job: &Job) -> Command {
    let mut command = job.command("timeout");
    command.args(["-k", "5", "120"]);
    for name in [
        "OMPI_ALLOW_RUN_AS_ROOT",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM",
        "OMPI_MCA_mpi_yield_when_idle",
        "MPIR_CVAR_ENABLE_HEAVY_YIELD",
    ] {
        command.env(name, "1");
    }
    // A test may give the job another home.
    command.env("AUTHKEY_DEPS", dependency("")).env_remove("LD_LIBRARY_PATH");
    command
}
