//! The SPANK plugin with which Slurm runs the hooks that are installed beside it.
//!
//! It does what `Prolog`, `TaskProlog` and `Epilog` would, and leaves those settings to the site. Unlike
//! a `TaskProlog`, it also works for a task that another plugin has put in a container.

mod hooks;
mod slurm;
mod version;

use std::ffi::{c_char, c_int};
use std::io::{self, Write};
use std::panic::{self, AssertUnwindSafe};

use crate::slurm::{Handle, Task};

#[unsafe(export_name = "plugin_name")]
static NAME: [u8; 8] = *b"authkey\0";
#[unsafe(export_name = "plugin_type")]
static TYPE: [u8; 6] = *b"spank\0";

type Arguments = *mut *mut c_char;

#[unsafe(no_mangle)]
extern "C" fn slurm_spank_job_prolog(_: Handle, _: c_int, _: Arguments) -> c_int {
    guard(|| hooks::run_for_job("prolog"))
}

#[unsafe(no_mangle)]
extern "C" fn slurm_spank_job_epilog(_: Handle, _: c_int, _: Arguments) -> c_int {
    guard(|| hooks::run_for_job("epilog"))
}

/// Slurm calls this in a task's process, as root, before any plugin's `task_init`.
#[unsafe(no_mangle)]
extern "C" fn slurm_spank_task_init_privileged(handle: Handle, _: c_int, _: Arguments) -> c_int {
    // SAFETY: Slurm has passed the handle to this call, which the task does not outlive.
    guard(|| hooks::prepare_task(&unsafe { Task::new(handle) }))
}

/// The process is its user's by now.
#[unsafe(no_mangle)]
extern "C" fn slurm_spank_task_init(handle: Handle, _: c_int, _: Arguments) -> c_int {
    // SAFETY: Slurm has passed the handle to this call, which the task does not outlive.
    guard(|| hooks::run_for_task(&mut unsafe { Task::new(handle) }))
}

/// After a failure, Slurm does not run the task or the job.
fn guard(call: impl FnOnce() -> io::Result<()>) -> c_int {
    match panic::catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(())) => 0,
        Ok(Err(why)) => {
            // If stderr is closed there is nobody to tell.
            let _ = writeln!(io::stderr(), "authkey: {why}");
            -1
        }
        Err(_) => -1,
    }
}
