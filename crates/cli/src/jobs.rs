//! `authkey jobs` and `authkey revoke`.

use std::time::Duration;

use anyhow::Result;
use authkey_agent::embedded::PolicyStore;
use authkey_cluster::wire::{AdminRequest, Response};
use authkey_proto::shared::{KeyRequest, KeyResponse};
use authkey_proto::{Clock, DenyReason, JobId};
use serde_json::{Value, json};

use crate::admin::Admin;
use crate::key_service::{Audit, KeyService, is_for_cluster, open_home_unless_in_cluster};
use crate::output::{Format, print, print_line, say};
use crate::{agent, parse};

#[derive(clap::Args)]
pub struct Revoke {
    #[command(flatten)]
    admin: Admin,
    #[command(flatten)]
    format: Format,
    /// The job, which need not have started
    #[arg(long, value_name = "NAME")]
    job: JobId,
    /// How long the name stays revoked at least. A job that is running then stays revoked until it ends
    #[arg(long, value_name = "DURATION", default_value = "30d", value_parser = parse::expiry)]
    expires: Duration,
    /// Lift the job's revocation instead
    #[arg(long, conflicts_with = "expires")]
    lift: bool,
}

pub fn revoke(Revoke { admin, format, job, expires, lift }: Revoke) -> Result<()> {
    let (job, response) = if is_administrator(&admin)? {
        let request = if lift {
            AdminRequest::ReinstateJob(job.clone())
        } else {
            AdminRequest::RevokeJob(job.clone(), expires)
        };
        let response = match admin.connect()?.call(request)? {
            Response::NoChange => None,
            Response::Keys(outcome) => Some(outcome?),
            _ => Some(KeyResponse::Done),
        };
        (job, response)
    } else {
        let service = KeyService::open(if lift { Audit::Required } else { Audit::BestEffort })?;
        let job = service.full_job_name(job)?;
        let request = if lift {
            KeyRequest::ReinstateJob(job.clone())
        } else {
            KeyRequest::RevokeJob(job.clone(), expires)
        };
        (job, Some(service.ask(request)?))
    };
    if lift {
        return format.report(
            response.is_some(),
            format!("lifted the revocation of job {job}"),
            format!("job {job} is not revoked"),
        );
    }
    format.report(
        response.is_some(),
        format!("revoked job {job}"),
        format!("job {job} is revoked already"),
    )?;
    if response == Some(KeyResponse::NotRunning) {
        say!(
            "warning: no job {job} is on record as running, so this may stop nothing; check the \
             name with `authkey jobs`, and end a `--method key` run by hand"
        );
    }
    Ok(())
}

/// Whether the command has an administrator's identity, and is not meant for a job's own agent or a
/// state folder.
fn is_administrator(admin: &Admin) -> Result<bool> {
    if admin.names_identity() {
        return Ok(true);
    }
    let may_be = agent::socket_from_environment().is_none()
        && (admin.config.is_named() || is_for_cluster()?);
    Ok(may_be && admin.has_identity(&admin.config.load(&[])?))
}

/// Prints a line for each running job and node.
pub fn list(format: &Format) -> Result<()> {
    let mut runs = Vec::new();
    if let Some(socket) = agent::node_socket() {
        let status = agent::status(&socket)?;
        for run in status.jobs {
            let state = match run.valid_until {
                Ok(_) => "running",
                Err(why) if why.reason == DenyReason::JobRevoked => "revoked",
                Err(_) => "denied",
            };
            runs.push((run.job, status.node.clone(), state));
        }
    } else {
        let home = open_home_unless_in_cluster()?;
        let policy = PolicyStore::new(&home).read()?;
        let now = home.clock().now();
        for run in policy.running(now) {
            let state =
                if policy.check_unrevoked(run, now).is_ok() { "running" } else { "revoked" };
            runs.push((run.job.clone(), run.node.clone(), state));
        }
    }
    if format.json {
        let object = |(job, node, state)| json!({"job": job, "node": node, "state": state});
        return print_line(Value::from_iter(runs.into_iter().map(object)));
    }
    let lines = runs.iter().map(|(job, node, state)| format!("{job} {node} {state}\n"));
    print(&lines.collect::<String>())
}
