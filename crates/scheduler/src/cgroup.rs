//! Reads the cgroup file systems: who is in a cgroup, and who could have put them there.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use authkey_cluster::config::Config;

use crate::notes;

/// How far below a job's cgroup a process may be.
pub(crate) const MAX_DEPTH: usize = 6;

/// Where a host shows its processes and their jobs.
#[derive(Clone, Debug)]
pub struct Host {
    /// The mount point of cgroups. Whoever owns it counts as root.
    pub cgroups: PathBuf,
    pub proc: PathBuf,
    /// The folder of the hooks' [notes].
    pub notes: PathBuf,
}

impl Host {
    pub fn new(config: &Config) -> Self {
        Self {
            cgroups: config.agent.cgroups.clone(),
            proc: "/proc".into(),
            notes: notes::FOLDER.into(),
        }
    }

    pub(crate) fn root_uid(&self) -> u32 {
        fs::metadata(&self.cgroups).map_or(0, |mount| mount.uid())
    }
}

/// Whether nobody but `uid` and root can move a process into the cgroup.
pub(crate) fn is_guarded_by(folder: &Path, uid: u32) -> bool {
    only_writer(&folder.join("cgroup.procs")) == Some(uid)
}

/// The owner of a file, unless others can write to it too.
pub(crate) fn only_writer(path: &Path) -> Option<u32> {
    let file = fs::metadata(path).ok()?;
    (file.mode() & 0o022 == 0).then(|| file.uid())
}

pub(crate) fn members(folder: &Path) -> Vec<u32> {
    let lines = fs::read_to_string(folder.join("cgroup.procs")).unwrap_or_default();
    lines.lines().filter_map(|pid| pid.parse().ok()).collect()
}

/// The cgroup that has the process, among those that `uid` guards up to `depth` below `folder`.
pub(crate) fn find_member(folder: &Path, uid: u32, pid: u32, depth: usize) -> Option<PathBuf> {
    if !is_guarded_by(folder, uid) {
        return None;
    }
    if members(folder).contains(&pid) {
        return Some(folder.into());
    }
    let depth = depth.checked_sub(1)?;
    subfolders(folder).iter().find_map(|below| find_member(below, uid, pid, depth))
}

pub(crate) fn subfolders(parent: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    folders.map(|entry| entry.path()).collect()
}

#[cfg(test)]
pub(crate) mod mock {
    use std::fs::Permissions;
    use std::os::unix::fs::PermissionsExt;

    use tempfile::TempDir;

    use super::*;

    /// A host whose process 9 is in the cgroup that `line` of `/proc/9/cgroup` names, and that cgroup.
    pub(crate) fn host_with(line: &str) -> (TempDir, Host, PathBuf) {
        let scratch = tempfile::tempdir().unwrap();
        let [cgroups, proc, notes] =
            ["cgroup", "proc", "notes"].map(|name| scratch.path().join(name));
        let (controllers, path) = line.split_once(':').unwrap().1.split_once(":/").unwrap();
        let top = cgroups.join(controllers);
        let folder = top.join(path);
        fs::create_dir_all(&folder).unwrap();
        for above in folder.ancestors().take_while(|path| path.starts_with(&top)) {
            fs::write(
                above.join("cgroup.procs"),
                if above == folder { "1\n9\n" } else { "19\n99\n" },
            )
            .unwrap();
            set_mode(above, 0o755);
            set_mode(&above.join("cgroup.procs"), 0o644);
        }
        fs::create_dir_all(proc.join("9")).unwrap();
        fs::write(proc.join("9/cgroup"), format!("9:name=systemd:/\n{line}\n")).unwrap();
        (scratch, Host { cgroups, proc, notes }, folder)
    }

    pub(crate) fn set_mode(path: &Path, mode: u32) {
        fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
    }
}
