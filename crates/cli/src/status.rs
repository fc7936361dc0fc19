//! `authkey status`.

use anyhow::{Error, Result, bail, ensure};
use authkey_authority_client::ask;
use authkey_cluster::config::Config;
use authkey_cluster::control::{self, IpsecStatus, Status};
use authkey_cluster::wire::{AdminRequest, EnforcerInfo, NodeInfo, NodeState, Overview, Response};
use serde_json::{Map, Value, json};

use crate::admin::Admin;
use crate::output::{cell, join, print, print_line, time};
use crate::{agent, nodes};

/// The text shows this many nodes, and their problems are counted beyond that.
const MAX_NODES_SHOWN: usize = 16;
pub const SEE_ENFORCER: &str =
    "see `systemctl status authkey-enforcer` here, or `authkey enforcer list` at the authority";

#[derive(clap::Args)]
#[command(after_help = "Exits with 1 if anything is listed under `problems`.")]
pub struct Args {
    #[command(flatten)]
    admin: Admin,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Print one service's metrics for Prometheus instead; for root
    #[arg(long, value_name = "SERVICE", conflicts_with = "json")]
    metrics: Option<Service>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Service {
    Agent,
    Authority,
}

pub fn run(Args { admin, json, metrics }: &Args) -> Result<u8> {
    let config = admin.config.load(&[])?;
    let socket = &config.agent.socket;
    if let Some(service) = metrics {
        let text = match service {
            Service::Authority => {
                ask!(admin.connect()?, AdminRequest::Metrics, Response::Metrics(text) => text)?
            }
            Service::Agent => match control::ask(socket, &control::Request::Metrics)? {
                control::Response::Metrics(text) => text,
                _ => bail!(agent::UNEXPECTED_RESPONSE),
            },
        };
        return print(&text).map(|()| 0);
    }
    let failed = |error: Error| json!({"problems": [error.to_string()]});
    let mut services = Map::new();
    if socket.exists() {
        services.insert("agent".into(), agent::status(socket).map_or_else(failed, describe_agent));
    }
    if admin.has_identity(&config) {
        let describe = || {
            let (state, nodes) = (admin.overview()?, admin.nodes()?);
            let problems = admin.instance_failures(&config);
            Ok(describe_authority(state, nodes, &admin.enforcers().unwrap_or_default(), problems))
        };
        services.insert("authority".into(), describe().unwrap_or_else(failed));
    }
    if let Some(line) = config.faults.first() {
        services.insert("configuration".into(), failed(line.fault.clone().into()));
    }
    if services.is_empty() {
        ensure!(!is_enforcer(&config), "this is an enforcer's machine; {SEE_ENFORCER}");
        bail!(
            "no agent has run on this host, nor an authority that you can ask; see `authkey doctor`"
        );
    }
    if *json {
        print_line(json!(services))?;
    } else {
        print_text(&services)?;
    }
    Ok(services.values().any(|service| service["problems"] != json!([])).into())
}

/// A host may have the same configuration as its enforcer, but only the host has an agent.
pub fn is_enforcer(config: &Config) -> bool {
    !config.enforcer.ports.is_empty() && !config.agent.socket.exists()
}

fn audit_problem(why: Option<String>) -> Option<String> {
    why.map(|why| format!("the audit trail can't be written ({why}); make room for it"))
}

fn grace_problem(jobs: u64) -> Option<String> {
    (jobs > 0).then(|| {
        format!(
            "{jobs} jobs have not been renewed, and can connect only within themselves until their \
             grace ends; check the authority and authkey-slurm"
        )
    })
}

/// What keeps the authority from doing its work.
fn authority_problems(state: &Overview) -> Vec<String> {
    let Overview {
        database_failure,
        scheduler_failure,
        audit_failure,
        cluster_audit_failure,
        lapsed_jobs,
        ..
    } = state.clone();
    let all = [
        database_failure,
        scheduler_failure,
        audit_problem(audit_failure),
        cluster_audit_failure,
        grace_problem(lapsed_jobs),
    ];
    all.into_iter().flatten().collect()
}

fn describe_agent(status: Status) -> Value {
    let mut problems = status.problems;
    let outage = status
        .offline_reason
        .as_ref()
        .map(ToString::to_string)
        .filter(|why| !problems.contains(why));
    problems.extend(outage);
    problems.extend(grace_problem(status.jobs.iter().filter(|job| job.is_in_grace).count() as u64));
    problems.extend(status.ipsec.as_ref().and_then(peers_down));
    let ipsec = status.ipsec;
    let jobs = status.jobs.into_iter().map(|job| {
        let until = job.valid_until.as_ref().ok().map(|until| time(*until));
        let denied = job.valid_until.err().map(|why| why.to_string());
        json!({"job": job.job, "uid": job.uid, "until": until, "denied": denied})
    });
    let (until, addresses) = status.certificate.unzip();
    json!({
        "node": status.node,
        "version": status.version,
        "online": status.offline_reason.is_none(),
        "ek": status.ek.map(|ek| ek.to_string()),
        "addresses": addresses,
        "certified_until": until.map(time),
        "clock_skew_ms": status.skew,
        "ipsec": ipsec.is_some(),
        "ipsec_addresses": ipsec.as_ref().map(|ipsec| &ipsec.addresses),
        "ipsec_associations": ipsec.as_ref().map(|ipsec| ipsec.associations),
        "ipsec_peers": ipsec.as_ref().map(|ipsec| ipsec.peers),
        "jobs": jobs.collect::<Vec<_>>(),
        "problems": problems,
    })
}

pub fn peers_down(IpsecStatus { peers_down, .. }: &IpsecStatus) -> Option<String> {
    let (count, first) = (peers_down.len(), join(peers_down.iter().take(MAX_NODES_SHOWN), ", "));
    (count > 0).then(|| format!("IPsec is not up with {count} of this node's peers ({first}); run `authkey status` there"))
}

pub fn enforcer_problem(enforcer: &EnforcerInfo) -> Option<String> {
    let name = &enforcer.name;
    if enforcer.state == NodeState::Online {
        return enforcer.last_error.as_ref().map(|error| format!("enforcer {name}: {error}"));
    }
    Some(format!(
        "enforcer {name} is {}, so no path opens for its hosts; see \
         `systemctl status authkey-enforcer` there",
        cell(&json!(enforcer.state))
    ))
}

fn describe_authority(
    state: Overview,
    mut nodes: Vec<NodeInfo>,
    enforcers: &[EnforcerInfo],
    mut problems: Vec<String>,
) -> Value {
    problems.extend(authority_problems(&state));
    problems.extend(enforcers.iter().filter_map(enforcer_problem));
    nodes.retain(|node| enforcers.iter().all(|enforcer| enforcer.name != node.name));
    nodes.sort_by_key(|node| node.problem.is_none());
    let mut of_nodes = nodes
        .iter()
        .filter_map(|node| Some(format!("node {}: {}", node.name, node.problem.as_ref()?)));
    problems.extend(of_nodes.by_ref().take(MAX_NODES_SHOWN));
    problems.extend(
        Some(of_nodes.count())
            .filter(|more| *more > 0)
            .map(|more| format!("{more} more nodes have a problem; see `authkey node list`")),
    );
    let (switch, retire) = state.rotation.unzip();
    json!({
        "key": state.key.to_string(),
        "key_in_tpm": state.key_in_tpm,
        "new_key_signs_from": switch.map(time),
        "old_key_trusted_until": retire.map(time),
        "lease_seconds": state.lease.as_secs(),
        "grace_seconds": state.grace.as_secs(),
        "instances": Some(state.instances).filter(|names| !names.is_empty()),
        "nodes": Value::from_iter(nodes.iter().map(nodes::describe)),
        "nodes_enrolled": state.enrolled,
        "nodes_online": state.online,
        "nodes_pending": state.pending_nodes,
        "enforcers": enforcers.len(),
        "jobs": state.jobs,
        "scheduler_heard": state.reconciled.map(time),
        "problems": problems,
    })
}

fn print_text(services: &Map<String, Value>) -> Result<()> {
    for (name, service) in services {
        print_line(name)?;
        for (key, value) in service.as_object().into_iter().flatten() {
            let text = match value {
                Value::Null => continue,
                Value::Array(items) if items.is_empty() => "none".into(),
                Value::Array(items) => {
                    let shown = if key == "nodes" { MAX_NODES_SHOWN } else { items.len() };
                    let more = (items.len() > shown).then(|| {
                        format!("and {} more; see `authkey node list`", items.len() - shown)
                    });
                    join(
                        items.iter().take(shown).map(item_text).chain(more),
                        &format!("\n{:25}", ""),
                    )
                }
                _ => cell(value),
            };
            print_line(format_args!("  {:23}{text}", key.replace('_', " ")))?;
        }
    }
    Ok(())
}

/// The objects in lists are jobs and nodes.
fn item_text(item: &Value) -> String {
    const KEYS: [&str; 9] = [
        "job",
        "uid",
        "until",
        "denied",
        "name",
        "state",
        "version",
        "last_contact",
        "clock_skew_ms",
    ];
    if !item.is_object() {
        return cell(item);
    }
    let fields = KEYS.into_iter().filter(|key| !item[key].is_null());
    join(fields.map(|key| format!("{} {}", key.replace('_', " "), cell(&item[key]))), ", ")
}
