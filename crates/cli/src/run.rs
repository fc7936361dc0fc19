//! `authkey run`: one job, from its credentials to the verdict on its traffic.

mod args;
mod background;
mod cluster;
mod counts;
mod embedded;
mod job_run;
mod observer;
mod report;
mod ssh;
mod supervisor;
mod verdict;

use std::time::SystemTime;

use anyhow::{Result, ensure};
use authkey_io::{host, site};

pub use self::args::Args;
use self::args::Method;
pub use self::background::serve as serve_background;
use self::job_run::JobRun;
pub use self::ssh::wrapper as ssh_wrapper;
use self::supervisor::Exit;
use crate::agent;
use crate::output::time;

pub const SETUP_FAILED: u8 = 125;

pub fn run(args: Args) -> Result<u8> {
    let exit = run_job(args).or_else(|error| error.downcast::<Exit>())?;
    Ok(exit.into_status())
}

fn run_job(args: Args) -> Result<Exit> {
    ensure!(
        args.method == Method::Tpm || (args.job.is_none() && args.tpm.is_none()),
        "--job and --tpm need --method tpm; to share a key between runs, make one with \
         `authkey keygen FILE` and set FI_AUTHKEY_KEY_FILE"
    );
    ensure!(
        args.method == Method::Tpm || (args.key.is_none() && args.grant_lifetime.is_none()),
        "--key and --grant-lifetime need --method tpm, since only an agent can check a key's list \
         or a grant; leave out --method"
    );
    let method = match args.method {
        Method::Tpm => authkey_proto::Method::Tpm,
        Method::Key => authkey_proto::Method::Key,
    };
    site::Config::load()?.permitted(method.into())?;
    let asks_for_embedded = args.method == Method::Key
        || args.tpm.is_some()
        || args.audit.is_some()
        || args.grant_lifetime.is_some();
    let uses_node_agent = match &args.joining {
        Some(authority) => authority == cluster::AUTHORITY,
        None => args.hosts.is_some() || (!asks_for_embedded && agent::node_socket().is_some()),
    };
    let name = unique_name()?;
    let job = args.job.clone().map_or_else(|| name.parse(), Ok)?;
    let run = JobRun::new(args)?;
    if uses_node_agent { cluster::run(run, job) } else { embedded::run(run, job, &name) }
}

/// A name that sorts by time, and that no other run has.
fn unique_name() -> Result<String> {
    let time = time(SystemTime::now()).replace([':', '-'], "");
    Ok(format!("{time}-{}", hex::encode(host::random::<6>()?)))
}
