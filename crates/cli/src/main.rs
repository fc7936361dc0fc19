//! The `authkey` program.

mod admin;
mod audit;
mod authority;
mod boot;
mod desk;
mod doctor;
mod enforcer;
mod enrol;
mod environment;
mod jobs;
mod keys;
mod manual;
mod nodes;
mod output;
mod parse;
mod plugin;
mod run;
mod service;
mod slurm;
mod status;

use std::ffi::OsString;
use std::fmt::Display;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, bail};
use authkey_io::key_file;
use authkey_proto::text::one_line;
use clap::{Parser, Subcommand};

use crate::admin::{Admin, Site};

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
    Jobs {
        /// Print one JSON array
        #[arg(long)]
        json: bool,
    },
    /// Refuse a job's new connections, and cut those that it has
    Revoke(jobs::Revoke),
    /// Search the audit trail, follow it, verify it, or draw a job's connections
    Audit(Box<audit::Args>),
    /// Show how this host's agent and authority stand
    Status(status::Args),
    /// Find what would keep a job here from being protected, and say how to fix it
    Doctor(doctor::Args),
    /// Write a new secret for the key method
    Keygen {
        /// The file to create; an existing one is never replaced
        file: PathBuf,
    },
    /// Serve this node's jobs
    Agent(Site),
    /// Enrol this node with the cluster's authority
    Enroll(enrol::Args),
    /// Guard hosts from their DPU, or from a bridge, so that they reach only their jobs' hosts
    Enforcer(enforcer::Args),
    /// Run and look after the cluster's authority
    Authority(With<authority::Command>),
    /// List, admit and revoke the cluster's nodes
    Node(With<nodes::Command>),
    /// Say which states of measured boot a node may join a job in
    Boot(With<boot::Command>),
    /// What Slurm's hooks run, and the service that renews its jobs' grants
    Slurm(slurm::Args),
    /// Print the script with which a shell completes this program's arguments
    Completions { shell: clap_complete::Shell },
    /// Write this program's manual pages into a folder
    Manual { folder: PathBuf },
}

/// A subcommand for administrators.
#[derive(clap::Args)]
struct With<C: Subcommand> {
    #[command(flatten)]
    admin: Admin,
    #[command(subcommand)]
    command: C,
}

fn main() -> ExitCode {
    let command = Cli::parse().command;
    authkey_telemetry::log::init();
    let failure = match command {
        Command::Run(_) => run::FAILED,
        Command::Ssh { .. } => 255,
        _ => 1,
    };
    let done = |()| 0;
    let result = match command {
        Command::Run(args) => run::run(*args).map(run::Ending::follow),
        Command::RunBackground => run::background::serve().map(done),
        Command::Ssh { words } => run::ssh::run(words),
        Command::Key(command) => keys::run(command).map(done),
        Command::Jobs { json } => jobs::list(json).map(done),
        Command::Revoke(args) => jobs::revoke(args).map(done),
        Command::Audit(args) => audit::run(*args, status::heads),
        Command::Status(args) => status::run(&args),
        Command::Doctor(args) => doctor::run(args),
        Command::Keygen { file } => keygen(&file),
        Command::Agent(site) => Ok(service::agent(&site)),
        Command::Enroll(args) => enrol::run(&args).map(done),
        Command::Enforcer(args) => enforcer::run(args),
        Command::Authority(With { admin, command }) => authority::run(&admin, command),
        Command::Node(With { admin, command }) => nodes::run(&admin, command).map(done),
        Command::Boot(With { admin, command }) => boot::run(&admin, command).map(done),
        Command::Slurm(args) => slurm::run(&args),
        Command::Completions { shell } => manual::completions(shell).map(done),
        Command::Manual { folder } => manual::pages(&folder).map(done),
    };
    ExitCode::from(result.unwrap_or_else(|error| {
        say(error);
        failure
    }))
}

fn keygen(file: &Path) -> Result<u8> {
    match key_file::create(file) {
        Ok(()) => say(format_args!("wrote {file:?}; name it in FI_AUTHKEY_KEY_FILE on every node")),
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            bail!("{file:?} exists; name a new file, or remove that one if no job uses it")
        }
        Err(error) => bail!("cannot write {file:?}: {error}; name a file in a writable folder"),
    }
    Ok(0)
}

/// Prints a command's result. A reader that has had enough, such as `head`, is no error.
fn print(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            bail!("cannot write to stdout: {error}; send it somewhere else")
        }
        _ => Ok(()),
    }
}

/// Prints a line on stderr, which the job shares. stdout is the job's alone.
///
/// This is a command's answer to its user, so no log level hides it. Services use `tracing`.
fn say(message: impl Display) {
    // If stderr is closed there is nobody to tell.
    let _ = io::stderr().write_all(format!("authkey: {}\n", one_line(message)).as_bytes());
}
