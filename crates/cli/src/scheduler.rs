//! `authkey scheduler`: what the hooks of a scheduler other than Slurm run.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use authkey_authority_client::ask;
use authkey_cluster::control::{self, Request};
use authkey_cluster::wire::{JobRef, Response, SchedulerRequest};
use authkey_proto::JobId;
use authkey_scheduler::{Host, attached};
use serde_json::json;

use crate::admin::{self, ConfigArg};
use crate::output::{Format, join, say};
use crate::parse;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    config_arg: ConfigArg,
    #[command(flatten)]
    format: Format,
    /// The scheduler's identity
    #[arg(long, global = true, value_name = "FILE", default_value = "/etc/authkey/scheduler.pem")]
    identity: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Tell the authority that a job starts, or that it has other nodes now
    Start {
        /// The identity's prefix, a colon, and the scheduler's own name for the job
        job: JobId,
        /// The job's user, by name or uid
        #[arg(long, value_parser = parse::user)]
        user: u32,
        /// The job's nodes, such as n[1-4],login
        #[arg(long, value_parser = parse::node_list)]
        nodes: String,
    },
    /// Extend the grants of the jobs that still run
    Renew { jobs: Vec<JobId> },
    /// End jobs on all their nodes
    End {
        #[arg(required = true)]
        jobs: Vec<JobId>,
        /// They may run again, and keep their revocations and their places on shared keys' lists
        #[arg(long)]
        requeue: bool,
    },
    /// As root on a node, say which cgroup is a job's, and wait until the node has the job's grant
    Attach {
        job: JobId,
        /// Its folder, or its path in /proc/PID/cgroup
        #[arg(long, value_name = "PATH")]
        cgroup: PathBuf,
        /// The scheduler's own user, if that one manages the cgroup in root's place
        #[arg(long, value_name = "USER", value_parser = parse::user)]
        manager: Option<u32>,
    },
}

pub fn run(Args { config_arg, format, identity, command }: Args) -> Result<()> {
    let config = config_arg.load(&[])?;
    let connect = || admin::connect(&config, &identity, REQUEST_TIMEOUT);
    let (verb, count, request) = match command {
        Command::Start { job, user, nodes } => {
            let request = SchedulerRequest::StartNamed { job: job.clone(), uid: user, nodes };
            let changed = !matches!(connect()?.call(request)?, Response::NoChange);
            return format.report(
                changed,
                format!("started job {job}"),
                format!("job {job} has those nodes"),
            );
        }
        Command::Attach { job, cgroup, manager } => {
            ensure!(job.prefix().is_some(), "{job} has no prefix; name the job as `start` did");
            control::ask(&config.agent.socket, &Request::Prepare(JobRef::Name(job.clone())))?;
            return format.report(
                attached::attach(&Host::new(&config), &job, &cgroup, manager)?,
                format!("attached {cgroup:?} to job {job}"),
                format!("job {job} has that cgroup"),
            );
        }
        Command::Renew { jobs } => ("renewed", jobs.len(), SchedulerRequest::RenewNamed(jobs)),
        Command::End { jobs, requeue } => {
            ("ended", jobs.len(), SchedulerRequest::EndNamed { jobs, is_requeue: requeue })
        }
    };
    let not_running = ask!(connect()?, request, Response::NotRunning(jobs) => jobs)?;
    if !not_running.is_empty() {
        say!("the authority has no running job {}", join(&not_running, ", "));
    }
    let changed = count.saturating_sub(not_running.len());
    let fields = json!({"not_running": not_running});
    format.report_with(
        changed > 0,
        format!("{verb} {changed} of {count} jobs"),
        format!("{verb} no job"),
        fields,
    )
}
