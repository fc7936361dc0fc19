//! Whether Slurm runs our hooks, and has the partitions that the configuration names.

use std::path::{Path, PathBuf};

use authkey_cluster::config::Config;
use authkey_scheduler::slurm::site;

use super::finding::Finding;
use crate::input::read_text;

const MAX_SCRIPT_LEN: u64 = 1 << 20;
/// Slurm's settings, each with the name of our hook for it.
const HOOKS: [(&str, &str); 5] = [
    ("PrologSlurmctld", "prolog-ctld"),
    ("Prolog", "prolog"),
    ("TaskProlog", "task-prolog"),
    ("Epilog", "epilog"),
    (HEALTH_CHECK, "health"),
];
const HEALTH_CHECK: &str = "HealthCheckProgram";
/// Our SPANK plugin, and the hooks that it runs.
const PLUGIN: &str = "authkey/slurm/spank.so";
const PLUGINS_HOOKS: [&str; 3] = ["prolog", "task-prolog", "epilog"];
const ADD_PLUGIN: &str = "end plugstack.conf with `required /usr/lib/authkey/slurm/spank.so`";
const MAX_INCLUDE_DEPTH: usize = 4;

/// There is no finding on a host of no cluster, or where Slurm can't be asked.
pub fn check(config: &Config) -> Vec<Finding> {
    let Some(Ok(settings)) =
        config.cluster.authority.as_ref().map(|_| site::settings(&config.slurm))
    else {
        return Vec::new();
    };
    let mut findings = check_hooks(&settings);
    let partitions = site::partitions(&config.slurm).ok();
    let unknown = partitions.and_then(|known| config.slurm.unknown_partition(&known));
    findings.extend(unknown.map(|why| Finding::from_error("config", why, "mend it")));
    findings
}

fn check_hooks(settings: &[(String, String)]) -> Vec<Finding> {
    let values = |name: &'static str| {
        settings.iter().filter(move |(key, _)| key == name).map(|(_, value)| value)
    };
    let beside_settings =
        values("SLURM_CONF").map(|path| Path::new(path).with_file_name("plugstack.conf"));
    let stack = values("PlugStackConfig").map(PathBuf::from).chain(beside_settings).next();
    let plugins = stack.map(|path| spank_plugins(&path, MAX_INCLUDE_DEPTH)).unwrap_or_default();
    let ours = plugins.iter().position(|plugin| plugin.ends_with(PLUGIN));
    let mut findings = Vec::new();
    if let Some(pyxis) = plugins.iter().position(|plugin| plugin.contains("pyxis")) {
        if values("TaskProlog").any(|path| runs_hook(path.as_ref(), "task-prolog") == Some(true)) {
            let why = "under pyxis, TaskProlog runs inside the container, which lacks authkey's";
            findings.push(Finding::problem(
                "hooks",
                why,
                format!("take it out of TaskProlog, and {ADD_PLUGIN}"),
            ));
        } else if ours.is_some_and(|ours| ours < pyxis) {
            let why =
                "pyxis comes after authkey's plugin, so an image's settings can override authkey's";
            findings.push(Finding::problem("hooks", why, ADD_PLUGIN));
        }
    }
    let runs_plugins_prolog = !values("PrologFlags").any(|flags| flags.contains("RunInJob"));
    for (setting, hook) in HOOKS {
        let is_plugins =
            PLUGINS_HOOKS.contains(&hook) && (runs_plugins_prolog || hook == "task-prolog");
        let verdicts: Vec<_> = values(setting).map(|path| runs_hook(path.as_ref(), hook)).collect();
        if (is_plugins && ours.is_some()) || verdicts.contains(&Some(true)) {
            continue;
        }
        let fix = if is_plugins {
            ADD_PLUGIN.into()
        } else {
            format!(
                "set {setting} in slurm.conf to authkey's slurm/{hook}, or call that from your own"
            )
        };
        findings.push(if verdicts.contains(&None) {
            Finding::warning(
                "hooks",
                format!("{setting} can't be read here, so it may not run ours"),
                fix,
            )
        } else if setting == HEALTH_CHECK {
            Finding::warning(
                "hooks",
                format!("no {setting} drains a node that can't serve jobs"),
                fix,
            )
        } else {
            Finding::problem("hooks", format!("Slurm's {setting} does not run authkey's"), fix)
        });
    }
    if findings.is_empty()
        && values("HealthCheckInterval").any(|interval| interval.starts_with("0 "))
    {
        let fix = "set HealthCheckInterval in slurm.conf";
        findings.push(Finding::warning("hooks", "Slurm never runs the health check", fix));
    }
    if findings.is_empty() {
        findings.push(Finding::ok("hooks", "Slurm runs all five"));
    }
    findings
}

/// The plugins that the file at `path` lists, in their order. See `spank(8)`.
fn spank_plugins(path: &Path, depth: usize) -> Vec<String> {
    let text = read_text(path, MAX_SCRIPT_LEN).ok().flatten().unwrap_or_default();
    let mut plugins = Vec::new();
    for line in text.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            // Slurm would run a task that an optional plugin has refused.
            ["optional", plugin, ..] if plugin.ends_with(PLUGIN) => {}
            ["required" | "optional", plugin, ..] => plugins.push(plugin.into()),
            ["include", pattern, ..] if depth > 0 => {
                let files = matching(&path.with_file_name("").join(pattern));
                plugins.extend(files.flat_map(|file| spank_plugins(&file, depth - 1)));
            }
            _ => {}
        }
    }
    plugins
}

fn matching(pattern: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    glob::glob(&pattern.to_string_lossy()).into_iter().flatten().flatten()
}

/// Whether the program at `path` is our `hook` or names it, if that can be told. A `*` stands for
/// several programs.
fn runs_hook(path: &Path, hook: &str) -> Option<bool> {
    if path.ends_with(format!("authkey/slurm/{hook}")) {
        return Some(true);
    }
    let names_hook = |path: &Path| {
        let script = read_text(path, MAX_SCRIPT_LEN).ok()??;
        let calls = |line: &str| {
            let mut words = line
                .split('#')
                .next()
                .unwrap_or_default()
                .split(|c: char| !c.is_alphanumeric() && c != '-');
            line.contains("authkey") && words.any(|word| word == hook)
        };
        Some(script.lines().any(calls))
    };
    if !path.to_string_lossy().contains('*') {
        return names_hook(path);
    }
    Some(matching(path).any(|file| names_hook(&file) == Some(true)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_plugin_stands_for_three_hooks_and_must_follow_pyxis() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("1.spank"), "required /lib/spank_pyxis.so\n").unwrap();
        let worst = |stack: &str, more: &str| {
            std::fs::write(folder.path().join("plugstack.conf"), stack).unwrap();
            let settings = format!(
                "SLURM_CONF = {}/slurm.conf\nPrologSlurmctld[0] = /lib/authkey/slurm/prolog-ctld\n\
                 HealthCheckProgram = /lib/authkey/slurm/health\n{more}",
                folder.path().display()
            );
            check_hooks(&site::parse_settings(&settings)).remove(0).detail
        };
        let (ours, pyxis) = ("required /lib/authkey/slurm/spank.so\n", "include *.spank\n");
        assert_eq!(worst(&format!("{pyxis}{ours}"), ""), "Slurm runs all five");
        assert!(worst(&format!("#{ours}"), "").contains("Prolog does not run authkey's"));
        assert!(worst(&ours.replace("required", "optional"), "").contains("Prolog does not run"));
        assert!(worst(ours, "PrologFlags = Alloc,RunInJob").contains("Prolog does not run"));
        assert!(worst(&format!("{ours}{pyxis}"), "").contains("pyxis comes after"));
        assert!(
            worst(pyxis, "TaskProlog = /lib/authkey/slurm/task-prolog")
                .contains("inside the container")
        );
    }

    #[test]
    fn a_sites_own_hook_counts_if_it_calls_ours() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("10-site");
        let runs = |script: &str| {
            std::fs::write(&path, script).unwrap();
            assert_eq!(runs_hook(&path, "prolog"), runs_hook(&folder.path().join("*"), "prolog"));
            runs_hook(&path, "prolog").unwrap()
        };
        assert!(runs("#!/bin/sh\n/usr/lib/authkey/slurm/prolog || true\n"));
        assert!(!runs("# /usr/lib/authkey/slurm/prolog\n"));
        assert!(!runs("/usr/lib/authkey/slurm/prolog-ctld\n"));
        assert_eq!(runs_hook(&folder.path().join("none"), "prolog"), None);
    }
}
