//! `authkey status`.

use anyhow::{Error, Result, bail, ensure};
use authkey_authority_client::ask;
use authkey_cluster::config::Config;
use authkey_cluster::control::{self, Status};
use authkey_cluster::wire::{AdminRequest, EnforcerInfo, NodeState, Overview, Response};
use serde_json::{Map, Value, json};

use crate::admin::Admin;
use crate::agent;
use crate::output::{cell, join, print, print_line, time};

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
    let config = admin.config.load()?;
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
        let describe = |state| {
            describe_authority(
                state,
                &admin.enforcers().unwrap_or_default(),
                admin.instance_failures(&config),
            )
        };
        services.insert("authority".into(), admin.overview().map_or_else(failed, describe));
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
    let Overview { database_failure, scheduler_failure, audit_failure, lapsed_jobs, .. } =
        state.clone();
    let all = [
        database_failure,
        scheduler_failure,
        audit_problem(audit_failure),
        grace_problem(lapsed_jobs),
    ];
    all.into_iter().flatten().collect()
}

fn describe_agent(status: Status) -> Value {
    let offline_reason = status.offline_reason.as_ref().map(ToString::to_string);
    let mut problems = vec![
        status.tpm_failure,
        offline_reason,
        status.boot_failure,
        audit_problem(status.audit_failure),
        grace_problem(status.jobs.iter().filter(|job| job.is_in_grace).count() as u64),
    ];
    problems.dedup();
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
        "jobs": jobs.collect::<Vec<_>>(),
        "problems": problems.into_iter().flatten().collect::<Vec<_>>(),
    })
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
    enforcers: &[EnforcerInfo],
    mut problems: Vec<String>,
) -> Value {
    problems.extend(authority_problems(&state));
    problems.extend(enforcers.iter().filter_map(enforcer_problem));
    let (switch, retire) = state.rotation.unzip();
    json!({
        "key": state.key.to_string(),
        "key_in_tpm": state.key_in_tpm,
        "new_key_signs_from": switch.map(time),
        "old_key_trusted_until": retire.map(time),
        "lease_seconds": state.lease.as_secs(),
        "grace_seconds": state.grace.as_secs(),
        "instances": Some(state.instances).filter(|names| !names.is_empty()),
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
                Value::Array(items) => join(items.iter().map(item_text), &format!("\n{:25}", "")),
                _ => cell(value),
            };
            print_line(format_args!("  {:23}{text}", key.replace('_', " ")))?;
        }
    }
    Ok(())
}

/// The only objects in a list are jobs.
fn item_text(item: &Value) -> String {
    let Some(job) = item.as_object() else { return cell(item) };
    let fields = ["job", "uid", "until", "denied"].into_iter().filter(|key| !job[*key].is_null());
    join(fields.map(|key| format!("{key} {}", cell(&job[key]))), ", ")
}
