//! `authkey jobs` and `authkey revoke`.

use std::time::Duration;

use anyhow::Result;
use authkey_agent::embedded::PolicyStore;
use authkey_proto::shared::{KeyRequest, KeyResponse};
use authkey_proto::{Clock, DenyReason, JobId};
use serde_json::{Value, json};

use crate::key_service::{Audit, KeyService, open_home};
use crate::output::{ListFormat, print, print_line, say};
use crate::{agent, parse};

#[derive(clap::Args)]
pub struct Revoke {
    /// The job, which need not have started
    #[arg(long, value_name = "NAME")]
    job: JobId,
    /// How long the name stays revoked; this replaces any earlier revocation
    #[arg(long, value_name = "DURATION", default_value = "30d", value_parser = parse::expiry)]
    expires: Duration,
}

pub fn revoke(Revoke { job, expires }: Revoke) -> Result<()> {
    let service = KeyService::open(Audit::BestEffort)?;
    let job = service.full_job_name(job)?;
    let response = service.ask(KeyRequest::RevokeJob(job.clone(), expires))?;
    say!("revoked job {job} for {}", humantime::format_duration(expires));
    if response == KeyResponse::NotRunning {
        say!(
            "warning: no job {job} is on record as running, so this may stop nothing; check the \
             name with `authkey jobs`, and end a `--method key` run by hand"
        );
    }
    Ok(())
}

/// Prints a line for each running job and node.
pub fn list(format: &ListFormat) -> Result<()> {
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
        let home = open_home()?;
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
