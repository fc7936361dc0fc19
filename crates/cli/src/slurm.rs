//! `authkey slurm`. The installed hooks discard these commands' failures, so that no node is drained.

use std::path::Path;
use std::str::FromStr;
use std::time::Duration;
use std::{env, thread};

use anyhow::{Result, anyhow};
use authkey_authority_client::ask;
use authkey_cluster::config::Config;
use authkey_cluster::control::{self, Request};
use authkey_cluster::pem;
use authkey_cluster::wire::{JobAttempt, JobComponent, Response, SchedulerRequest};
use authkey_io::{KeyClient, report_unprotected};
use tracing::{debug, error, info};

use crate::admin::{self, Site};
use crate::environment::{Choices, Environment, Secret};
use crate::{plugin, print, say, service};

/// How long a job's start waits for the authority, at each step.
const HOOK_PATIENCE: Duration = Duration::from_secs(3);
const WATCH_PATIENCE: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    site: Site,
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
    /// TaskProlog: print the variables that put a task on the provider
    TaskProlog,
    /// Epilog: end the job on this node
    Epilog,
}

pub fn run(Args { site, command }: &Args) -> Result<u8> {
    match command {
        Command::Watch => return Ok(service::serve(|| watch(site.clone()))),
        Command::PrologCtld => announce(&site.load()?)?,
        Command::Prolog => {
            let config = site.load()?;
            if is_protected(&config) || env::var_os("SLURM_HET_JOB_ID").is_some() {
                control::ask(&config.agent.socket, &Request::Prepare(var("SLURM_JOB_ID")?))?;
            }
        }
        Command::TaskProlog => task_prolog(site)?,
        // Whatever the configuration says now, the job may have a grant.
        Command::Epilog => {
            let socket = site.agent_socket();
            if socket.exists() {
                control::ask(&socket, &Request::Finish(var("SLURM_JOB_ID")?))?;
            }
        }
    }
    Ok(0)
}

fn var<T: FromStr>(name: &str) -> Result<T> {
    let value = env::var(name).ok().and_then(|value| value.parse().ok());
    value.ok_or_else(|| anyhow!("{name} is missing or odd; only Slurm should run this command"))
}

/// A job whose partition is unknown is protected.
fn is_protected(config: &Config) -> bool {
    var("SLURM_JOB_PARTITION").map_or(true, |partition: String| config.slurm.protects(&partition))
}

fn announce(config: &Config) -> Result<()> {
    let parts = match var::<u32>("SLURM_HET_JOB_ID") {
        // Another component's partition may be what protects it.
        Ok(job) => authkey_scheduler::configured(config).list_jobs(Some(job))?,
        Err(_) if !is_protected(config) => Vec::new(),
        Err(_) => {
            let attempt =
                JobAttempt { id: var("SLURM_JOB_ID")?, run: var("SLURM_JOB_RESTART_COUNT")? };
            vec![JobComponent {
                job: attempt.id,
                attempt,
                uid: var("SLURM_JOB_UID")?,
                nodes: Some(var("SLURM_JOB_NODELIST")?),
            }]
        }
    };
    for part in parts {
        let mut link = admin::link(config, &config.slurm.identity, HOOK_PATIENCE)?;
        ask!(link, SchedulerRequest::Start(part), Response::Done => ())?;
    }
    Ok(())
}

/// When in doubt the task is put on the provider, which then says what is wrong.
fn task_prolog(site: &Site) -> Result<()> {
    let config = site.load().map_err(say).unwrap_or_default();
    let socket: &Path = &config.agent.socket;
    // A task of a heterogeneous job is told only one component's partition.
    let has_grant = || {
        env::var_os("SLURM_HET_SIZE").is_some()
            && KeyClient::connect(socket).is_ok_and(|agent| agent.job().is_some())
    };
    if !is_protected(&config) && !has_grant() {
        return Ok(());
    }
    let mut notices = Vec::new();
    let choices = Choices::from_environment().unwrap_or_else(|error| {
        notices.push(error.to_string());
        Choices::strictest()
    });
    let mut environment = Environment::new(&Secret::Agent(socket.into()), &choices);
    let job = var("SLURM_HET_JOB_ID").or_else(|_| var("SLURM_JOB_ID"));
    if let Ok(job) = &job {
        environment.name_job(job);
    }
    // One task of each step speaks for all.
    if var("SLURM_PROCID").is_ok_and(|task: u32| task == 0) {
        notices.extend(environment.overrides());
        if let (Some(notice), Ok(job)) = (choices.allowed.notice(), &job) {
            notices.push(format!("warning: {notice}"));
            report_unprotected(socket, job, &notice).unwrap_or_else(say);
        }
        environment.add_notices(notices);
    }
    let found = plugin::folder().and_then(|folder| environment.add_plugin(&folder));
    print(&environment.for_task_prolog()).and(job).and(found)
}

fn watch(site: Site) -> Result<()> {
    let mut config = site.load()?;
    pem::read_identity(&config.slurm.identity)?;
    let mut last_failure = None;
    let repeat = move || loop {
        // The hooks read it each time, and a job that only they protected would be ended here.
        config = site.load().unwrap_or(config);
        let outcome = survey(&config);
        let failure = outcome.as_ref().err().map(ToString::to_string);
        match &failure {
            _ if failure == last_failure => {}
            Some(why) => error!("no grant is being renewed: {why}"),
            None => info!("grants are being renewed again"),
        }
        last_failure = failure;
        thread::sleep(outcome.map_or(RETRY, |lease| config.slurm.interval.0.min(lease / 8)));
    };
    Ok(thread::Builder::new().spawn(repeat).map(drop)?)
}

/// Gives the length of a lease.
fn survey(config: &Config) -> Result<Duration> {
    let mut link = admin::link(config, &config.slurm.identity, WATCH_PATIENCE)?;
    let lease = ask!(link, SchedulerRequest::BeginReconcile, Response::Lease(it) => it)?;
    let jobs = authkey_scheduler::configured(config).list_jobs(None)?;
    debug!("the scheduler lists {} jobs and components", jobs.len());
    ask!(link, SchedulerRequest::Reconcile(jobs), Response::Done => ())?;
    Ok(lease)
}
