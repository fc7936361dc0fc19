//! `authkey slurm`. The installed hooks discard these commands' failures, so that no node is drained.

mod health;
mod job_file;
mod job_start;
mod monitor;
mod task_prolog;
mod variables;
mod watch;

use anyhow::Result;
use authkey_cluster::control::{self, Request};
use authkey_scheduler::Host;
use authkey_scheduler::slurm::sluids;

use self::job_file::JobFile;
use self::variables::slurm_var;
use crate::admin::ConfigArg;
use crate::service;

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
    /// Watch this node's jobs for data that goes around authkey, and act on that as their levels say
    Monitor,
    /// PrologSlurmctld: tell the authority that a job starts, or else requeue or delay it
    PrologCtld,
    /// Prolog: have this node's agent get the job's grant, or else requeue or delay it
    Prolog {
        /// Only note which job the caller is in, since that job's prolog has not run
        #[arg(long)]
        late: bool,
    },
    /// TaskProlog: print the variables that make a task use the provider
    TaskProlog,
    /// Epilog: end the job on this node
    Epilog,
    /// HealthCheckProgram: drain this node if it can't serve jobs, and resume it when it can
    Health {
        /// Resume it if authkey has drained it, whatever its health
        #[arg(long)]
        resume: bool,
    },
}

pub fn run(Args { config_arg, command }: &Args) -> Result<u8> {
    match command {
        Command::Watch => return Ok(service::run(|| watch::start(config_arg.clone()))),
        Command::Monitor => return Ok(service::run(|| monitor::start(config_arg.clone()))),
        Command::PrologCtld => job_start::announce(&config_arg.load(&[])?)?,
        Command::Prolog { late: false } => job_start::prepare(config_arg)?,
        Command::Prolog { late: true } => {
            let host = Host::new(&config_arg.load(&[]).unwrap_or_default());
            sluids::note_own(&host, slurm_var("SLURM_JOB_ID")?)?
        }
        Command::TaskProlog => return task_prolog::run(config_arg),
        Command::Epilog => epilog(config_arg)?,
        Command::Health { resume } => health::run(config_arg, *resume)?,
    }
    Ok(0)
}

/// Whatever the configuration says now, the job may have a grant.
fn epilog(config_arg: &ConfigArg) -> Result<()> {
    let (number, config) = (slurm_var("SLURM_JOB_ID")?, config_arg.load(&[]).unwrap_or_default());
    JobFile::remove(number);
    sluids::forget(&Host::new(&config), number);
    if config.agent.socket.exists() {
        control::ask(&config.agent.socket, &Request::Finish(number))?;
    }
    Ok(())
}
