//! The `authkey` program.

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
    /// Write a new secret for the key method
    Keygen {
        /// The file to create; an existing one is never replaced
        file: PathBuf,
    },
}

fn main() -> ExitCode {
    let (result, failure) = match Cli::parse().command {
        Command::Run(args) => (run::run(args).map(run::Ending::follow), run::FAILED),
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

/// Prints a line on stderr, which the job shares. stdout is the job's alone.
fn say(message: impl Display) {
    // If stderr is closed there is nobody to tell, and the job must still be cleaned up.
    let _ = io::stderr().write_all(format!("authkey: {message}\n").as_bytes());
}
