//! The `authkey` program.

mod admin;
mod agent;
mod audit;
mod authority;
mod boot;
mod doctor;
mod enforcer;
mod enrol;
mod environment;
mod input;
mod ipsec;
mod jobs;
mod key_service;
mod keys;
mod list_file;
mod nodes;
mod output;
mod parse;
mod plugin;
mod run;
mod scheduler;
mod service;
mod slurm;
mod status;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{fs, io};

use anyhow::{Result, anyhow, bail};
use authkey_agent::site::NodeAgent;
use authkey_io::key_file;
use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

use crate::admin::{AGENT_TABLES, Admin, ConfigArg};
use crate::output::{Format, print, say};

/// Authenticated connections for MPI and other libfabric programs.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a command and its children as one job, which nothing else can connect to
    Run(Box<run::Args>),
    /// The process that serves a job of `authkey run`
    #[command(hide = true)]
    RunBackground,
    /// What authkey-ssh runs
    #[command(hide = true)]
    Ssh { words: Vec<OsString> },
    /// Manage shared keys, with which separate jobs can connect to each other
    #[command(subcommand)]
    Key(keys::Command),
    /// Show the jobs that are running from this AUTHKEY_HOME, or on this node: name, node and state
    Jobs(Format),
    /// Deny a job's new connections, and cut those that it has
    Revoke(jobs::Revoke),
    /// Search this host's or the cluster's audit trail, follow it, verify it, or draw a job's connections
    Audit(Box<audit::Args>),
    /// Show the state of this host's agent and authority
    Status(status::Args),
    /// Find what would keep a job here from being protected, and say how to fix it
    Doctor(doctor::Args),
    /// Write a new secret for the key method
    Keygen {
        /// The file to create; an existing one is never replaced
        file: PathBuf,
    },
    /// Run the agent that serves this node's jobs
    Agent(ConfigArg),
    /// Enrol this node with the cluster's authority
    Enroll(enrol::Args),
    /// Filter hosts' packets on their DPU or a bridge, so that they reach only their jobs' hosts
    Enforcer(enforcer::Args),
    /// Run the service that encrypts this node's traffic with its jobs' other nodes
    Ipsec(ipsec::Args),
    /// Run and manage the cluster's authority
    Authority(AdminCommand<authority::Command>),
    /// List, admit and revoke the cluster's nodes
    Node(AdminCommand<nodes::Command>),
    /// Set the measured boot states in which a node may join a job
    Boot(AdminCommand<boot::Command>),
    /// Run Slurm's hooks, or the services that renew and watch its jobs
    Slurm(slurm::Args),
    /// Start, renew and end the jobs of a scheduler other than Slurm
    Scheduler(scheduler::Args),
    /// Print the script with which a shell completes this program's arguments
    Completions { shell: Shell },
    /// Write this program's manual pages into a folder
    Manual { folder: PathBuf },
}

#[derive(clap::Args)]
struct AdminCommand<C: Subcommand> {
    #[command(flatten)]
    admin: Admin,
    #[command(flatten)]
    format: Format,
    #[command(subcommand)]
    command: C,
}

fn main() -> ExitCode {
    let command = Cli::parse().command;
    authkey_telemetry::log::init();
    let failure = match command {
        Command::Run(_) => run::SETUP_FAILED,
        Command::Ssh { .. } => 255,
        _ => 1,
    };
    let done = |()| 0;
    let result = match command {
        Command::Run(args) => run::run(*args),
        Command::RunBackground => run::serve_background().map(done),
        Command::Ssh { words } => run::ssh_wrapper(words),
        Command::Key(command) => keys::run(command).map(done),
        Command::Jobs(format) => jobs::list(&format).map(done),
        Command::Revoke(args) => jobs::revoke(args).map(done),
        Command::Audit(args) => audit::run(*args),
        Command::Status(args) => status::run(&args),
        Command::Doctor(args) => doctor::run(args),
        Command::Keygen { file } => keygen(&file).map(done),
        Command::Agent(config) => {
            Ok(service::run(|| Ok(NodeAgent::start(config.load(AGENT_TABLES)?)?)))
        }
        Command::Enroll(args) => enrol::run(&args).map(done),
        Command::Enforcer(args) => enforcer::run(args),
        Command::Ipsec(args) => ipsec::run(args),
        Command::Authority(AdminCommand { admin, format, command }) => {
            authority::run(&admin, &format, command)
        }
        Command::Node(AdminCommand { admin, format, command }) => {
            nodes::run(&admin, &format, command)
        }
        Command::Boot(AdminCommand { admin, format, command }) => {
            boot::run(&admin, &format, command).map(done)
        }
        Command::Slurm(args) => slurm::run(&args),
        Command::Scheduler(args) => scheduler::run(args).map(done),
        Command::Completions { shell } => print_completions(shell).map(done),
        Command::Manual { folder } => write_manual(&folder).map(done),
    };
    ExitCode::from(result.unwrap_or_else(|error| {
        say!("{error}");
        failure
    }))
}

fn keygen(file: &Path) -> Result<()> {
    match key_file::create(file) {
        Ok(()) => say!("wrote {file:?}; name it in FI_AUTHKEY_KEY_FILE on every node"),
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            bail!("{file:?} exists; name a new file, or remove that one if no job uses it")
        }
        Err(error) => bail!("cannot write {file:?}: {error}; name a file in a writable folder"),
    }
    Ok(())
}

fn print_completions(shell: Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "authkey", &mut script);
    print(&String::from_utf8_lossy(&script))
}

fn write_manual(folder: &Path) -> Result<()> {
    let command = Cli::command().after_long_help("See also fi_authkey(7), for the provider.");
    fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(command, folder))
        .map_err(|error| anyhow!("cannot write to {folder:?}: {error}; name a writable folder"))
}
