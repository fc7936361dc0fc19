//! `authkey slurm`. The installed hooks discard these commands' failures, so that no node is drained.

mod job_start;
mod variables;
mod watch;

use std::env;

use anyhow::Result;
use authkey_cluster::control::{self, Request};
use authkey_io::{KeyClient, report_unprotected};

use self::variables::{is_protected, slurm_var};
use crate::admin::ConfigArg;
use crate::environment::{Credentials, Environment, Transports};
use crate::output::{print, print_message};
use crate::{plugin, service};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    config_arg: ConfigArg,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Keep telling the authority which jobs run, which renews their grants, and which have ended
    Watch,
    /// PrologSlurmctld: tell the authority that a job starts, or else requeue or delay it
    PrologCtld,
    /// Prolog: have this node's agent get the job's grant, or else requeue or delay it
    Prolog,
    /// TaskProlog: print the variables that make a task use the provider
    TaskProlog,
    /// Epilog: end the job on this node
    Epilog,
}

pub fn run(Args { config_arg, command }: &Args) -> Result<u8> {
    match command {
        Command::Watch => return Ok(service::run(|| watch::start(config_arg.clone()))),
        Command::PrologCtld => job_start::announce(&config_arg.load()?)?,
        Command::Prolog => job_start::prepare(&config_arg.load()?)?,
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
