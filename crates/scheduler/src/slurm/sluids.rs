//! From 26.05, Slurm names a job's cgroup by its SLUID. Only the job's hooks learn whose that is.

use std::fs;

use authkey_io::file::FileError;

use crate::cgroup::Host;
use crate::notes;

pub fn note(host: &Host, sluid: &str, number: u32) -> Result<(), FileError> {
    if !is_sluid(sluid) {
        return Err(FileError::new(
            &host.notes,
            format!("this release can't read the SLUID {sluid:?}"),
        ));
    }
    notes::write(&host.notes.join(sluid), &number)
}

/// Notes the SLUID in this process's own cgroup, if it has one.
pub fn note_own(host: &Host, number: u32) -> Result<(), FileError> {
    let path = host.proc.join("self/cgroup");
    let lines = fs::read_to_string(&path).map_err(FileError::at(&path))?;
    let job = lines.split_once("slurmstepd.scope/").and_then(|(_, rest)| rest.split('/').next());
    job.filter(|name| is_sluid(name)).map_or(Ok(()), |sluid| note(host, sluid, number))
}

/// It goes by the number, because a requeued job has its next SLUID by the time of its epilog.
pub fn forget(host: &Host, number: u32) {
    for entry in fs::read_dir(&host.notes).into_iter().flatten().flatten() {
        if entry.file_name().to_str().and_then(|name| job_of(host, name)) == Some(number) {
            // Slurm may run two epilogs at once.
            let _ = fs::remove_file(entry.path());
        }
    }
}

pub(super) fn job_of(host: &Host, sluid: &str) -> Option<u32> {
    is_sluid(sluid).then(|| notes::read(&host.notes.join(sluid)))?
}

/// The form is that of `print_sluid` in Slurm's `sluid.c`.
pub(super) fn is_sluid(name: &str) -> bool {
    name.len() == 14 && name.starts_with('s') && name.bytes().all(|c| c.is_ascii_alphanumeric())
}
