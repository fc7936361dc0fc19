//! `authkey run` on a cluster's node, whose agent serves the job.

use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use authkey_cluster::control::{self, Request, Response};
use authkey_io::{KeyClient, host};
use authkey_proto::JobId;

use super::{Args, Ending, Supervisor, verdict, warn_unused};
use crate::desk::{named_agent, site_socket};
use crate::environment::Secret;
use crate::{say, status};

const RETRY: Duration = Duration::from_secs(1);

pub fn run(args: &Args, name: JobId, plugin: &Path, mut supervisor: Supervisor) -> Result<Ending> {
    let socket = named_agent().filter(|_| args.hosts.is_some()).unwrap_or_else(site_socket);
    let (secret, asked) = (Secret::Agent(socket.clone()), KeyClient::connect(&socket));
    let agent = asked.map_err(|error| {
        anyhow!("{error}; see `authkey doctor`, or for a job of this host alone add `--tpm auto`")
    })?;
    // Whatever this job were called, its processes would be in the scheduler's.
    if let Some(job) = agent.job().filter(|job| job.as_str().parse::<u32>().is_ok()).cloned() {
        ensure!(
            args.hosts.is_none() && args.job.is_none(),
            "this is inside Slurm's job {job}, which has its name and nodes; leave out --hosts and --job"
        );
        drop(agent);
        let ending = args.launch(&args.environment(&job, plugin, &secret)?, &mut supervisor);
        return Ok(ending.unwrap_or_else(|ending| ending));
    }
    drop(agent);

    let (nodes, holder) =
        (args.hosts.clone().unwrap_or_default(), u32::from_ne_bytes(host::random()?));
    let hold = Hold { socket: socket.clone(), request: Request::Hold { name, holder, nodes } };
    let (job, lease) = hold.renew()?;
    say(format_args!("job {job} uses this node's agent"));
    let (stop, stopped) = mpsc::channel::<()>();
    let renewing = thread::Builder::new().spawn(move || {
        let mut pause = lease / 8;
        while stopped.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
            // If this keeps failing the grants run out, and the job is told.
            pause = hold.renew().map_or(RETRY.min(pause), |(_, lease)| lease / 8);
        }
    })?;
    let ending = args.environment(&job, plugin, &secret).map(|mut environment| {
        environment.forward();
        args.launch(&environment, &mut supervisor)
    });
    drop(stop);
    let _ = renewing.join();

    let released = control::ask(&socket, &Request::Release(job.clone(), holder));
    let ending = match ending? {
        Ok(ending) => ending,
        Err(ending) => return Ok(ending),
    };
    match released {
        Ok(Response::Used(false)) if !args.allow_unused => {
            warn_unused();
            return Ok(verdict(ending, false));
        }
        Ok(_) => say(format_args!("job {job} has ended; the nodes' agents have its audit trail")),
        Err(error) => say(format_args!("job {job} ends when its grants run out, since {error}")),
    }
    Ok(ending)
}

struct Hold {
    socket: PathBuf,
    request: Request,
}

impl Hold {
    fn renew(&self) -> Result<(JobId, Duration)> {
        match control::ask(&self.socket, &self.request)? {
            Response::Held(job, lease) => Ok((job, lease)),
            _ => Err(status::confused()),
        }
    }
}
