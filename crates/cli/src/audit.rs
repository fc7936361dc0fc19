//! `authkey audit`.

mod default_paths;
mod filter;
mod graph;
mod list;
mod source;
mod verify;

use anyhow::Result;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    list: list::ListArgs,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show the connections between a job's processes
    Graph(graph::GraphArgs),
    /// Check that a service's trail has not been changed; exit with 1 if it has
    Verify(verify::VerifyArgs),
}

pub fn run(args: Args) -> Result<u8> {
    match args.command {
        None => list::run(args.list).map(|()| 0),
        Some(Command::Graph(args)) => graph::run(args).map(|()| 0),
        Some(Command::Verify(args)) => verify::run(args),
    }
}
