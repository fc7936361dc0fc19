//! A cluster's services: this node's agent, with its TPM and its clock, and the authority.

use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime};

use authkey_cluster::config::Config;
use authkey_cluster::control::Status;
use authkey_cluster::wire::Overview;
use authkey_net::Interface;
use nix::net::if_::if_nametoindex;

use super::Finding;
use crate::admin::Admin;
use crate::output::time;
use crate::status;

/// Far more than a network's delay. Jobs don't depend on the wall clock, but audit records do.
const NOTABLE_SKEW: Duration = Duration::from_secs(30);
const RESTART: &str = "as root, run `systemctl restart authkey-agent`, and read `journalctl -u \
                       authkey-agent`";
const SET_CLOCK: &str = "run NTP here and on the authority's host, and check it with `timedatectl`; if \
                         both are right, see \"Its clock\" in docs/authority.md";

/// The agent's own finding comes first. There is none on a host that belongs to no cluster.
pub fn node(config: &Config) -> Vec<Finding> {
    let socket = &config.agent.socket;
    if socket.exists() {
        return match status::of_agent(socket) {
            Ok(status) => judge_node(status),
            Err(error) => vec![Finding::from_error("agent", error, RESTART)],
        };
    }
    // Only root can look into it, but systemd gives it to the service's user at its first start.
    let has_run = match config.agent.state.read_dir() {
        Ok(mut entries) => entries.next().is_some(),
        Err(_) => config.agent.state.metadata().is_ok_and(|folder| folder.uid() != 0),
    };
    let finding = match has_run {
        true => Finding::problem("agent", format_args!("nothing listens at {socket:?}"), RESTART),
        false => Finding::warning(
            "agent",
            "none has run on this host, so the cluster's jobs can't run here",
            "a login node needs none; on a compute node, as root, run `authkey enroll` and \
             `systemctl enable --now authkey-agent`",
        ),
    };
    config.cluster.authority.as_ref().map(|_| finding).into_iter().collect()
}

fn judge_node(status: Status) -> Vec<Finding> {
    let (Status { node, version, .. }, ours) = (&status, env!("CARGO_PKG_VERSION"));
    let mut findings = vec![match version == ours {
        true => Finding::ok("agent", format_args!("version {version}, as node {node}")),
        false => {
            let detail = format!("it is version {version}, but this program is {ours}");
            Finding::warning("agent", detail, RESTART)
        }
    }];
    findings.push(match (&status.tpm_failure, &status.ek) {
        (Some(why), _) => Finding::from_error("tpm", why, RESTART),
        (None, Some(ek)) => Finding::ok("tpm", format_args!("the agent's, with EK {ek}")),
        (None, None) => Finding::warning("tpm", "the agent has yet to open it", "wait a moment"),
    });
    findings.push(match (&status.offline_reason, &status.certificate) {
        (Some(why), _) => Finding::from_error("enrolment", why, RESTART),
        (None, Some((until, addresses))) => {
            let addresses: Vec<_> = addresses.iter().map(ToString::to_string).collect();
            let (addresses, until) = (addresses.join(", "), time(*until));
            Finding::ok("enrolment", format_args!("online, as {addresses}, until {until}"))
        }
        (None, None) => {
            Finding::problem("enrolment", "the node has no certificate", "run `authkey enroll`")
        }
    });
    findings.push(clock(status.skew, status.offline_reason.is_none()));
    let boot = "boot the node in an allowed state, or allow this one with `authkey boot`";
    findings.extend(status.boot_failure.map(|why| Finding::from_error("boot", why, boot)));
    findings.extend(status.audit_failure.map(|why| unaudited("agent", &why)));
    findings
}

fn unaudited(service: &str, why: &str) -> Finding {
    let detail = format!("the {service}'s trail can't be written: {why}");
    Finding::problem("audit", detail, "make room for it")
}

/// `skew` is how many milliseconds the authority was ahead when it was last heard.
fn clock(skew: Option<i64>, is_heard: bool) -> Finding {
    let Some(skew) = skew else {
        let detail = "not compared, since the agent has not heard the authority; a clock that is \
                      far out can cause that";
        return Finding::warning("clock", detail, SET_CLOCK);
    };
    let size = Duration::from_millis(skew.unsigned_abs());
    let detail = format!(
        "{:.1} s {} the authority's{}",
        size.as_secs_f64(),
        if skew > 0 { "behind" } else { "ahead of" },
        if is_heard { "" } else { ", when that was last heard" },
    );
    if size > NOTABLE_SKEW {
        Finding::warning("clock", detail, SET_CLOCK)
    } else {
        Finding::ok("clock", detail)
    }
}

/// On a machine that guards hosts. A host whose agent is down may have the same configuration, but
/// not its ports.
pub fn enforcer(config: &Config) -> Option<Finding> {
    let is_here = |port: &&Interface| if_nametoindex(port.as_str()).is_ok();
    let port = config.enforcer.ports.iter().find(is_here)?;
    let detail = format!("this machine guards {port} and runs no jobs, so nothing was checked");
    status::is_enforcer(config).then(|| Finding::warning("enforcer", detail, status::SEE_ENFORCER))
}

/// Only an administrator can ask it.
pub fn authority(admin: &Admin, config: &Config) -> Vec<Finding> {
    if !admin.is_one(config) {
        return Vec::new();
    }
    match status::of_authority(admin) {
        Ok(state) => {
            let mut findings = judge_authority(&state, config.slurm.identity.exists());
            let enforcers = status::enforcers(admin);
            let troubles = enforcers.iter().filter_map(status::enforcer_problem);
            let fix = "read `journalctl -u authkey-enforcer` there";
            findings.extend(troubles.map(|why| Finding::from_error("enforcer", why, fix)));
            findings
        }
        Err(error) => {
            vec![Finding::from_error("authority", error, "read `journalctl -u authkey-authority`")]
        }
    }
}

fn judge_authority(state: &Overview, has_scheduler: bool) -> Vec<Finding> {
    let Overview { online, enrolled, pending_nodes, .. } = state;
    let nodes =
        format!("{online} of {enrolled} nodes online, {pending_nodes} waiting to be admitted");
    let mut findings = vec![match online == enrolled && *pending_nodes == 0 {
        true => Finding::ok("authority", nodes),
        false => Finding::warning("authority", nodes, "see which with `authkey node list`"),
    }];
    findings.extend(state.audit_failure.as_ref().map(|why| unaudited("authority", why)));
    // Slurm is surveyed at least eight times in a lease.
    let is_recent = |heard: &SystemTime| heard.elapsed().unwrap_or_default() < state.lease / 4;
    let fix = "on slurmctld's host, run `systemctl enable --now authkey-slurm`, and read \
               `journalctl -u authkey-slurm`";
    findings.extend(match state.reconciled {
        Some(heard) => {
            let detail = format!("Slurm last listed its jobs at {}", time(heard));
            Some(match is_recent(&heard) {
                true => Finding::ok("scheduler", detail),
                false => Finding::problem("scheduler", detail + ", so grants are running out", fix),
            })
        }
        None => has_scheduler.then(|| {
            let detail = "Slurm has not listed its jobs since the authority started";
            Finding::warning("scheduler", detail, fix)
        }),
    });
    findings
}

#[cfg(test)]
mod tests {
    use super::super::Level;
    use super::*;

    #[test]
    fn skew_is_judged_by_its_size_in_either_direction() {
        let cases = [
            (0, Level::Ok),
            (30_000, Level::Ok),
            (30_001, Level::Warning),
            (i64::MAX, Level::Warning),
        ];
        for (skew, level) in cases {
            assert_eq!([skew, -skew].map(|it| clock(Some(it), true).level), [level; 2], "{skew}");
        }
        assert_eq!(clock(Some(90_000), true).detail, "90.0 s behind the authority's");
        assert!(
            clock(Some(-90_000), false).detail.starts_with("90.0 s ahead of the authority's, when")
        );
        assert_eq!(clock(None, false).level, Level::Warning);
    }

    fn amiss(findings: Vec<Finding>) -> Vec<(&'static str, Level)> {
        findings.iter().filter(|it| it.level != Level::Ok).map(|it| (it.check, it.level)).collect()
    }

    #[test]
    fn each_fault_of_a_node_is_one_finding() {
        let judged = |spoil: fn(&mut Status)| {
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
                jobs: Vec::new(),
            };
            spoil(&mut status);
            amiss(judge_node(status))
        };
        assert_eq!(judged(|_| ()), []);
        assert_eq!(judged(|it| it.version = "0.0.1".into()), [("agent", Level::Warning)]);
        assert_eq!(judged(|it| it.certificate = None), [("enrolment", Level::Problem)]);
        assert_eq!(judged(|it| it.boot_failure = Some("PCR 7".into())), [("boot", Level::Problem)]);
        assert_eq!(
            judged(|it| it.audit_failure = Some("full".into())),
            [("audit", Level::Problem)]
        );
    }

    #[test]
    fn each_fault_of_the_authority_is_one_finding() {
        let judged = |spoil: fn(&mut Overview)| {
            let mut state = Overview {
                key: "ab".repeat(32).parse().unwrap(),
                key_in_tpm: false,
                rotation: None,
                lease: Duration::from_secs(3600),
                enrolled: 2,
                online: 2,
                pending_nodes: 0,
                jobs: 0,
                reconciled: Some(SystemTime::now()),
                audit_failure: None,
            };
            spoil(&mut state);
            amiss(judge_authority(&state, true))
        };
        assert_eq!(judged(|_| ()), []);
        assert_eq!(judged(|it| it.online = 1), [("authority", Level::Warning)]);
        assert_eq!(
            judged(|it| it.audit_failure = Some("full".into())),
            [("audit", Level::Problem)]
        );
        assert_eq!(judged(|it| it.reconciled = None), [("scheduler", Level::Warning)]);
        let stale = |it: &mut Overview| it.reconciled = Some(SystemTime::now() - it.lease / 2);
        assert_eq!(judged(stale), [("scheduler", Level::Problem)]);
    }
}
