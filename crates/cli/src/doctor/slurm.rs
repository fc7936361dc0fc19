//! Whether Slurm runs our hooks, and has the partitions that the configuration names.

use std::path::Path;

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
    let mut findings = Vec::new();
    for (setting, hook) in HOOKS {
        let verdicts: Vec<_> = values(setting).map(|path| runs_hook(path.as_ref(), hook)).collect();
        if verdicts.contains(&Some(true)) {
            continue;
        }
        let fix = format!(
            "set {setting} in slurm.conf to authkey's slurm/{hook}, or call that from your own"
        );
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

/// Whether the program at `path` is our `hook` or names it, if that can be told. A last `*` stands for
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
    let all = path.parent()?.read_dir().ok()?.flatten();
    Some(all.into_iter().any(|entry| names_hook(&entry.path()) == Some(true)))
}

#[cfg(test)]
mod tests {
    use super::*;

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
