//! `authkey doctor`. `docs/doctor.md` lists its checks.

mod cluster;
mod context;
mod credentials;
mod embedded;
mod fabric;
mod finding;
mod mpi;
mod runner;
mod slurm;
mod storage;
mod trial;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use authkey_cluster::config::Config;
use authkey_io::site;
use tempfile::TempDir;

use self::context::Context;
use self::finding::Finding;
use self::runner::Runner;
use crate::admin::Admin;
use crate::parse;

#[derive(clap::Args)]
#[command(after_help = "Inside a job it checks the job's environment; outside, the one that \
                        `authkey run` would make. Exits with 1 if it finds a problem.")]
pub struct Args {
    /// An MPI launcher, or a program built with MPI or libfabric; two ranks of its MPI are tried,
    /// and the program itself is not run [default: mpirun]
    program: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// How long each probe may take, from 100ms to 1h
    #[arg(long, value_name = "DURATION", default_value = "20s", value_parser = time_limit)]
    time_limit: Duration,
    #[command(flatten)]
    admin: Admin,

    #[arg(long, hide = true, num_args = 1..=2)]
    probe_fabric: Vec<PathBuf>,
    #[arg(long, hide = true)]
    probe_tpm: Option<PathBuf>,
    #[arg(long, hide = true)]
    probe_mpi: Option<PathBuf>,
}

fn time_limit(text: &str) -> Result<Duration, String> {
    let limit = parse::duration(text)?;
    let is_allowed = (Duration::from_millis(100)..=Duration::from_secs(3600)).contains(&limit);
    if is_allowed { Ok(limit) } else { Err("it must be from 100ms to 1h".into()) }
}

pub fn run(args: Args) -> Result<u8> {
    if let [library, plugin @ ..] = &args.probe_fabric[..] {
        return fabric::probe(library, plugin.first()).map(|()| 0);
    }
    if let Some(folder) = &args.probe_tpm {
        return embedded::probe(folder).map(|()| 0);
    }
    if let Some(library) = &args.probe_mpi {
        return trial::run_rank(library).map(|()| 0);
    }
    let runner = Runner::new(args.time_limit)?;
    let findings = check_all(args.program, args.admin, &runner);
    if let Some(signal) = runner.signal() {
        return Ok(128 + signal);
    }
    if args.json {
        finding::print_json(&findings)?
    } else {
        finding::print_text(&findings)?
    }
    Ok(findings.iter().any(Finding::is_problem).into())
}

/// Why libfabric can't load the plugin, if it can't. libfabric itself skips such a plugin silently.
pub fn plugin_problem() -> Option<String> {
    let findings = fabric::check(None, Context::Shell, &Runner::new(Duration::from_secs(5)).ok()?);
    let problem =
        findings.into_iter().find(|found| found.check == "plugin" && found.is_problem())?;
    Some(format!("libfabric can't load the plugin: {}; {}", problem.detail, problem.fix?))
}

fn check_all(program: Option<PathBuf>, admin: Admin, runner: &Runner) -> Vec<Finding> {
    let context = Context::detect();
    // The five probes are ldd twice, the MPI's own tool, ldd again, and libfabric.
    let software = runner.start("plugin", 5, move |runner| {
        let report = mpi::check(program.as_deref(), context, runner);
        let mut findings = fabric::check(report.libfabric.as_deref(), context, runner);
        findings.extend(report.findings);
        (findings, report.mpi)
    });
    let mut findings = Vec::new();
    let config = load_config(&admin, runner).unwrap_or_else(|finding| {
        findings.push(finding);
        Config::default()
    });
    findings.extend(
        config.faults.iter().map(|line| Finding::from_error("config", &line.fault, "mend it")),
    );
    if let Some(finding) = cluster::enforcer(&config).filter(|_| context == Context::Shell) {
        // The probes' processes must not outlive this one.
        drop(software.wait());
        findings.push(finding);
        return findings;
    }
    findings.insert(0, context.check(&config));
    let slurm = config.clone();
    let slurm = runner.start("slurm", 1, move |_| slurm::check(&slurm));
    let (credentials, home) = credentials::check(context, &config, admin, runner);
    let (software, mpi) = software.wait().unwrap_or_else(|finding| (vec![finding], None));
    findings.extend(software);
    findings.extend(credentials);
    let slurm = slurm.wait().unwrap_or_else(|finding| vec![finding]);
    // After another problem a trial would only repeat it.
    if let Some(mpi) = mpi.filter(|_| !findings.iter().any(Finding::is_problem)) {
        findings.push(trial::run(&mpi, context, home.as_ref().map(TempDir::path), runner));
    }
    findings.extend(slurm);
    findings
}

fn load_config(admin: &Admin, runner: &Runner) -> Result<Config, Finding> {
    let config = admin.config.clone();
    let loading = runner.start("config", 1, move |_| {
        site::Config::load()?;
        config.load(&[])
    });
    loading.wait()?.map_err(|error| Finding::from_error("config", error, "mend it"))
}
