//! `authkey run` on a cluster's node, whose agent serves the job.

use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use authkey_cluster::control::{self, Request, Response};
use authkey_io::{KeyClient, host, report_unprotected};
use authkey_proto::JobId;

use super::background::{Background, Hold, Task};
use super::{Ending, Outcome, Run, ssh, verdict};
use crate::desk::{named_agent, site_socket};
use crate::environment::{Secret, var};
use crate::say;

/// What a further host is told of the job's authority.
pub const AUTHORITY: &str = "cluster";

pub fn run(mut run: Run, name: JobId) -> Result<Ending> {
    let socket = named_agent().filter(|_| run.args.hosts.is_some()).unwrap_or_else(site_socket);
    let agent = KeyClient::connect(&socket).map_err(|error| {
        anyhow!("{error}; see `authkey doctor`, or for a job of this host alone add `--tpm auto`")
    })?;
    let slurm_job = agent.job().filter(|job| job.as_str().parse::<u32>().is_ok()).cloned();
    drop(agent);
    if !run.is_first() {
        let outcome = launch(&mut run, &name, &socket, true)?;
        return Ok(outcome.map_or_else(|ending| ending, |outcome| ssh::send_reports(&outcome)));
    }
    // Whatever this job were called, its processes would be in the scheduler's.
    if let Some(job) = slurm_job {
        ensure!(
            run.args.hosts.is_none() && run.args.job.is_none(),
            "this is inside Slurm's job {job}, which has its name and nodes; leave out --hosts and --job"
        );
        if var("SLURM_JOB_NUM_NODES").is_some_and(|nodes| nodes != "1") {
            say("inside a Slurm job, only what this command starts on this node is watched");
        }
        // The authority says whether a job of Slurm's used the provider at all.
        return Ok(match launch(&mut run, &job, &socket, false)? {
            Ok(outcome) => verdict::judge(&run, &outcome, true, &auditor(&socket, &job)),
            Err(ending) => ending,
        });
    }

    let (nodes, run_id) =
        (run.args.hosts.clone().unwrap_or_default(), u32::from_ne_bytes(host::random()?));
    let task = Task::Hold(Hold { socket: socket.clone().into(), name, run_id, nodes });
    let renewal = match Background::start(&task, &mut run.supervisor)? {
        Ok(renewal) => renewal,
        Err(ending) => return Ok(ending),
    };
    let job: JobId = renewal.answer.parse()?;
    say(format_args!("job {job} uses this node's agent"));
    // The agent audits for a job only while that lasts.
    let judged = launch(&mut run, &job, &socket, true).map(|launched| {
        launched.map(|outcome| verdict::judge(&run, &outcome, true, &auditor(&socket, &job)))
    });
    drop(renewal);

    let released = control::ask(&socket, &Request::ReleaseUserJob(job.clone(), run_id));
    let ending = match judged? {
        Ok(ending) => ending,
        Err(ending) => return Ok(ending),
    };
    match released {
        Ok(Response::Used(false)) if !run.args.allow_unused => return Ok(verdict::unused(ending)),
        Ok(_) => say(format_args!("job {job} has ended; the nodes' agents have its audit trail")),
        Err(error) => say(format_args!(
            "job {job} ends when its grants run out, and may not have used the provider: {error}"
        )),
    }
    Ok(ending)
}

fn launch(
    run: &mut Run,
    job: &JobId,
    socket: &Path,
    uses_ssh: bool,
) -> Result<Result<Outcome, Ending>> {
    let mut environment = run.environment(job, &Secret::Agent(socket.into()))?;
    if uses_ssh {
        // For a launcher whose command line names an ssh of its own.
        environment.forward();
        let options = run.joining_options(job, AUTHORITY);
        ssh::take_over(&mut environment, run.private.path(), None, options)?;
    }
    verdict::announce_allowed(run, &auditor(socket, job))?;
    Ok(run.launch(&environment))
}

fn auditor(socket: &Path, job: &JobId) -> impl Fn(&str) -> Result<()> {
    move |detail| Ok(report_unprotected(socket, job, detail)?)
}
