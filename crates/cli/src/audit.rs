//! `authkey audit`.

mod filter;
mod graph;
mod list;
mod places;
mod source;
mod verify;

use std::io;
use std::path::Path;

use anyhow::{Result, bail};
use authkey_audit::ChainHead;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    list: list::List,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show who talked to whom in a job
    Graph(graph::Graph),
    /// Check that a service's trail is as it was written; exit with 1 if it is not
    Verify(verify::Verify),
}

/// `heads` gives the heads that were kept of the trail in a folder, if `--heads` doesn't.
pub fn run(args: Args, heads: impl FnOnce(&Path) -> Result<Option<Vec<ChainHead>>>) -> Result<u8> {
    match args.command {
        None => list::run(args.list).map(|()| 0),
        Some(Command::Graph(args)) => graph::run(args).map(|()| 0),
        Some(Command::Verify(args)) => verify::run(args, heads),
    }
}

/// Whether stdout still has a reader. One that has had enough, such as `head`, is no error.
fn delivered(written: io::Result<()>) -> Result<bool> {
    match written {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        Err(error) => bail!("cannot write to stdout: {error}; send it somewhere else"),
    }
}

/// Text from a record, with whatever a terminal would act on escaped.
fn printable(text: &str) -> String {
    text.escape_debug().to_string().replace("\\'", "'").replace("\\\"", "\"")
}
