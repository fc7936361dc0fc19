//! Finds the Slurm job that a process is in, and the processes of a job, by their cgroups.
//!
//! Slurm keeps its jobs below a *top* folder, which `CgroupSlice=` or a container can put anywhere. So
//! a top is known by its name, and counts only if root alone controls the path to it. Under version 1
//! a step's folder is its user's, so a process's own cgroup must be guarded by root too.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, Instant};

use super::sluids;
use crate::cgroup::{self, Host, MAX_DEPTH, subfolders};

/// How far below the mount point a top may be. A pod's container under Kubernetes is at depth 5.
const MAX_TOP_DEPTH: usize = 10;
/// The search for tops reads all of root's cgroups, so its result is kept for this long.
const TOP_LIFETIME: Duration = Duration::from_secs(10);
/// Slurm makes one for each task.
const MAX_CGROUPS_PER_STEP: usize = 8192;

/// The number of the job that the process is in, and its step.
pub(crate) fn locate(host: &Host, pid: u32) -> Option<(u32, Option<String>)> {
    let root = host.root_uid();
    // `hidepid` hides other users' processes, and a container's paths may not be those of its mounts.
    // Neither affects the list of a cgroup's members.
    let search =
        || tops(host).iter().find_map(|top| cgroup::find_member(top, root, pid, MAX_DEPTH + 2));
    let shown = shown_cgroup(host, pid).filter(|folder| cgroup::members(folder).contains(&pid));
    let folder = shown.or_else(search).filter(|folder| cgroup::is_guarded_by(folder, root))?;

    let top = folder
        .ancestors()
        .take_while(|above| *above != host.cgroups)
        .filter(|above| is_top(host, above))
        .last()?;
    let mut path_to_top = top.ancestors().take_while(|above| *above != host.cgroups);
    let names: Vec<_> = folder.strip_prefix(top).ok()?.to_str()?.split('/').collect();
    let (job, rest) = names[usize::from(names[0].starts_with("uid_"))..].split_first()?;
    let step = rest.first().and_then(|folder| step_name(folder));
    let is_trusted =
        rest.len() <= MAX_DEPTH && path_to_top.all(|above| is_controlled_by(above, root));
    is_trusted.then_some((job_number(host, job)?, step.map(Into::into)))
}

/// The processes of one job.
#[derive(Debug)]
pub struct JobCgroups {
    host: Host,
    number: u32,
    uid: u32,
    tops: Vec<PathBuf>,
    searched: Instant,
}

impl JobCgroups {
    pub fn new(host: Host, number: u32, uid: u32) -> Self {
        Self { host, number, uid, tops: Vec::new(), searched: Instant::now() }
    }

    /// Each comes with its step. Unlike [`locate`] this takes any cgroup below the job's, since being in
    /// one gives no right here.
    pub fn processes(&mut self) -> BTreeMap<u32, Option<String>> {
        if self.tops.is_empty() || self.searched.elapsed() > TOP_LIFETIME {
            (self.tops, self.searched) = (tops(&self.host), Instant::now());
        }
        let parents =
            self.tops.iter().flat_map(|top| [top.clone(), top.join(format!("uid_{}", self.uid))]);
        let jobs = parents.flat_map(|parent| subfolders(&parent));
        let ours = jobs.filter(|job| job_number(&self.host, name_of(job)) == Some(self.number));
        let mut all = BTreeMap::new();
        for step_folder in ours.flat_map(|job| subfolders(&job)) {
            let step = step_name(name_of(&step_folder));
            let mut pending = vec![step_folder.clone()];
            for _ in 0..MAX_CGROUPS_PER_STEP {
                let Some(folder) = pending.pop() else { break };
                all.extend(
                    cgroup::members(&folder).into_iter().map(|pid| (pid, step.map(Into::into))),
                );
                pending.extend(subfolders(&folder));
            }
        }
        all
    }
}

/// The root of the hierarchy in which Slurm tracks processes.
fn hierarchy(host: &Host) -> PathBuf {
    if is_version_2(host) { host.cgroups.clone() } else { host.cgroups.join("freezer") }
}

fn is_version_2(host: &Host) -> bool {
    host.cgroups.join("cgroup.procs").exists()
}

/// The process's cgroup in that hierarchy, as `/proc` names it.
fn shown_cgroup(host: &Host, pid: u32) -> Option<PathBuf> {
    let lines = fs::read_to_string(host.proc.join(format!("{pid}/cgroup"))).ok()?;
    let start = if is_version_2(host) { ":/" } else { "freezer:/" };
    let path =
        Path::new(lines.lines().find_map(|line| line.split_once(':')?.1.strip_prefix(start))?);
    let is_plain = path.components().all(|name| matches!(name, Component::Normal(_)));
    is_plain.then(|| hierarchy(host).join(path))
}

fn tops(host: &Host) -> Vec<PathBuf> {
    let (root, mut level, mut tops) = (host.root_uid(), vec![hierarchy(host)], Vec::new());
    for _ in 0..MAX_TOP_DEPTH {
        let below = level.iter().flat_map(|folder| subfolders(folder));
        let found: Vec<_>;
        (found, level) = below
            .filter(|folder| is_controlled_by(folder, root))
            .partition(|folder| is_top(host, folder));
        tops.extend(found);
    }
    tops
}

/// Some builds add the node's name.
fn is_top(host: &Host, folder: &Path) -> bool {
    let name = name_of(folder);
    let is_of_version_1 = name == "slurm" || name.starts_with("slurm_");
    name == "slurmstepd.scope"
        || name.ends_with("_slurmstepd.scope")
        || (is_of_version_1 && !is_version_2(host))
}

/// Whether only `uid` can add processes or cgroups to `folder`.
fn is_controlled_by(folder: &Path, uid: u32) -> bool {
    cgroup::only_writer(folder) == Some(uid) && cgroup::is_guarded_by(folder, uid)
}

fn job_number(host: &Host, folder: &str) -> Option<u32> {
    folder
        .strip_prefix("job_")
        .map_or_else(|| sluids::job_of(host, folder), |number| number.parse().ok())
}

fn step_name(folder: &str) -> Option<&str> {
    let is_plain =
        |step: &&str| step.len() <= 32 && step.bytes().all(|c| c.is_ascii_alphanumeric());
    folder.strip_prefix("step_").filter(is_plain)
}

fn name_of(folder: &Path) -> &str {
    folder.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cgroup::mock::{host_with, set_mode};

    /// Where process 9 is found, which must not depend on what `/proc` shows.
    fn found(host: &Host) -> Option<(u32, String)> {
        let (shown, file) = (locate(host, 9), host.proc.join("9/cgroup"));
        let lines = fs::read(&file).unwrap();
        for other_view in ["", "6:freezer:/\n0::/\n", "6:freezer:/../a\n0::/../a\n"] {
            fs::write(&file, other_view).unwrap();
            assert_eq!(locate(host, 9), shown);
        }
        fs::write(&file, lines).unwrap();
        shown.map(|(number, step)| (number, step.unwrap_or_default()))
    }

    #[test]
    fn slurms_cgroups_name_the_job_and_the_step() {
        let rows = include_str!("../../tests/fixtures/cgroups.txt").lines();
        for row in rows.filter(|row| !row.is_empty() && !row.starts_with('#')) {
            let [number, step, line] = row.split_whitespace().collect::<Vec<_>>()[..] else {
                panic!("{row}")
            };
            let ((_scratch, host, folder), number) = (host_with(line), number.parse().unwrap());
            if let Some(sluid) = line.split('/').find(|name| sluids::is_sluid(name)) {
                assert_eq!(found(&host), None, "no prolog has run");
                sluids::note(&host, sluid, number).unwrap();
                sluids::forget(&host, number + 1);
            }
            assert_eq!(found(&host), Some((number, step.into())), "{line}");
            let step_of =
                |number| JobCgroups::new(host.clone(), number, 20001).processes().remove(&9);
            assert_eq!(
                (step_of(number), step_of(number + 1)),
                (Some(Some(step.into())), None),
                "{line}"
            );

            set_mode(&folder.join("cgroup.procs"), 0o666);
            assert_eq!(found(&host), None, "anyone could have moved in");
            sluids::forget(&host, number);
            assert_eq!(fs::read_dir(&host.notes).into_iter().flatten().count(), 0);
        }
    }

    #[test]
    fn a_top_counts_only_if_root_controls_the_path_to_it() {
        let (_scratch, host, _) =
            host_with("0::/user.slice/user@1.service/slurmstepd.scope/job_5/step_0");
        assert!(found(&host).is_some());
        set_mode(&host.cgroups.join("user.slice/user@1.service"), 0o777);
        assert_eq!(found(&host), None);
    }

    #[test]
    fn a_similar_path_outside_slurms_cgroups_is_no_job() {
        for line in [
            "0::/system.slice/other.scope/job_5/step_0",
            "0::/system.slice/slurmstepd.scope/system",
            "0::/slurm/uid_1/job_5/step_0",
            "6:freezer:/slurm/uid_1",
            "6:freezer:/slurm/uid_1/job_5x",
            "4:memory:/slurm/uid_1/job_5/step_0",
        ] {
            assert_eq!(found(&host_with(line).1), None, "{line}");
        }
    }
}
