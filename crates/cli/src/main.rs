//! The `authkey` program.

mod audit;
mod authority;
mod jobs;
mod keys;
mod parse;
mod run;

use std::fmt::Display;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, bail};
use authkey_io::key_file;
use clap::{Parser, Subcommand};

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
    Run(run::Args),
    /// Manage shared keys, with which separate jobs can connect to each other
    #[command(subcommand)]
    Key(keys::Command),
    /// Show the jobs that are running from this AUTHKEY_HOME: name, node and state
    Jobs,
    /// Refuse a job's new connections, and cut those that it has
    Revoke(jobs::Revoke),
    /// Search the audit trail, follow it, verify it, or draw a job's connections
    Audit(Box<audit::Args>),
    /// Write a new secret for the key method
    Keygen {
        /// The file to create; an existing one is never replaced
        file: PathBuf,
    },
}

fn main() -> ExitCode {
    let (result, failure) = match Cli::parse().command {
        Command::Run(args) => (run::run(args).map(run::Ending::follow), run::FAILED),
        Command::Key(command) => (keys::run(command).map(|()| 0), 1),
        Command::Jobs => (jobs::list().map(|()| 0), 1),
        Command::Revoke(args) => (jobs::revoke(args).map(|()| 0), 1),
        Command::Audit(args) => (audit::run(*args, |_| Ok(None)), 1),
        Command::Keygen { file } => (keygen(&file), 1),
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
fn say(message: impl Display) {
    // If stderr is closed there is nobody to tell, and the job must still be cleaned up.
    let _ = io::stderr().write_all(format!("authkey: {message}\n").as_bytes());
}
