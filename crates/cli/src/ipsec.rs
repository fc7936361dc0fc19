//! `authkey ipsec`.

use anyhow::Result;
use authkey_cluster::config::Config;

use crate::admin::ConfigArg;
use crate::output::Format;
use crate::service;

#[derive(clap::Args)]
#[command(
    after_help = "With no command it runs the service. When that stops, nothing passes in the clear."
)]
pub struct Args {
    #[command(flatten)]
    config_arg: ConfigArg,
    #[command(flatten)]
    format: Format,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Remove the stopped service's policies from this kernel, so that nodes talk in the clear
    Remove,
}

pub fn run(Args { config_arg, format, command }: Args) -> Result<u8> {
    if let Some(Command::Remove) = command {
        let done = "removed the policies; this node talks in the clear";
        return format.report(authkey_ipsec::remove()?, done, "there are no policies").map(|()| 0);
    }
    let config = config_arg.load(&["cluster", "ipsec"]);
    if let Ok(config) = &config
        && !config.ipsec.is_on()
    {
        // A misspelt heading or a missing file must not switch IPsec off.
        if is_whole(config) {
            authkey_ipsec::remove().map(drop)?
        } else {
            authkey_ipsec::restore()?
        }
        return Ok(service::notify_ready().map(|()| 0)?);
    }
    Ok(service::run(|| {
        let started = config.and_then(|config| Ok(authkey_ipsec::start(&config)?));
        started.or_else(|why| authkey_ipsec::restore().map_err(Into::into).and(Err(why)))
    }))
}

fn is_whole(config: &Config) -> bool {
    config.faults.is_empty() && config.cluster.authority.is_some()
}
