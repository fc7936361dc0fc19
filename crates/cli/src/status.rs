//! `authkey status`.

use std::path::Path;

use anyhow::{Error, Result, anyhow, ensure};
use authkey_audit::ChainHead;
use authkey_authority_client::ask;
use authkey_cluster::config::Config;
use authkey_cluster::control::{self, Status};
use authkey_cluster::wire::{AdminRequest, EnforcerInfo, NodeState, Overview, Response};
use serde_json::{Map, Value, json};

use crate::admin::{Admin, Site};
use crate::output::{text, time};
use crate::{enforcer, print};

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
    let config = admin.site.load()?;
    let socket = &config.agent.socket;
    if let Some(service) = metrics {
        let text = match service {
            Service::Authority => {
                ask!(admin.link()?, AdminRequest::Metrics, Response::Metrics(it) => it)?
            }
            Service::Agent => match control::ask(socket, &control::Request::Metrics)? {
                control::Response::Metrics(text) => text,
                _ => return Err(confused()),
            },
        };
        return print(&text).map(|()| 0);
    }
    let failed = |error: Error| json!({"problems": [error.to_string()]});
    let mut parts = Map::new();
    if socket.exists() {
        parts.insert("agent".into(), of_agent(socket).map_or_else(failed, describe_agent));
    }
    if admin.is_one(&config) {
        let describe = |it| describe_authority(it, &enforcers(admin));
        parts.insert("authority".into(), of_authority(admin).map_or_else(failed, describe));
    }
    ensure!(
        !parts.is_empty() || !is_enforcer(&config),
        "this is an enforcer's machine; {SEE_ENFORCER}"
    );
    ensure!(
        !parts.is_empty(),
        "no agent has run on this host, nor an authority that you can ask; see `authkey doctor`"
    );
    print(&if *json { format!("{}\n", json!(parts)) } else { parts.iter().map(lines).collect() })?;
    Ok(parts.values().any(|part| part["problems"] != json!([])).into())
}

pub fn of_agent(socket: &Path) -> Result<Status> {
    match control::ask(socket, &control::Request::Status)? {
        control::Response::Status(status) => Ok(*status),
        _ => Err(confused()),
    }
}

pub fn of_authority(admin: &Admin) -> Result<Overview> {
    Ok(ask!(admin.link()?, AdminRequest::Overview, Response::Overview(it) => it)?)
}

/// An authority of an older release knows of none.
pub fn enforcers(admin: &Admin) -> Vec<EnforcerInfo> {
    enforcer::all(admin).unwrap_or_default()
}

/// What the authority has kept of the trail in `folder`, if that is this host's agent's or enforcer's.
pub fn heads(folder: &Path) -> Result<Option<Vec<ChainHead>>> {
    let config = Site::default().load()?;
    let agent = &config.agent;
    if folder.canonicalize().ok() != Some(agent.audit.canonicalize().unwrap_or_default()) {
        return Ok(None);
    }
    let failed =
        |why: Error| anyhow!("cannot get the trail's heads: {why}; or pass them in --heads");
    if is_enforcer(&config) {
        return authkey_enforcer::heads(&config).map(Some).map_err(|why| failed(why.into()));
    }
    match control::ask(&agent.socket, &control::Request::Heads) {
        Ok(control::Response::Heads(heads)) => Ok(Some(heads)),
        Ok(_) => Err(confused()),
        Err(why) => Err(failed(why.into())),
    }
}

/// Hosts may have the same configuration as their enforcers.
pub fn is_enforcer(config: &Config) -> bool {
    !config.enforcer.ports.is_empty() && !config.agent.socket.exists()
}

pub fn confused() -> Error {
    anyhow!("the agent's answer makes no sense; run `systemctl restart authkey-agent`")
}

fn audit_problem(why: Option<String>) -> Option<String> {
    why.map(|why| format!("the audit trail can't be written ({why}); make room for it"))
}

fn describe_agent(status: Status) -> Value {
    let offline_reason = status.offline_reason.as_ref().map(ToString::to_string);
    let mut problems = vec![
        status.tpm_failure,
        offline_reason,
        status.boot_failure,
        audit_problem(status.audit_failure),
    ];
    problems.dedup();
    let jobs = status.jobs.into_iter().map(|job| {
        let (until, denied) = (job.valid_until.as_ref().ok().copied(), job.valid_until.err());
        json!({"job": job.job, "uid": job.uid, "until": until.map(time), "denied": denied.map(|it| it.to_string())})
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

pub fn enforcer_problem(
    EnforcerInfo { name, state, last_error, .. }: &EnforcerInfo,
) -> Option<String> {
    match state {
        NodeState::Online => {
            last_error.as_ref().map(|last_error| format!("enforcer {name}: {last_error}"))
        }
        _ => Some(format!(
            "enforcer {name} is {}, so no path opens for its hosts; see \
             `systemctl status authkey-enforcer` there",
            text(&json!(state))
        )),
    }
}

fn describe_authority(state: Overview, enforcers: &[EnforcerInfo]) -> Value {
    let troubles = enforcers.iter().filter_map(enforcer_problem);
    let (switch, retire) = state.rotation.unzip();
    json!({
        "key": state.key.to_string(),
        "key_in_tpm": state.key_in_tpm,
        "new_key_signs_from": switch.map(time),
        "old_key_trusted_until": retire.map(time),
        "lease_seconds": state.lease.as_secs(),
        "nodes_enrolled": state.enrolled,
        "nodes_online": state.online,
        "nodes_pending": state.pending_nodes,
        "enforcers": enforcers.len(),
        "jobs": state.jobs,
        "scheduler_heard": state.reconciled.map(time),
        "problems": Vec::from_iter(audit_problem(state.audit_failure).into_iter().chain(troubles)),
    })
}

fn lines((name, part): (&String, &Value)) -> String {
    let item = |item: &Value| match item.as_object() {
        Some(job) => {
            let fields =
                ["job", "uid", "until", "denied"].into_iter().filter(|it| !job[*it].is_null());
            fields
                .map(|field| format!("{field} {}", text(&job[field])))
                .collect::<Vec<_>>()
                .join(", ")
        }
        None => text(item),
    };
    let field = |(key, value): (&String, &Value)| {
        let items = value
            .as_array()
            .map_or_else(|| vec![text(value)], |all| all.iter().map(item).collect());
        let items =
            if items.is_empty() { "none".into() } else { items.join(&format!("\n{:25}", "")) };
        format!("  {:23}{items}\n", key.replace('_', " "))
    };
    let fields = part.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
    format!("{name}\n{}", fields.map(field).collect::<String>())
}
