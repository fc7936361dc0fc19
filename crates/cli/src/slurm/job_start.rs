//! The hooks that get a job its grants. A protected job that can't have them does not start.
//!
//! A hook that fails would drain its node, or kill a job that Slurm can't requeue. So these hooks
//! requeue the job themselves, and otherwise keep it waiting.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use authkey_authority_client::{Backoff, ask};
use authkey_cluster::config::{Config, Level};
use authkey_cluster::control::{self, Request};
use authkey_cluster::wire::{
    JobAttempt, JobComponent, JobRef, JobState, Response, SchedulerRequest,
};
use authkey_scheduler::slurm::sluids;
use authkey_scheduler::{Host, Scheduler};

use super::job_file::{self, JobFile};
use super::variables::{partition_levels, slurm_var};
use crate::admin::{self, ConfigArg};
use crate::output::{print_message, say};

/// How long a job's start waits for the authority, at each step.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// The same for a job that is only observed, and starts without its grants.
const OBSERVED_TIMEOUT: Duration = Duration::from_millis(750);
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(2);
/// Every node of a large job may be waiting, so Slurm is asked no more often than this.
const SCHEDULER_INTERVAL: Duration = Duration::from_secs(5);
/// A job that a node has failed after this many restarts is held, since it may keep getting that node.
const MAX_RESTARTS: u32 = 5;

/// Tells the authority of the job.
pub fn announce(config: &Config) -> Result<()> {
    let scheduler = authkey_scheduler::configured(config);
    let announce_within = |timeout| {
        for component in components_to_announce(config, &*scheduler)? {
            let mut connection = admin::connect(config, &config.slurm.identity, timeout)?;
            ask!(connection, SchedulerRequest::Start(component), Response::Done => ())?;
        }
        Ok(())
    };
    if !needs_grants(config) {
        // The grants serve only a step that opts in, and otherwise come with the next listing.
        return announce_within(OBSERVED_TIMEOUT);
    }
    let announce = || announce_within(REQUEST_TIMEOUT);
    // Another try costs nothing but a place in the queue, so the job is never held.
    delay_until(config, &*scheduler, announce, |job| scheduler.requeue(job.job, false).is_ok())
}

/// Waits until the job's level is known, and this node can serve it at that level.
pub fn prepare(config_arg: &ConfigArg) -> Result<()> {
    let config = &config_arg.load(&[]).unwrap_or_default();
    let (scheduler, number) = (authkey_scheduler::configured(config), slurm_var("SLURM_JOB_ID")?);
    let prepare = || {
        let config = config_arg.load_levels()?;
        let file = JobFile::of_prolog(&config)?;
        let sluid = slurm_var::<String>("SLURM_JOB_SLUID").ok();
        let noted = sluid.map_or(Ok(()), |sluid| sluids::note(&Host::new(&config), &sluid, number));
        let written = file.write();
        if file.levels.level == Level::Require {
            written?;
            ensure!(job_file::monitor_runs(), job_file::NO_MONITOR);
        } else {
            written.unwrap_or_else(print_message);
        }
        if config.slurm.needs_grants(file.levels.level) {
            noted?;
            control::ask(&config.agent.socket, &Request::Prepare(JobRef::Number(number)))?;
        }
        Ok(())
    };
    // Without `PrologFlags=Alloc` a node's prolog runs at its first step, when the job may have done
    // work that a requeue would lose.
    let requeue = |job: &JobComponent| {
        scheduler.is_starting(number).unwrap_or_default()
            && scheduler.requeue(job.job, job.attempt.run >= MAX_RESTARTS).is_ok()
    };
    delay_until(config, &*scheduler, prepare, requeue)
}

/// Repeats `attempt` until it succeeds or the job no longer starts. After `start_timeout`, it also
/// tries to `requeue` the job.
fn delay_until(
    config: &Config,
    scheduler: &dyn Scheduler,
    mut attempt: impl FnMut() -> Result<()>,
    requeue: impl Fn(&JobComponent) -> bool,
) -> Result<()> {
    let number: u32 = slurm_var("SLURM_JOB_ID")?;
    let deadline = Instant::now() + config.slurm.start_timeout.0;
    let mut next_lookup = deadline.min(Instant::now() + SCHEDULER_INTERVAL);
    let mut backoff = Backoff::new(FIRST_BACKOFF, MAX_BACKOFF);
    loop {
        let Err(why) = attempt() else { return Ok(()) };
        if !backoff.is_failing() {
            say!("job {number} waits for its grant: {why}");
        }
        if next_lookup <= Instant::now() {
            next_lookup = Instant::now() + SCHEDULER_INTERVAL;
            // While Slurm can't be asked, the job may still be waiting.
            if let Ok(found) = scheduler.look_up(number) {
                let ours = found.iter().flatten().find(|component| component.attempt.id == number);
                let is_over = |job: &JobComponent| {
                    matches!(job.state, JobState::Finishing | JobState::NotRunning)
                };
                if found.is_none() || ours.is_some_and(is_over) {
                    return Ok(());
                }
                if deadline <= Instant::now() && ours.is_some_and(&requeue) {
                    bail!("job {number} was requeued, because it got no grant: {why}");
                }
            }
        }
        thread::sleep(backoff.next_delay());
    }
}

/// Another component's partition may be what protects a heterogeneous job.
fn needs_grants(config: &Config) -> bool {
    let levels = JobFile::of_prolog(config).map_or(partition_levels(config), |file| file.levels);
    config.slurm.needs_grants(levels.level)
}

fn components_to_announce(config: &Config, scheduler: &dyn Scheduler) -> Result<Vec<JobComponent>> {
    if let Ok(job) = slurm_var("SLURM_HET_JOB_ID") {
        let mut components = scheduler.look_up(job)?.unwrap_or_default();
        components.retain(|component| {
            component.wants_grants && matches!(component.state, JobState::Running(_))
        });
        return Ok(components);
    }
    if !config.slurm.wants_grants(partition_levels(config).level) {
        return Ok(Vec::new());
    }
    let attempt =
        JobAttempt { id: slurm_var("SLURM_JOB_ID")?, run: slurm_var("SLURM_JOB_RESTART_COUNT")? };
    let state = JobState::Running(slurm_var("SLURM_JOB_NODELIST")?);
    Ok(vec![JobComponent {
        job: attempt.id,
        attempt,
        uid: slurm_var("SLURM_JOB_UID")?,
        state,
        wants_grants: true,
    }])
}
