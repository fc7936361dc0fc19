//! `authkey run` on a cluster's node, whose agent serves the job.

use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use authkey_cluster::control::{self, Request, Response};
use authkey_io::{KeyClient, host, report_unprotected};
use authkey_proto::JobId;

use super::background::{Background, Task};
use super::job_run::JobRun;
use super::supervisor::Exit;
use super::{report, ssh, verdict};
use crate::agent;
use crate::environment::Credentials;
use crate::input::var;
use crate::output::say;

/// What a further host is told of the job's authority.
pub const AUTHORITY: &str = "cluster";

pub fn run(mut run: JobRun, name: JobId) -> Result<Exit> {
    let named = agent::socket_from_environment().filter(|_| run.args.hosts.is_some());
    let socket = named.unwrap_or_else(agent::configured_socket);
    let client = KeyClient::connect(&socket).map_err(|error| {
        anyhow!("{error}; see `authkey doctor`, or for a job of this host alone add `--tpm auto`")
    })?;
    let schedulers_job = client.job().filter(|job| job.is_schedulers()).cloned();
    drop(client);
    if !run.is_first_host() {
        return execute(&mut run, &name, &socket, true);
    }
    // Whatever this job were called, its processes would be in the scheduler's.
    if let Some(job) = schedulers_job {
        ensure!(
            run.args.hosts.is_none() && run.args.job.is_none(),
            "this is inside the scheduler's job {job}, which has its name and nodes; leave out --hosts and --job"
        );
        if var("SLURM_JOB_NUM_NODES").is_some_and(|nodes| nodes != "1") {
            say!("inside a Slurm job, only what this command starts on this node is watched");
        }
        return execute(&mut run, &job, &socket, false);
    }

    let nodes = run.args.hosts.clone().unwrap_or_default();
    let run_id = u32::from_ne_bytes(host::random()?);
    let request = Request::RegisterUserJob { name, run_id, nodes };
    let task = Task::Register { socket: socket.clone().into(), request };
    let registration = Background::start(&task, &mut run.supervisor)?;
    let job: JobId = registration.answer.parse()?;
    say!("job {job} uses this node's agent");
    // The agent audits for a job only while it is registered, so the verdict comes first.
    let executed = execute(&mut run, &job, &socket, true);
    drop(registration);

    let released = control::ask(&socket, &Request::ReleaseUserJob(job.clone(), run_id));
    let exit = executed?;
    match released {
        Ok(Response::Used(false)) if !run.args.allow_unused => {
            return Ok(verdict::report_unused(exit));
        }
        Ok(_) => say!("job {job} has ended; the nodes' agents have its audit trail"),
        Err(error) => say!(
            "job {job} ends when its grants run out, and may not have used the provider: {error}"
        ),
    }
    Ok(exit)
}

/// Runs the command, and then gives the verdict or, on a further host, sends the report.
fn execute(run: &mut JobRun, job: &JobId, socket: &Path, is_users_job: bool) -> Result<Exit> {
    let mut environment = run.environment(job, &Credentials::Agent(socket.into()))?;
    // The launcher may use an ssh or a scheduler's agent that bypasses the wrapper.
    environment.forward_over_ssh();
    if is_users_job {
        control::ask(socket, &Request::AwaitIpsec(job.clone()))?;
        let options = run.joining_options(job, AUTHORITY);
        ssh::install_wrapper(&mut environment, run.private_folder.path(), None, options)?;
    }
    let audit = |detail: &str| Ok(report_unprotected(socket, job, detail)?);
    verdict::announce_allowed(run, &audit)?;
    let outcome = run.execute(environment)?;
    if !run.is_first_host() {
        return Ok(report::send(&outcome));
    }
    // Only the authority knows whether any node's process used the provider.
    Ok(verdict::decide(run, &outcome, true, &audit))
}
