//! `authkey slurm`. The installed hooks discard these commands' failures, so that no node is drained.

use std::str::FromStr;
use std::time::Duration;
use std::{env, thread};

use anyhow::{Result, anyhow};
use authkey_authority_client::{Backoff, ask};
use authkey_cluster::config::Config;
use authkey_cluster::control::{self, Request};
use authkey_cluster::pem;
use authkey_cluster::wire::{JobAttempt, JobComponent, Response, SchedulerRequest};
use authkey_io::{KeyClient, report_unprotected};
use tracing::{debug, error, info};

use crate::admin::{self, ConfigArg};
use crate::environment::{Credentials, Environment, Transports};
use crate::output::{print, print_message};
use crate::{plugin, service};

/// How long a job's start waits for the authority, at each step.
const HOOK_TIMEOUT: Duration = Duration::from_secs(3);
const RECONCILE_TIMEOUT: Duration = Duration::from_secs(30);
const RETRY_BACKOFF: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    config_arg: ConfigArg,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Keep telling the authority which jobs run, which renews their grants and ends the rest
    Watch,
    /// PrologSlurmctld: tell the authority that a job starts
    PrologCtld,
    /// Prolog: have this node's agent get ready for the job
    Prolog,
    /// TaskProlog: print the variables that make a task use the provider
    TaskProlog,
    /// Epilog: end the job on this node
    Epilog,
}

pub fn run(Args { config_arg, command }: &Args) -> Result<u8> {
    match command {
        Command::Watch => return Ok(service::run(|| watch(config_arg.clone()))),
        Command::PrologCtld => announce_start(&config_arg.load()?)?,
        Command::Prolog => {
            let config = config_arg.load()?;
            if is_protected(&config) || env::var_os("SLURM_HET_JOB_ID").is_some() {
                control::ask(&config.agent.socket, &Request::Prepare(slurm_var("SLURM_JOB_ID")?))?;
            }
        }
        Command::TaskProlog => task_prolog(config_arg)?,
        // Whatever the configuration says now, the job may have a grant.
        Command::Epilog => {
            let socket = config_arg.agent_socket();
            if socket.exists() {
                control::ask(&socket, &Request::Finish(slurm_var("SLURM_JOB_ID")?))?;
            }
        }
    }
    Ok(0)
}

fn slurm_var<T: FromStr>(name: &str) -> Result<T> {
    let value = env::var(name).ok().and_then(|value| value.parse().ok());
    value.ok_or_else(|| anyhow!("{name} is missing or odd; only Slurm should run this command"))
}

/// A job whose partition is unknown is protected.
fn is_protected(config: &Config) -> bool {
    slurm_var("SLURM_JOB_PARTITION")
        .map_or(true, |partition: String| config.slurm.protects(&partition))
}

fn announce_start(config: &Config) -> Result<()> {
    let components = match slurm_var::<u32>("SLURM_HET_JOB_ID") {
        // Another component's partition may be what protects it.
        Ok(job) => authkey_scheduler::configured(config).list_jobs(Some(job))?,
        Err(_) if !is_protected(config) => Vec::new(),
        Err(_) => {
            let attempt = JobAttempt {
                id: slurm_var("SLURM_JOB_ID")?,
                run: slurm_var("SLURM_JOB_RESTART_COUNT")?,
            };
            vec![JobComponent {
                job: attempt.id,
                attempt,
                uid: slurm_var("SLURM_JOB_UID")?,
                nodes: Some(slurm_var("SLURM_JOB_NODELIST")?),
            }]
        }
    };
    for component in components {
        let mut connection = admin::connect(config, &config.slurm.identity, HOOK_TIMEOUT)?;
        ask!(connection, SchedulerRequest::Start(component), Response::Done => ())?;
    }
    Ok(())
}

/// When in doubt the task is made to use the provider, which then says what is wrong.
fn task_prolog(config_arg: &ConfigArg) -> Result<()> {
    let config = config_arg.load().map_err(print_message).unwrap_or_default();
    let socket = &config.agent.socket;
    // A task of a heterogeneous job is told only one component's partition.
    let has_grant = || {
        env::var_os("SLURM_HET_SIZE").is_some()
            && KeyClient::connect(socket).is_ok_and(|agent| agent.job().is_some())
    };
    if !is_protected(&config) && !has_grant() {
        return Ok(());
    }
    let mut notices = Vec::new();
    let transports = Transports::from_environment().unwrap_or_else(|error| {
        notices.push(error.to_string());
        Transports::strictest()
    });
    let mut environment = Environment::new(&Credentials::Agent(socket.into()), &transports);
    let job = slurm_var("SLURM_HET_JOB_ID").or_else(|_| slurm_var("SLURM_JOB_ID"));
    if let Ok(job) = &job {
        environment.set_job(job);
    }
    // Only one task of each step prints the notices.
    if slurm_var("SLURM_PROCID").is_ok_and(|task: u32| task == 0) {
        notices.extend(environment.replacement_notice());
        if let (Some(notice), Ok(job)) = (transports.allowed.notice(), &job) {
            notices.push(format!("warning: {notice}"));
            report_unprotected(socket, job, &notice).unwrap_or_else(print_message);
        }
        environment.add_notices(notices);
    }
    let found = plugin::folder().and_then(|folder| environment.add_plugin(&folder));
    print(&environment.for_task_prolog()).and(job).and(found)
}

fn watch(config_arg: ConfigArg) -> Result<()> {
    let mut config = config_arg.load()?;
    pem::read_identity(&config.slurm.identity)?;
    let mut last_failure = None;
    let mut backoff = Backoff::new(RETRY_BACKOFF, RETRY_BACKOFF);
    // The thread is never joined, so that stopping the service doesn't wait for squeue.
    thread::Builder::new().spawn(move || {
        loop {
            // The hooks read the file each time, and a job that only they protected would be ended.
            config = config_arg.load().unwrap_or(config);
            let outcome = reconcile(&config);
            let failure = outcome.as_ref().err().map(ToString::to_string);
            match &failure {
                _ if failure == last_failure => {}
                Some(why) => error!("no grant is being renewed: {why}"),
                None => info!("grants are being renewed again"),
            }
            last_failure = failure;
            thread::sleep(match outcome {
                Ok(lifetime) => config.slurm.interval.0.min(lifetime / 8),
                Err(_) => backoff.next_delay(),
            });
        }
    })?;
    Ok(())
}

/// Sends the list of running jobs to the authority, and gives how long a grant lasts.
fn reconcile(config: &Config) -> Result<Duration> {
    let mut connection = admin::connect(config, &config.slurm.identity, RECONCILE_TIMEOUT)?;
    let lifetime =
        ask!(connection, SchedulerRequest::BeginReconcile, Response::Lease(lifetime) => lifetime)?;
    let jobs = authkey_scheduler::configured(config).list_jobs(None)?;
    debug!("the scheduler lists {} jobs and components", jobs.len());
    ask!(connection, SchedulerRequest::Reconcile(jobs), Response::Done => ())?;
    Ok(lifetime)
}
