//! The cgroups that root has attached to the jobs of a scheduler other than Slurm.
//!
//! An attachment ends with its cgroup. A later cgroup at the same path has another inode.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use authkey_io::file::FileError;
use authkey_proto::JobId;
use serde::{Deserialize, Serialize};

use crate::cgroup::{self, Host, MAX_DEPTH};
use crate::notes;

const NOTE_PREFIX: &str = "cgroup-";

#[derive(Deserialize, Serialize)]
struct Attachment {
    job: JobId,
    folder: PathBuf,
    inode: u64,
    /// The user who moves processes into it.
    manager: u32,
}

impl Attachment {
    fn is_live(&self) -> bool {
        fs::metadata(&self.folder).is_ok_and(|folder| folder.ino() == self.inode)
    }
}

/// Makes the processes in `cgroup` and below it part of `job`, and gives whether that is new. `cgroup`
/// is a folder, or a path as in `/proc/PID/cgroup`. Its `manager` is root unless another is given.
pub fn attach(
    host: &Host,
    job: &JobId,
    cgroup: &Path,
    manager: Option<u32>,
) -> Result<bool, FileError> {
    let below_mount =
        cgroup.strip_prefix(&host.cgroups).or(cgroup.strip_prefix("/")).unwrap_or(cgroup);
    let named = host.cgroups.join(below_mount);
    let fault = |why: &str| FileError::new(&named, why);
    let folder = named.canonicalize().ok().filter(|folder| folder.join("cgroup.procs").exists());
    let folder = folder.ok_or_else(|| {
        fault("there is no such cgroup; attach it once the scheduler has made it")
    })?;
    if !folder.with_file_name("cgroup.procs").exists() {
        return Err(fault("that cgroup has the whole host in it; name the job's own"));
    }
    let manager = manager.unwrap_or(host.root_uid());
    if !cgroup::is_guarded_by(&folder, manager) {
        return Err(fault(&format!(
            "others than uid {manager} can move processes into it; name a cgroup that the job's user can't write to"
        )));
    }
    let mut is_new = true;
    for (path, old) in attachments(host) {
        if !old.is_live() {
            // Another hook may be removing it too.
            let _ = fs::remove_file(path);
        } else if old.job != *job
            && (old.folder.starts_with(&folder) || folder.starts_with(&old.folder))
        {
            return Err(fault(&format!(
                "it overlaps the cgroup of job {}; name this job's own",
                old.job
            )));
        } else if old.folder == folder && old.manager == manager {
            is_new = false;
        }
    }
    let metadata = fs::metadata(&folder).map_err(FileError::at(&folder))?;
    let path = host.notes.join(format!("{NOTE_PREFIX}{}-{}", metadata.dev(), metadata.ino()));
    notes::write(&path, &Attachment { job: job.clone(), folder, inode: metadata.ino(), manager })?;
    Ok(is_new)
}

pub(crate) fn locate(host: &Host, pid: u32) -> Option<JobId> {
    let has_process = |attached: &Attachment| {
        cgroup::find_member(&attached.folder, attached.manager, pid, MAX_DEPTH).is_some()
            && attached.is_live()
    };
    attachments(host).map(|(_, attached)| attached).find(has_process).map(|attached| attached.job)
}

fn attachments(host: &Host) -> impl Iterator<Item = (PathBuf, Attachment)> {
    let entries = fs::read_dir(&host.notes).into_iter().flatten().flatten();
    let ours = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(NOTE_PREFIX));
    ours.filter_map(|entry| Some((entry.path(), notes::read(&entry.path())?)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cgroup::mock::{host_with, set_mode};

    fn job(name: &str) -> JobId {
        name.parse().unwrap()
    }

    #[test]
    fn an_attachment_covers_what_is_below_its_cgroup_and_ends_with_it() {
        let (_scratch, host, task) = host_with("0::/pbs/1.server/task");
        assert_eq!(locate(&host, 9), None);
        let attach = |path: &Path| attach(&host, &job("pbs:1.server"), path, None).unwrap();
        let folder = task.parent().unwrap();
        assert!(attach("/pbs/1.server".as_ref()) && !attach(folder));
        assert_eq!((locate(&host, 9), locate(&host, 8)), (Some(job("pbs:1.server")), None));

        set_mode(&task.join("cgroup.procs"), 0o666);
        assert_eq!(locate(&host, 9), None, "anyone could have moved in");

        fs::rename(folder, folder.with_file_name("gone")).unwrap();
        fs::create_dir(folder).unwrap();
        fs::write(folder.join("cgroup.procs"), "9\n").unwrap();
        set_mode(&folder.join("cgroup.procs"), 0o644);
        assert_eq!(locate(&host, 9), None, "this is a later cgroup");
        assert!(attach(folder));
        assert_eq!((locate(&host, 9), attachments(&host).count()), (Some(job("pbs:1.server")), 1));
    }

    #[test]
    fn a_cgroup_that_is_not_the_jobs_own_is_refused() {
        let (_scratch, host, _) = host_with("0::/pbs/1/task");
        let refusal = |path: &str, manager| {
            attach(&host, &job("pbs:2"), path.as_ref(), manager).unwrap_err().to_string()
        };
        attach(&host, &job("pbs:1"), "pbs/1".as_ref(), None).unwrap();
        assert!(refusal("/pbs/2", None).contains("no such cgroup"));
        assert!(refusal("/", None).contains("the whole host"));
        assert!(refusal("/pbs/1", Some(host.root_uid() + 1)).contains("can move processes"));
        for overlapping in ["/pbs", "/pbs/1", "/pbs/1/task"] {
            assert!(refusal(overlapping, None).contains("job pbs:1"));
        }
    }
}
