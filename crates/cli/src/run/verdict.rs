//! Whether a job was protected: it used the provider, and no data of it went around.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Result, anyhow};
use authkey_observer::{Observation, Transport};

use super::job_run::JobRun;
use super::report::{HostReport, Observations, Outcome};
use super::supervisor::Exit;
use crate::doctor;
use crate::output::say;

/// The exit status if the command succeeded, but was not protected.
const UNPROTECTED: u8 = 123;
/// How many messages of a kind are printed and audited one by one.
const MAX_LINES: usize = 8;

/// Writes an `unprotected` record with this detail.
pub type AuditFn<'a> = &'a dyn Fn(&str) -> Result<()>;

/// Says and audits, before the job starts, which other providers it may use.
pub fn announce_allowed(run: &JobRun, audit: AuditFn<'_>) -> Result<()> {
    if let Some(notice) = run.transports.allowed.notice().filter(|_| run.is_first_host()) {
        audit(&notice).map_err(|error| anyhow!("cannot audit that {notice}: {error}"))?;
        say!("warning: {notice}");
    }
    Ok(())
}

/// Reports what went around the provider, and gives how to exit. `is_used` is whether any process
/// opened the provider.
pub fn decide(run: &JobRun, outcome: &Outcome, is_used: bool, audit: AuditFn<'_>) -> Exit {
    let Messages { unprotected, unobserved, warnings } = classify(outcome);
    let audit = |line: &str| audit(line).unwrap_or_else(|error| say!("cannot audit that: {error}"));
    for line in shorten(unobserved) {
        say!("warning: {line}");
        audit(&line);
    }
    for line in shorten(warnings) {
        say!("warning: {line}");
    }
    let mut exit = outcome.exit;
    if !unprotected.is_empty() {
        for line in shorten(unprotected) {
            say!("UNPROTECTED: {line}");
            audit(&line);
        }
        if !run.args.allow_unprotected {
            say!(
                "remove the option that picks that transport, or if this is expected, pass \
                 --allow-unprotected"
            );
            exit = fail(exit);
        }
    } else if !is_used && !run.args.allow_unused {
        exit = report_unused(exit);
        audit("no process of the job opened the provider");
    }
    exit
}

/// Reports that no process opened the provider, and gives how to exit.
pub fn report_unused(exit: Exit) -> Exit {
    say!(
        "WARNING: NO PROCESS OF THIS JOB USED AUTHKEY, so none of its traffic was protected. \
         Check that its MPI was built with libfabric (OFI), and that no option picks another \
         transport; `authkey doctor` does both. If this is expected, pass --allow-unused."
    );
    if let Some(problem) = doctor::plugin_problem() {
        say!("{problem}");
    }
    fail(exit)
}

fn fail(exit: Exit) -> Exit {
    if exit == Exit::Status(0) { Exit::Status(UNPROTECTED) } else { exit }
}

#[derive(Default)]
struct Messages {
    unprotected: Vec<String>,
    /// The hosts that could not be watched.
    unobserved: Vec<String>,
    warnings: Vec<String>,
}

fn classify(Outcome { exit, hosts }: &Outcome) -> Messages {
    let mut messages = Messages::default();
    let all: BTreeSet<_> = hosts.iter().flat_map(|host| &host.addresses).collect();
    for HostReport { node, addresses, observations, .. } in hosts {
        let observations = match observations {
            Observations::Seen(observations) => observations,
            Observations::Unavailable(why) => {
                messages.unobserved.push(format!(
                    "data may have gone around authkey on {node}, whose kernel doesn't show it: {why}"
                ));
                continue;
            }
            // A launcher that fails kills its daemons' connections.
            Observations::Missing if *exit != Exit::Status(0) => continue,
            Observations::Missing => {
                messages.unprotected.push(format!("{node} sent no report of the job's traffic"));
                continue;
            }
        };
        for Observation { process, transport, port, peers, has_remote_ranks, .. } in observations {
            let is_remote = |peer: &&IpAddr| !peer.is_loopback() && !addresses.contains(peer);
            // Where the launcher didn't use authkey-ssh, any other host may be one of the job's.
            let are_hosts_unknown = *has_remote_ranks && hosts.len() == 1;
            let is_in_job =
                |peer: &&IpAddr| is_remote(peer) && (are_hosts_unknown || all.contains(peer));
            // A program's own port may serve anyone: a browser, or a helper on the same host.
            let peer = match transport {
                Transport::Sockets | Transport::Provider(_) => peers.iter().find(is_in_job),
                Transport::BtlTcp { is_named: false } => peers.iter().find(is_remote),
                _ => peers.first(),
            };
            let used = format!("{process} on {node} used {transport}");
            match (peer, transport, port) {
                (Some(peer), ..) => messages.unprotected.push(format!("{used}, with {peer}")),
                // These may move data with no TCP connection at all.
                (None, Transport::Ucx | Transport::Device(_), _) => messages.unprotected.push(used),
                (None, Transport::BtlTcp { .. }, Some(port)) => messages.warnings.push(format!(
                    "{process} on {node} had port {port} open to anyone for {transport}, though \
                     no other host came by it; leave btl out of mpirun's options"
                )),
                _ => {}
            }
        }
    }
    messages
}

fn shorten(mut lines: Vec<String>) -> Vec<String> {
    if lines.len() > MAX_LINES {
        let more = lines.drain(MAX_LINES..).count();
        lines.push(format!("and so on, for {more} more"));
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    fn missing(node: &str) -> HostReport {
        HostReport { node: node.into(), ..HostReport::default() }
    }

    /// How many lines and warnings there are if this is seen on host `a`, in a job with `b`.
    fn count_messages(transport: Transport, peer: Option<&str>) -> (usize, usize) {
        let peers = peer.iter().map(|peer| peer.parse().unwrap()).collect();
        let observation = Observation {
            process: "sim".into(),
            transport,
            port: Some(1024),
            peers,
            has_remote_ranks: true,
            evidence: Default::default(),
        };
        let host = |node, address: &str, observations| HostReport {
            addresses: vec![address.parse().unwrap()],
            observations: Observations::Seen(observations),
            ..missing(node)
        };
        let hosts = vec![host("a", "192.0.2.1", vec![observation]), host("b", "192.0.2.2", vec![])];
        let messages = classify(&Outcome { exit: Exit::Status(0), hosts });
        (messages.unprotected.len(), messages.warnings.len())
    }

    #[test]
    fn a_programs_own_port_counts_only_with_another_host_of_the_job() {
        assert_eq!(count_messages(Transport::Sockets, Some("192.0.2.2")), (1, 0));
        for peer in [None, Some("127.0.0.1"), Some("192.0.2.1"), Some("192.0.2.9")] {
            assert_eq!(count_messages(Transport::Sockets, peer), (0, 0), "{peer:?}");
        }
    }

    #[test]
    fn an_mpi_transport_counts_with_any_peer() {
        let btl = |is_named| Transport::BtlTcp { is_named };
        assert_eq!(count_messages(btl(true), Some("127.0.0.1")), (1, 0));
        assert_eq!(count_messages(btl(true), None), (0, 1));
        // It may be the program's own port.
        assert_eq!(count_messages(btl(false), Some("127.0.0.1")), (0, 1));
        assert_eq!(count_messages(btl(false), Some("192.0.2.9")), (1, 0));
        assert_eq!(count_messages(Transport::Ucx, None), (1, 0));
        assert_eq!(
            count_messages(Transport::Device("/dev/infiniband/uverbs0".into()), None),
            (1, 0)
        );
    }

    #[test]
    fn a_host_that_did_not_report_is_not_called_protected() {
        let lines = |status| {
            classify(&Outcome { exit: Exit::Status(status), hosts: vec![missing("b")] })
                .unprotected
                .len()
        };
        assert_eq!([0, 1].map(lines), [1, 0]);
    }
}
