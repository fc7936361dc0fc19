//! `authkey doctor`. `docs/doctor.md` lists its checks.

mod bounded;
mod cluster;
mod credentials;
mod embedded;
mod fabric;
mod finding;
mod mpi;
mod setting;
mod trial;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use authkey_io::site;
use tempfile::TempDir;

use self::bounded::Bounds;
use self::finding::{Finding, Level};
use self::setting::Setting;
use crate::admin::Admin;
use crate::{parse, print};

#[derive(clap::Args)]
#[command(after_help = "Inside a job it judges the job's environment; outside, the one that \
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
    let allowed = Duration::from_millis(100)..=Duration::from_secs(3600);
    let limit = Some(parse::duration(text)?).filter(|limit| allowed.contains(limit));
    limit.ok_or("it must be from 100ms to 1h".into())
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
    let (bounds, json) = (Bounds::new(args.time_limit)?, args.json);
    let findings = examine(args, &bounds);
    if let Some(signal) = bounds.signal() {
        return Ok(128 + signal);
    }
    print(&if json { finding::json(&findings) } else { finding::text(&findings) })?;
    Ok(findings.iter().any(|finding| finding.level == Level::Problem).into())
}

/// Why libfabric can't load the plugin, if it can't. It skips such a one in silence.
pub fn plugin_problem() -> Option<String> {
    let findings =
        fabric::examine(None, Setting::Shell, &Bounds::new(Duration::from_secs(5)).ok()?);
    let is_problem =
        |finding: &Finding| finding.check == "plugin" && finding.level == Level::Problem;
    let Finding { detail, fix, .. } = findings.into_iter().find(is_problem)?;
    Some(format!("libfabric can't load the plugin: {detail}; {}", fix?))
}

fn examine(Args { program, admin, .. }: Args, bounds: &Bounds) -> Vec<Finding> {
    let (setting, admin) = (Setting::here(), Arc::new(admin));
    // ldd twice, the MPI's own tool, ldd again, and libfabric.
    let software = bounds.start(5, move |bounds| {
        let mut found = mpi::examine(program.as_deref(), setting, bounds);
        found.findings.splice(..0, fabric::examine(found.libfabric.as_deref(), setting, bounds));
        found
    });
    let loading = admin.clone();
    let loaded = bounds.start(1, move |_| {
        site::Config::load()?;
        loading.site.load()
    });
    let (mut findings, config) = match loaded.wait() {
        Ok(Ok(config)) => (Vec::new(), config),
        Ok(Err(error)) => {
            (vec![Finding::from_error("config", error, "mend it")], Default::default())
        }
        Err(late) => (vec![Finding::late("config", late)], Default::default()),
    };
    if let Some(finding) = cluster::enforcer(&config).filter(|_| setting == Setting::Shell) {
        drop(software.wait());
        return vec![finding];
    }
    findings.insert(0, setting.describe(&config));
    let (rest, home) = credentials::examine(setting, &config, admin, bounds);
    let software = software.wait().unwrap_or_else(|late| Finding::late("plugin", late).into());
    findings.extend(software.findings);
    findings.extend(rest);
    // After another problem a trial would only repeat it.
    if let Some(mpi) = software.mpi.filter(|_| findings.iter().all(|it| it.level != Level::Problem))
    {
        findings.push(trial::run(&mpi, setting, home.as_ref().map(TempDir::path), bounds));
    }
    findings
}
