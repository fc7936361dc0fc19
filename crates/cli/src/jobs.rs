//! `authkey jobs` and `authkey revoke`.

use std::time::Duration;

use anyhow::Result;
use authkey_agent::embedded::PolicyStore;
use authkey_proto::shared::{KeyRequest, KeyResponse};
use authkey_proto::{Clock, DenyReason, JobId};
use serde_json::json;

use crate::desk::{Authority, Purpose, home, site_agent};
use crate::{parse, print, say, status};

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
    let authority = Authority::open(Purpose::ListOrTake)?;
    let job = authority.job(job)?;
    let response = authority.ask(KeyRequest::RevokeJob(job.clone(), expires))?;
    say(format_args!("revoked job {job} for {}", humantime::format_duration(expires)));
    if response == KeyResponse::NotRunning {
        say(format_args!(
            "warning: no job {job} is on record as running, so this may stop nothing; check the \
             name with `authkey jobs`, and end a `--method key` run by hand"
        ));
    }
    Ok(())
}

/// Prints a line for each running job and node.
pub fn list(as_json: bool) -> Result<()> {
    let runs: Vec<_> = match site_agent() {
        Some(socket) => {
            let status = status::of_agent(&socket)?;
            let state =
                |reason| if reason == DenyReason::JobRevoked { "revoked" } else { "denied" };
            let run = |it: authkey_cluster::control::JobStatus| {
                (
                    it.job,
                    status.node.clone(),
                    it.valid_until.map_or_else(|why| state(why.reason), |_| "running"),
                )
            };
            status.jobs.into_iter().map(run).collect()
        }
        None => {
            let home = home()?;
            let (policy, now) = (PolicyStore::new(&home).read()?, home.clock().now());
            let state =
                |run| if policy.check_unrevoked(run, now).is_ok() { "running" } else { "revoked" };
            policy.running(now).map(|run| (run.job.clone(), run.node.clone(), state(run))).collect()
        }
    };
    if as_json {
        let objects =
            runs.iter().map(|(job, node, state)| json!({"job": job, "node": node, "state": state}));
        return print(&format!("{}\n", json!(objects.collect::<Vec<_>>())));
    }
    print(
        &runs
            .iter()
            .map(|(job, node, state)| format!("{job} {node} {state}\n"))
            .collect::<String>(),
    )
}
