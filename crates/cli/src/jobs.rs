//! `authkey jobs` and `authkey revoke`.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use authkey_agent::embedded::Store;
use authkey_proto::JobId;
use authkey_proto::shared::{KeyRequest, KeyResponse};

use crate::authority::{Authority, Purpose, home};
use crate::{parse, print, say};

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
    let response =
        Authority::open(Purpose::ListOrTake)?.ask(KeyRequest::RevokeJob(job.clone(), expires))?;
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
pub fn list() -> Result<()> {
    let (ledger, now) = (Store::new(&home()?).read()?, SystemTime::now());
    let lines = ledger.running(now).map(|run| {
        let state = if ledger.check_unrevoked(run, now).is_ok() { "running" } else { "revoked" };
        format!("{} {} {state}\n", run.job, run.node)
    });
    print(&lines.collect::<String>())
}
