//! The service that keeps telling the authority which jobs run.

use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use authkey_authority_client::{Backoff, ask};
use authkey_cluster::config::Config;
use authkey_cluster::pem;
use authkey_cluster::wire::{JobListing, Response, SchedulerRequest};
use authkey_io::host;
use authkey_proto::JobPrefix;
use authkey_scheduler::slurm::site;
use tracing::{debug, error, info};

use crate::admin::{self, ConfigArg};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const RETRY_BACKOFF: Duration = Duration::from_secs(1);
/// Slurm is asked at least this often in each grant's lifetime.
const LISTINGS_PER_LEASE: u32 = 8;

pub fn start(config_arg: ConfigArg) -> Result<()> {
    let mut config = config_arg.load(&[])?;
    pem::read_identity(&config.slurm.identity)?;
    let (mut last_failure, mut last_problem) = (None, None);
    let mut backoff = Backoff::new(RETRY_BACKOFF, RETRY_BACKOFF);
    // The thread is never joined, so that stopping the service doesn't wait for squeue.
    thread::Builder::new().spawn(move || {
        for round in 0.. {
            // The hooks read the file each time too.
            let fault = config_arg.load_levels().map(|new| config = new).err();
            let outcome = reconcile(&config, fault, round, &mut last_problem);
            let failure = outcome.as_ref().err().map(ToString::to_string);
            match &failure {
                _ if failure == last_failure => {}
                Some(why) => error!("no grant is being renewed: {why}"),
                None => info!("grants are being renewed again"),
            }
            last_failure = failure;
            thread::sleep(outcome.unwrap_or_else(|_| backoff.next_delay()));
        }
    })?;
    Ok(())
}

/// Sends the authority what Slurm says of its jobs, and gives the time until the next round.
fn reconcile(
    config: &Config,
    fault: Option<anyhow::Error>,
    round: usize,
    last_problem: &mut Option<String>,
) -> Result<Duration> {
    let connect = || admin::connect(config, &config.slurm.identity, REQUEST_TIMEOUT);
    let mut connection = connect()?;
    let (lease, prefix, followed) = ask!(connection, SchedulerRequest::BeginReconcile, Response::Followed { lease, prefix, numbers } => (lease, prefix, numbers))?;
    let mut listing = match list_jobs(config, &followed, round) {
        Ok(listing) => listing,
        Err(why) => {
            // The authority has closed a connection that waited for a hung squeue.
            connect()?.call(SchedulerRequest::ReportFailure(why.to_string()))?;
            return Err(why);
        }
    };
    listing.problem = fault.map(|why| why.to_string()).or_else(|| settings_problem(config, prefix));
    if listing.problem != *last_problem
        && let Some(why) = &listing.problem
    {
        error!("{why}");
    }
    last_problem.clone_from(&listing.problem);
    debug!("the scheduler lists {} jobs and components", listing.components.len());
    let interval = config.slurm.interval.0.min(lease / LISTINGS_PER_LEASE);
    ask!(connection, SchedulerRequest::Reconcile(listing, interval), Response::Done => ())?;
    Ok(interval)
}

/// Slurm answers that it has no such job if it merely hides one, and that would end the job.
fn list_jobs(config: &Config, followed: &[u32], round: usize) -> Result<JobListing> {
    let listing =
        authkey_scheduler::gather(&*authkey_scheduler::configured(config), followed, round)?;
    let uid = host::uid();
    ensure!(
        uid == 0
            || listing.forgotten.is_empty()
            || !site::hides_jobs_from(&site::settings(&config.slurm)?, uid),
        "Slurm's PrivateData hides jobs from uid {uid}; run authkey-slurm as root or as SlurmUser"
    );
    Ok(listing)
}

/// Stopping for one of these would end every job's renewals, so the authority reports it instead.
fn settings_problem(config: &Config, prefix: Option<JobPrefix>) -> Option<String> {
    if let Err(fault) = config.clone().checked(&["slurm"]) {
        return Some(fault.to_string());
    }
    let slurm = &config.slurm;
    if slurm.prefix != prefix {
        let remedy = prefix.map_or("remove it".into(), |prefix| format!("set it to \"{prefix}\""));
        return Some(format!(
            "`prefix` under [slurm] is not that of the scheduler's identity; {remedy} on all of this Slurm's hosts"
        ));
    }
    let names_any = slurm.partitions.is_some() || !slurm.partition.is_empty();
    slurm.unknown_partition(&names_any.then(|| site::partitions(slurm))?.ok()?)
}
