//! The hook that gives a task the variables of its step's level.

use std::process;

use anyhow::{Result, anyhow, ensure};
use authkey_cluster::config::{Config, Level, Levels};
use authkey_cluster::control::{self, Request};
use authkey_cluster::wire::JobRef;
use authkey_io::report_unprotected;
use authkey_proto::JobId;
use authkey_proto::text::one_line;
use authkey_scheduler::{Host, JobStep, job_of_process};

use super::job_file::{self, JobFile};
use super::variables::{partition_levels, slurm_var};
use crate::admin::ConfigArg;
use crate::environment::{Credentials, Environment, Transports};
use crate::input::var;
use crate::output::{print, print_line, print_message};
use crate::plugin;

/// The installed hook passes this exit status on, and Slurm then does not run the task.
const REFUSED: u8 = 77;
const NO_PROLOG: &str = "authkey's prolog has not run for this job, so the level require can't be enforced; submit \
                         it again, or have the administrator run `authkey doctor`";

/// When in doubt the task is made to use the provider, which then says what is wrong.
pub fn run(config_arg: &ConfigArg) -> Result<u8> {
    let config = config_arg.load(&[]).map_err(print_message).unwrap_or_default();
    let file = match job_of_process(&Host::new(&config), process::id()) {
        Some(JobStep { job: JobRef::Number(number), .. }) => JobFile::read(number),
        _ => None,
    };
    let of_partition = || partition_levels(&config_arg.load_levels().unwrap_or_default());
    let levels = file.as_ref().map_or_else(of_partition, |file| file.present_levels(config_arg));
    // Only one task of each step audits and prints.
    let is_first = slurm_var("SLURM_PROCID").is_ok_and(|task: u32| task == 0);
    let mut notices = Vec::new();
    let chosen = chosen_level(&config, levels, is_first, &mut notices).and_then(|level| {
        ensure!(level < Level::Require || file.is_some(), NO_PROLOG);
        Ok(level)
    });
    let level = match chosen {
        Ok(level) => level,
        Err(why) => {
            // Slurm closes a TaskProlog's stderr.
            print_line(format_args!("print authkey: {}", one_line(why)))?;
            return Ok(REFUSED);
        }
    };
    let transports = Transports::from_environment().unwrap_or_else(|error| {
        notices.push(error.to_string());
        Transports::strictest()
    });
    let socket = &config.agent.socket;
    let mut environment = Environment::new(&Credentials::Agent(socket.into()), &transports);
    let number = slurm_var("SLURM_HET_JOB_ID").or_else(|_| slurm_var("SLURM_JOB_ID"));
    let job = number.map(|number| JobId::numbered(config.slurm.prefix.as_ref(), number));
    if let Ok(job) = &job {
        environment.set_job(job);
    }
    if level < Level::Protect {
        // The step inherits its batch script's variables.
        if level < levels.level && var("FI_AUTHKEY_JOB").is_some() {
            print(&environment.with_apptainer().undone().for_task_prolog())?;
        }
        return Ok(0);
    }
    if is_first {
        notices.extend(environment.replacement_notice());
        if let (Some(notice), Ok(job)) = (transports.allowed.notice(), &job) {
            notices.push(format!("warning: {notice}"));
            report_unprotected(socket, job, &notice).unwrap_or_else(print_message);
        }
        environment.add_notices(notices);
    }
    let found = plugin::folder().and_then(|folder| environment.add_plugin(&folder));
    print(&environment.with_apptainer().for_task_prolog()).and(job).and(found).map(|()| 0)
}

/// A step that can't have the protection that it asks for must not run without.
fn chosen_level(
    config: &Config,
    levels: Levels,
    is_first: bool,
    notices: &mut Vec<String>,
) -> Result<Level> {
    let (name, own) = (Levels::VARIABLE, levels.level);
    let Some(text) = var(name) else { return Ok(own) };
    let choice = Levels::parse_choice(&text)
        .ok_or_else(|| anyhow!("{name} is {text:?}; set it to observe, protect or require"))?;
    if choice == own || (own, choice) == (Level::Off, Level::Observe) {
        return Ok(own);
    }
    if !levels.allow(choice) {
        let refusal =
            format!("{name}={choice} is not allowed in this partition, whose level is {own}");
        ensure!(choice < own, "{refusal}; unset it, or use another partition");
        notices.push(refusal);
        return Ok(own);
    }
    ensure!(choice < Level::Require || job_file::monitor_runs(), job_file::NO_MONITOR);
    if is_first {
        control::ask(&config.agent.socket, &Request::AuditLevelChoice(choice))
            .map_err(|why| anyhow!("this step can't have the level {choice}: {why}"))?;
    }
    Ok(choice)
}
