//! A cluster's services: this node's agent, with its TPM and its clock, and the authority.

use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use authkey_cluster::config::Config;
use authkey_cluster::control::{IpsecStatus, Status};
use authkey_cluster::wire::{NodeHealth, Overview};
use authkey_net::Interface;
use nix::net::if_::if_nametoindex;

use super::finding::Finding;
use super::storage;
use crate::admin::Admin;
use crate::output::{join, time};
use crate::{agent, status};

const RESTART: &str = "as root, run `systemctl restart authkey-agent`, and read `journalctl -u \
                       authkey-agent`";
const SET_CLOCK: &str = "run NTP here and on the authority's host, and check it with `timedatectl`; if \
                         both are right, see \"Its clock\" in docs/authority.md";

/// The agent's own finding comes first. There is none on a host that belongs to no cluster.
pub fn node(config: &Config) -> Vec<Finding> {
    let socket = &config.agent.socket;
    if socket.exists() {
        return match agent::status(socket) {
            Ok(status) => {
                let own = status.certificate.as_ref().map(|(_, own)| own.as_slice());
                let storage = storage::check(&config.ipsec, own.unwrap_or_default());
                check_status(status).into_iter().chain(storage).collect()
            }
            Err(error) => vec![Finding::from_error("agent", error, RESTART)],
        };
    }
    if config.cluster.authority.is_none() {
        return Vec::new();
    }
    // Only root can read the folder, but systemd gives it to the service's user at the first start.
    let has_run = match config.agent.state.read_dir() {
        Ok(mut entries) => entries.next().is_some(),
        Err(_) => config.agent.state.metadata().is_ok_and(|folder| folder.uid() != 0),
    };
    if has_run {
        return vec![Finding::problem("agent", format!("nothing listens at {socket:?}"), RESTART)];
    }
    let detail = "none has run on this host, so the cluster's jobs can't run here";
    let fix = "a login node needs none; on a compute node, as root, run `authkey enroll` and \
               `systemctl enable --now authkey-agent`";
    vec![Finding::warning("agent", detail, fix)]
}

fn check_status(status: Status) -> Vec<Finding> {
    let Status { node, version, .. } = &status;
    let ours = env!("CARGO_PKG_VERSION");
    let mut findings = vec![if version == ours {
        Finding::ok("agent", format_args!("version {version}, as node {node}"))
    } else {
        let detail = format!("it is version {version}, but this program is {ours}");
        Finding::warning("agent", detail, RESTART)
    }];
    findings.push(match (&status.tpm_failure, &status.ek) {
        (Some(why), _) => Finding::from_error("tpm", why, RESTART),
        (None, Some(ek)) => Finding::ok("tpm", format_args!("the agent's, with EK {ek}")),
        (None, None) => Finding::warning("tpm", "the agent has yet to open it", "wait a moment"),
    });
    findings.push(match (&status.offline_reason, &status.certificate) {
        (Some(why), _) => Finding::from_error("enrolment", why, RESTART),
        (None, Some((until, addresses))) => {
            let addresses = join(addresses, ", ");
            Finding::ok("enrolment", format!("online, as {addresses}, until {}", time(*until)))
        }
        (None, None) => {
            Finding::problem("enrolment", "the node has no certificate", "run `authkey enroll`")
        }
    });
    findings.push(clock(status.skew, status.offline_reason.is_none()));
    let boot = "boot the node in an allowed state, or allow this one with `authkey boot`";
    findings.extend(status.boot_failure.map(|why| Finding::from_error("boot", why, boot)));
    findings.extend(status.audit_failure.map(|why| audit_problem("agent", &why)));
    findings.extend(status.ipsec.as_ref().map(ipsec));
    if !findings.iter().any(Finding::is_problem) {
        findings
            .extend(status.problems.iter().map(|why| Finding::from_error("health", why, RESTART)));
    }
    findings
}

fn ipsec(status: &IpsecStatus) -> Finding {
    if let Some(why) = status.problem.clone().or_else(|| status::peers_down(status)) {
        return Finding::from_error("ipsec", why, "read `journalctl -u authkey-ipsec`");
    }
    if status.addresses.is_empty() {
        let detail = "the node's addresses are exceptions, so its jobs are not encrypted";
        return Finding::warning(
            "ipsec",
            detail,
            "if they should be, take it out of `except` under [ipsec]",
        );
    }
    Finding::ok(
        "ipsec",
        format!(
            "{} associations are up, from {}",
            status.associations,
            join(&status.addresses, ", ")
        ),
    )
}

fn audit_problem(service: &str, why: &str) -> Finding {
    let detail = format!("the {service}'s trail can't be written: {why}");
    Finding::problem("audit", detail, "make room for it")
}

/// `skew` is how many milliseconds the authority was ahead at its last answer.
fn clock(skew: Option<i64>, is_online: bool) -> Finding {
    let Some(skew) = skew else {
        let detail = "not compared, since the authority has not answered the agent; a clock \
                      that is far out can cause that";
        return Finding::warning("clock", detail, SET_CLOCK);
    };
    let size = Duration::from_millis(skew.unsigned_abs());
    let detail = format!(
        "{:.1} s {} the authority's{}",
        size.as_secs_f64(),
        if skew > 0 { "behind" } else { "ahead of" },
        if is_online { "" } else { ", when that last answered" },
    );
    if NodeHealth::is_skewed(skew) {
        Finding::warning("clock", detail, SET_CLOCK)
    } else {
        Finding::ok("clock", detail)
    }
}

/// Gives a finding only on an enforcer's machine. A host whose agent is down may have the same
/// configuration, but not the enforcer's ports.
pub fn enforcer(config: &Config) -> Option<Finding> {
    let is_here = |port: &&Interface| if_nametoindex(port.as_str()).is_ok();
    let port = config.enforcer.ports.iter().find(is_here)?;
    let detail = format!("this machine guards {port} and runs no jobs, so nothing was checked");
    status::is_enforcer(config).then(|| Finding::warning("enforcer", detail, status::SEE_ENFORCER))
}

/// Only an administrator can ask the authority.
pub fn authority(admin: &Admin, config: &Config) -> Vec<Finding> {
    if !admin.has_identity(config) {
        return Vec::new();
    }
    let mut findings = match admin.overview() {
        Ok(state) => check_overview(&state, config.slurm.identity.exists()),
        Err(error) => {
            let fix = "read `journalctl -u authkey-authority`";
            return vec![Finding::from_error("authority", error, fix)];
        }
    };
    for why in admin.instance_failures(config) {
        findings.push(Finding::from_error(
            "instance",
            why,
            "read `journalctl -u authkey-authority` there",
        ));
    }
    let fix = "read `journalctl -u authkey-enforcer` there";
    for why in admin.enforcers().iter().flatten().filter_map(status::enforcer_problem) {
        findings.push(Finding::from_error("enforcer", why, fix));
    }
    findings
}

fn check_overview(state: &Overview, has_scheduler: bool) -> Vec<Finding> {
    let Overview { online, enrolled, pending_nodes, .. } = state;
    let nodes =
        format!("{online} of {enrolled} nodes online, {pending_nodes} waiting to be admitted");
    let mut findings = vec![if online == enrolled && *pending_nodes == 0 {
        Finding::ok("authority", nodes)
    } else {
        Finding::warning("authority", nodes, "see which with `authkey node list`")
    }];
    findings.extend(state.audit_failure.as_ref().map(|why| audit_problem("authority", why)));
    findings.extend(
        state
            .cluster_audit_failure
            .as_ref()
            .map(|why| Finding::from_error("audit", why, "mend it")),
    );
    let failure =
        |why| Finding::from_error("database", why, "read `journalctl -u authkey-authority`");
    findings.extend(state.database_failure.as_ref().map(failure));
    let fix = "on slurmctld's host, run `systemctl enable --now authkey-slurm`, and read \
               `journalctl -u authkey-slurm`";
    if let Some(why) = &state.scheduler_failure {
        findings.push(Finding::from_error("scheduler", why, fix));
    } else if let Some(listed) = state.reconciled {
        findings.push(Finding::ok(
            "scheduler",
            format!("Slurm last listed its jobs at {}", time(listed)),
        ));
    } else if has_scheduler {
        let detail = "Slurm has never listed its jobs";
        findings.push(Finding::warning("scheduler", detail, fix));
    }
    findings
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::super::finding::Level;
    use super::*;

    #[test]
    fn a_large_skew_is_a_warning_in_either_direction() {
        let cases = [
            (0, Level::Ok),
            (30_000, Level::Ok),
            (30_001, Level::Warning),
            (i64::MAX, Level::Warning),
        ];
        for (skew, level) in cases {
            assert_eq!(
                [skew, -skew].map(|skew| clock(Some(skew), true).level),
                [level; 2],
                "{skew}"
            );
        }
        assert_eq!(clock(Some(90_000), true).detail, "90.0 s behind the authority's");
        assert!(
            clock(Some(-90_000), false).detail.starts_with("90.0 s ahead of the authority's, when")
        );
        assert_eq!(clock(None, false).level, Level::Warning);
    }

    fn warnings_and_problems(findings: Vec<Finding>) -> Vec<(&'static str, Level)> {
        let bad = findings.iter().filter(|found| found.level != Level::Ok);
        bad.map(|found| (found.check, found.level)).collect()
    }

    #[test]
    fn each_fault_of_a_node_is_one_finding() {
        let check_after = |change: fn(&mut Status)| {
            let mut status = Status {
                node: "n1".parse().unwrap(),
                version: env!("CARGO_PKG_VERSION").into(),
                ek: "ab".repeat(32).parse().ok(),
                tpm_failure: None,
                offline_reason: None,
                skew: Some(0),
                certificate: Some((SystemTime::now(), Vec::new())),
                boot_failure: None,
                audit_failure: None,
                problems: Vec::new(),
                ipsec: None,
                jobs: Vec::new(),
            };
            change(&mut status);
            warnings_and_problems(check_status(status))
        };
        assert_eq!(check_after(|_| ()), []);
        assert_eq!(
            check_after(|state| state.version = "0.0.1".into()),
            [("agent", Level::Warning)]
        );
        assert_eq!(check_after(|state| state.certificate = None), [("enrolment", Level::Problem)]);
        assert_eq!(
            check_after(|state| state.boot_failure = Some("PCR 7".into())),
            [("boot", Level::Problem)]
        );
        assert_eq!(
            check_after(|state| state.audit_failure = Some("full".into())),
            [("audit", Level::Problem)]
        );
    }

    #[test]
    fn each_fault_of_the_authority_is_one_finding() {
        let check_after = |change: fn(&mut Overview)| {
            let mut state = Overview {
                key: "ab".repeat(32).parse().unwrap(),
                key_in_tpm: false,
                rotation: None,
                lease: Duration::from_secs(3600),
                grace: Duration::ZERO,
                instances: Vec::new(),
                lapsed_jobs: 0,
                scheduler_failure: None,
                database_failure: None,
                enrolled: 2,
                online: 2,
                pending_nodes: 0,
                jobs: 0,
                reconciled: Some(SystemTime::now()),
                audit_failure: None,
                cluster_audit_failure: None,
            };
            change(&mut state);
            warnings_and_problems(check_overview(&state, true))
        };
        assert_eq!(check_after(|_| ()), []);
        assert_eq!(check_after(|state| state.online = 1), [("authority", Level::Warning)]);
        assert_eq!(
            check_after(|state| state.audit_failure = Some("full".into())),
            [("audit", Level::Problem)]
        );
        assert_eq!(check_after(|state| state.reconciled = None), [("scheduler", Level::Warning)]);
        assert_eq!(
            check_after(|state| state.database_failure = Some("full".into())),
            [("database", Level::Problem)]
        );
        let stale = |state: &mut Overview| state.scheduler_failure = Some("overdue".into());
        assert_eq!(check_after(stale), [("scheduler", Level::Problem)]);
    }
}
