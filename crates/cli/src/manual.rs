//! `authkey completions` and `authkey manual`, both made from the command line's own definition.

use std::fs;
use std::path::Path;

use anyhow::{Result, anyhow};
use clap::CommandFactory;
use clap_complete::Shell;

use crate::{Cli, print};

pub fn completions(shell: Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "authkey", &mut script);
    print(&String::from_utf8_lossy(&script))
}

pub fn pages(folder: &Path) -> Result<()> {
    let command = Cli::command().after_long_help("See also fi_authkey(7), for the provider.");
    fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(command, folder))
        .map_err(|error| anyhow!("cannot write to {folder:?}: {error}; name a writable folder"))
}
