//! `authkey audit`.

mod cluster;
mod default_paths;
mod filter;
mod graph;
mod list;
mod readiness;
mod source;
mod times;
mod verify;

use anyhow::Result;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
#[command(after_help = "Exits with 3 if the cluster's records don't cover what was asked.")]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    list: list::ListArgs,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show who talked to whom in a job, and who was refused
    Graph(graph::GraphArgs),
    /// Show which observed jobs could be protected, which could not, and which went around authkey
    Readiness(readiness::ReadinessArgs),
    /// Check that a service's trail has not been changed; exit with 1 if it has
    Verify(verify::VerifyArgs),
}

pub fn run(args: Args) -> Result<u8> {
    match args.command {
        None => list::run(args.list),
        Some(Command::Graph(args)) => graph::run(args),
        Some(Command::Readiness(args)) => readiness::run(args),
        Some(Command::Verify(args)) => verify::run(args),
    }
}
