//! Whether a job was protected: it used the provider, and no data of it went around.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Result, anyhow};
use authkey_agent::embedded::host_addresses;
use authkey_io::host;
use serde::{Deserialize, Serialize};

use super::observer::{Finding, Transport};
use super::tally::Tally;
use super::{Ending, Outcome, Run};
use crate::{doctor, say};

/// The command succeeded, but it was not protected.
const UNPROTECTED: u8 = 123;
/// How many findings are printed and audited one by one.
const MAX_LINES: usize = 8;

/// Writes an `unprotected` record with this detail.
pub type Audit<'a> = &'a dyn Fn(&str) -> Result<()>;

/// What one host saw of the job.
#[derive(Deserialize, Serialize)]
pub struct HostReport {
    pub node: String,
    addresses: Vec<IpAddr>,
    findings: Findings,
    /// Empty on a cluster, whose agents keep the audit trail.
    pub tally: Tally,
}

#[derive(Deserialize, Serialize)]
enum Findings {
    Seen(Vec<Finding>),
    /// The kernel doesn't show its sockets, for this reason.
    Unavailable(String),
    /// The host didn't report.
    Missing,
}

impl HostReport {
    pub fn here(findings: std::io::Result<Vec<Finding>>) -> Self {
        let mut addresses = host_addresses().unwrap_or_default();
        addresses.retain(|address| !address.is_loopback());
        let findings =
            findings.map_or_else(|error| Findings::Unavailable(error.to_string()), Findings::Seen);
        Self { node: host::node_name(), addresses, findings, tally: Tally::default() }
    }

    pub fn missing(node: &str) -> Self {
        let (node, findings) = (node.to_owned(), Findings::Missing);
        Self { node, addresses: Vec::new(), findings, tally: Tally::default() }
    }
}

impl Outcome {
    pub fn total(&self) -> Tally {
        Tally::sum(self.hosts.iter().map(|host| (host.node.as_str(), &host.tally)))
    }
}

/// Says and audits, before the job starts, which other providers it may use.
pub fn announce_allowed(run: &Run, audit: Audit<'_>) -> Result<()> {
    if let Some(notice) = run.choices.allowed.notice().filter(|_| run.is_first()) {
        audit(&notice).map_err(|error| anyhow!("cannot audit that {notice}: {error}"))?;
        say(format_args!("warning: {notice}"));
    }
    Ok(())
}

/// Reports what went around the provider, and gives how to end. `is_used` is whether any process
/// opened the provider.
pub fn judge(run: &Run, outcome: &Outcome, is_used: bool, audit: Audit<'_>) -> Ending {
    let Judgement { unprotected, unseen, warnings } = examine(outcome);
    let audit = |line: &str| {
        audit(line).unwrap_or_else(|error| say(format_args!("cannot audit that: {error}")))
    };
    for line in shorten(unseen) {
        say(format_args!("warning: {line}"));
        audit(&line);
    }
    for warning in shorten(warnings) {
        say(format_args!("warning: {warning}"));
    }
    let mut ending = outcome.ending;
    if !unprotected.is_empty() {
        for line in shorten(unprotected) {
            say(format_args!("UNPROTECTED: {line}"));
            audit(&line);
        }
        if !run.args.allow_unprotected {
            say("remove the option that picks that transport, or if this is expected, pass \
                 --allow-unprotected");
            ending = failed(ending);
        }
    } else if !is_used && !run.args.allow_unused {
        ending = unused(ending);
        audit("no process of the job opened the provider");
    }
    ending
}

/// Reports that no process opened the provider, and gives how to end.
pub fn unused(ending: Ending) -> Ending {
    say("WARNING: NO PROCESS OF THIS JOB USED AUTHKEY, so none of its traffic was protected. \
         Check that its MPI was built with libfabric (OFI), and that no option picks another \
         transport; `authkey doctor` does both. If this is expected, pass --allow-unused.");
    doctor::plugin_problem().into_iter().for_each(say);
    failed(ending)
}

fn failed(ending: Ending) -> Ending {
    if ending == Ending::Status(0) { Ending::Status(UNPROTECTED) } else { ending }
}

#[derive(Default)]
struct Judgement {
    unprotected: Vec<String>,
    /// The hosts that could not be watched.
    unseen: Vec<String>,
    warnings: Vec<String>,
}

fn examine(Outcome { ending, hosts }: &Outcome) -> Judgement {
    let mut judgement = Judgement::default();
    let all: BTreeSet<_> = hosts.iter().flat_map(|host| &host.addresses).collect();
    for HostReport { node, addresses, findings, .. } in hosts {
        let findings = match findings {
            Findings::Seen(findings) => findings,
            Findings::Unavailable(why) => {
                judgement.unseen.push(format!(
                    "data may have gone around authkey on {node}, whose kernel doesn't show it: {why}"
                ));
                continue;
            }
            // A launcher that fails kills its daemons' connections.
            Findings::Missing if *ending != Ending::Status(0) => continue,
            Findings::Missing => {
                judgement.unprotected.push(format!("{node} sent no report of the job's traffic"));
                continue;
            }
        };
        for Finding { process, transport, port, peers, has_remote_ranks } in findings {
            let is_remote = |peer: &&IpAddr| !peer.is_loopback() && !addresses.contains(peer);
            // Where the launcher didn't use authkey-ssh, any other host may be one of the job's.
            let are_hosts_unknown = *has_remote_ranks && hosts.len() == 1;
            let is_jobs =
                |peer: &&IpAddr| is_remote(peer) && (are_hosts_unknown || all.contains(peer));
            // A program's own port may serve anyone: a browser, or a helper on the same host.
            let peer = match transport {
                Transport::Sockets | Transport::Provider(_) => peers.iter().find(is_jobs),
                Transport::BtlTcp { is_named: false } => peers.iter().find(is_remote),
                _ => peers.first(),
            };
            let used = format!("{process} on {node} used {transport}");
            match (peer, transport, port) {
                (Some(peer), ..) => judgement.unprotected.push(format!("{used}, with {peer}")),
                // These may move data with no TCP connection at all.
                (None, Transport::Ucx | Transport::Device(_), _) => {
                    judgement.unprotected.push(used)
                }
                (None, Transport::BtlTcp { .. }, Some(port)) => judgement.warnings.push(format!(
                    "{process} on {node} had port {port} open to anyone for {transport}, though \
                     no other host came by it; leave btl out of mpirun's options"
                )),
                _ => {}
            }
        }
    }
    judgement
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

    /// How many lines and warnings there are if a process on `a` has this finding, in a job with `b`.
    fn judged(transport: Transport, peer: Option<&str>) -> (usize, usize) {
        let peers = peer.iter().map(|peer| peer.parse().unwrap()).collect();
        let finding = Finding {
            process: "sim".into(),
            transport,
            port: Some(1024),
            peers,
            has_remote_ranks: true,
        };
        let host = |node, address: &str, findings| HostReport {
            addresses: vec![address.parse().unwrap()],
            findings: Findings::Seen(findings),
            ..HostReport::missing(node)
        };
        let hosts = vec![host("a", "192.0.2.1", vec![finding]), host("b", "192.0.2.2", vec![])];
        let judgement = examine(&Outcome { ending: Ending::Status(0), hosts });
        (judgement.unprotected.len(), judgement.warnings.len())
    }

    #[test]
    fn a_programs_own_port_counts_only_with_another_host_of_the_job() {
        assert_eq!(judged(Transport::Sockets, Some("192.0.2.2")), (1, 0));
        for peer in [None, Some("127.0.0.1"), Some("192.0.2.1"), Some("192.0.2.9")] {
            assert_eq!(judged(Transport::Sockets, peer), (0, 0), "{peer:?}");
        }
    }

    #[test]
    fn a_transport_of_mpis_counts_with_any_peer() {
        let btl = |is_named| Transport::BtlTcp { is_named };
        assert_eq!(judged(btl(true), Some("127.0.0.1")), (1, 0));
        assert_eq!(judged(btl(true), None), (0, 1));
        // It may be the program's own port.
        assert_eq!(judged(btl(false), Some("127.0.0.1")), (0, 1));
        assert_eq!(judged(btl(false), Some("192.0.2.9")), (1, 0));
        assert_eq!(judged(Transport::Ucx, None), (1, 0));
        assert_eq!(judged(Transport::Device("/dev/infiniband/uverbs0".into()), None), (1, 0));
    }

    #[test]
    fn a_host_that_did_not_report_is_not_called_protected() {
        let lines = |status| {
            let (ending, hosts) = (Ending::Status(status), vec![HostReport::missing("b")]);
            examine(&Outcome { ending, hosts }).unprotected.len()
        };
        assert_eq!([0, 1].map(lines), [1, 0]);
    }
}
