//! Finds the Slurm job that a process is in, by its cgroup.
//!
//! A cgroup counts only if root alone can move processes into it. Under version 1 a step's folder
//! is its user's, who could make a cgroup in it and move any process of theirs there.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::interface::JobStep;

/// How far below a job's folder a task may be.
const MAX_DEPTH: usize = 6;
/// Slurm makes one for each task.
const MAX_CGROUPS_PER_STEP: usize = 8192;

/// The cgroup file systems under one mount point.
#[derive(Debug)]
pub struct Cgroups<'a>(pub &'a Path);

impl Cgroups<'_> {
    /// The folders in which Slurm keeps its jobs' cgroups, of either version.
    fn slurm_folders(&self) -> Vec<PathBuf> {
        let tops = ["freezer", "system.slice"].map(|top| self.0.join(top));
        let all = tops.iter().flat_map(|top| folders(top));
        all.filter(|folder| self.path_below_slurm(folder).is_some()).collect()
    }

    /// The job that the process `pid` is in. `proc` is where procfs is mounted.
    pub fn locate(&self, proc: &Path, pid: u32) -> Option<JobStep> {
        match fs::read_to_string(proc.join(format!("{pid}/cgroup"))) {
            Ok(lines) => lines.lines().find_map(|line| self.job_step(&self.folder(line)?)),
            // `hidepid` hides other users' processes, but not the members of a cgroup.
            Err(_) => {
                self.slurm_folders().iter().find_map(|top| self.search(top, &pid.to_string(), 0))
            }
        }
    }

    /// The processes of the job `number`, each with its step. Unlike [`locate`](Self::locate) this
    /// takes any cgroup below the job's, since being in one gives no right here.
    pub fn processes(&self, number: u32, uid: u32) -> BTreeMap<u32, Option<String>> {
        let names = [format!("job_{number}"), format!("uid_{uid}/job_{number}")];
        let mut all = BTreeMap::new();
        for top in self.slurm_folders() {
            for step_folder in names.iter().flat_map(|name| folders(&top.join(name))) {
                let step = step_folder.file_name().and_then(|name| step_name(name.to_str()?));
                let mut pending = vec![step_folder.clone()];
                for _ in 0..MAX_CGROUPS_PER_STEP {
                    let Some(folder) = pending.pop() else { break };
                    let members =
                        fs::read_to_string(folder.join("cgroup.procs")).unwrap_or_default();
                    let pids = members.lines().filter_map(|pid| pid.parse().ok());
                    all.extend(pids.map(|pid| (pid, step.map(Into::into))));
                    pending.extend(folders(&folder));
                }
            }
        }
        all
    }

    /// The folder that a line of `/proc/PID/cgroup` names, if its hierarchy is one that Slurm uses.
    fn folder(&self, line: &str) -> Option<PathBuf> {
        let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
        match controllers {
            "" => Some(self.0.join(path)).filter(|_| path.starts_with("system.slice/")),
            "freezer" => Some(self.0.join("freezer").join(path)),
            _ => None,
        }
    }

    fn search(&self, folder: &Path, pid: &str, depth: usize) -> Option<JobStep> {
        if depth > MAX_DEPTH + 2 || !self.only_root_can_join(folder) {
            return None;
        }
        let members = fs::read_to_string(folder.join("cgroup.procs")).unwrap_or_default();
        if members.lines().any(|member| member == pid) {
            return self.job_step(folder);
        }
        folders(folder).iter().find_map(|below| self.search(below, pid, depth + 1))
    }

    fn job_step(&self, folder: &Path) -> Option<JobStep> {
        let (job, rest) = match &self.path_below_slurm(folder)?[..] {
            [user, job, rest @ ..] if user.starts_with("uid_") => (*job, rest.to_vec()),
            [job, rest @ ..] => (*job, rest.to_vec()),
            [] => return None,
        };
        let step = rest.first().and_then(|folder| step_name(folder));
        let number = job.strip_prefix("job_")?.parse().ok()?;
        let is_trusted = rest.len() <= MAX_DEPTH && self.only_root_can_join(folder);
        is_trusted.then(|| JobStep { number, step: step.map(Into::into) })
    }

    /// What follows Slurm's own folder in the path of `folder`. Some builds add the node's name.
    fn path_below_slurm<'a>(&self, folder: &'a Path) -> Option<Vec<&'a str>> {
        let names: Vec<_> = folder.strip_prefix(self.0).ok()?.to_str()?.split('/').collect();
        let is_slurms = match names[..] {
            ["freezer", name, ..] => name == "slurm" || name.starts_with("slurm_"),
            ["system.slice", name, ..] => {
                name == "slurmstepd.scope" || name.ends_with("_slurmstepd.scope")
            }
            _ => false,
        };
        (is_slurms && !names.contains(&"..")).then(|| names[2..].to_vec())
    }

    /// Root is whoever owns the mount point.
    fn only_root_can_join(&self, folder: &Path) -> bool {
        let Ok(mount) = fs::metadata(self.0) else { return false };
        fs::metadata(folder.join("cgroup.procs"))
            .is_ok_and(|members| members.uid() == mount.uid() && members.mode() & 0o022 == 0)
    }
}

fn step_name(folder: &str) -> Option<&str> {
    let is_plain =
        |step: &&str| step.len() <= 32 && step.bytes().all(|c| c.is_ascii_alphanumeric());
    folder.strip_prefix("step_").filter(is_plain)
}

fn folders(parent: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    folders.map(|entry| entry.path()).collect()
}

#[cfg(test)]
mod tests {
    use std::fs::Permissions;
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    /// Where process 9 is found with `/proc` and without, if it is in `line`'s cgroup.
    fn locate(line: &str, mode: u32) -> Option<(u32, Option<String>)> {
        let scratch = tempfile::tempdir().unwrap();
        let (top, proc) = (scratch.path().join("cgroup"), scratch.path().join("proc"));
        let (controllers, path) = line.split_once(':').unwrap().1.split_once(":/").unwrap();
        let folder = top.join(controllers).join(path);
        fs::create_dir_all(&folder).unwrap();
        for above in folder.ancestors().take_while(|path| path.starts_with(&top)) {
            let (members, is_ours) = (above.join("cgroup.procs"), above == folder);
            fs::write(&members, if is_ours { "1\n9\n" } else { "19\n99\n" }).unwrap();
            fs::set_permissions(
                members,
                Permissions::from_mode(if is_ours { mode } else { 0o644 }),
            )
            .unwrap();
        }
        let hidden = Cgroups(&top).locate(&proc, 9);
        fs::create_dir_all(proc.join("9")).unwrap();
        fs::write(proc.join("9/cgroup"), format!("9:name=systemd:/\n{line}\n")).unwrap();
        assert_eq!(Cgroups(&top).locate(&proc, 9), hidden, "{line}");
        hidden.map(|found| (found.number, found.step))
    }

    #[test]
    fn slurms_cgroups_name_the_job_and_the_step() {
        for (line, step) in [
            ("6:freezer:/slurm/uid_1/job_5/step_0", "0"),
            ("6:freezer:/slurm_n1/uid_1/job_5/step_batch/job_6", "batch"),
            ("0::/system.slice/slurmstepd.scope/job_5/step_extern/user/task_0", "extern"),
            ("0::/system.slice/n2_slurmstepd.scope/job_5/step_12/user/task_special", "12"),
        ] {
            assert_eq!(locate(line, 0o644), Some((5, Some(step.into()))));
            assert_eq!(locate(line, 0o666), None, "anyone could have moved in");
        }
    }

    #[test]
    fn a_similar_path_outside_slurms_cgroups_is_no_job() {
        for line in [
            "0::/user.slice/user@1.service/system.slice/slurmstepd.scope/job_5/step_0",
            "0::/system.slice/other.scope/job_5/step_0",
            "0::/system.slice/slurmstepd.scope/system",
            "6:freezer:/mine/slurm/uid_1/job_5/step_0",
            "6:freezer:/slurm/uid_1/job_5x",
            "4:memory:/slurm/uid_1/job_5/step_0",
        ] {
            assert_eq!(locate(line, 0o644), None, "{line}");
        }
    }
}
