//! `authkey enroll`.

use std::net::IpAddr;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use authkey_authority_client::{Error as ClientError, enrolment};
use authkey_cluster::config::Config;
use authkey_cluster::control::{self, Request, Response, Status};
use authkey_cluster::wire::{JoinToken, Refusal};
use authkey_proto::DenyReason::{NoAuthority, NotAdmitted};
use serde_json::json;

use crate::admin::Site;
use crate::nodes::list_file;
use crate::output::text;
use crate::{parse, print, say, status};

const RETRY: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[command(
    after_help = "It may be repeated, with the agent running or not. An agent also enrols by \
                        itself once its TPM is admitted, which is all that a diskless node needs."
)]
pub struct Args {
    #[command(flatten)]
    site: Site,
    /// Only print this node's name and endorsement key, as `authkey node admit --file` takes them
    #[arg(long, conflicts_with_all = ["token_file", "wait", "again"])]
    show: bool,
    /// A file with this node's token, such as all that `authkey node token` printed; - for stdin
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Keep trying for this long, until the authority answers and has admitted the node
    #[arg(long, value_name = "DURATION", value_parser = parse::duration)]
    wait: Option<Duration>,
    /// Make a new node key although the agent runs and is enrolled. Jobs on the node are cut off
    #[arg(long)]
    again: bool,
    /// Enrol an enforcer, which has no addresses. It must not be running
    #[arg(long, conflicts_with = "again")]
    enforcer: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let config = args.site.load()?;
    let name = config.agent.node_name()?;
    if args.show {
        let known = agent(&config)?.and_then(|status| status.ek);
        let ek = known.map_or_else(|| enrolment::endorsement_key(&config), Ok)?.to_string();
        let line = if args.json {
            json!({"name": name, "ek": ek}).to_string()
        } else {
            format!("{name} {ek}")
        };
        return print(&(line + "\n"));
    }
    let token = |path: &PathBuf| {
        list_file::token(&list_file::read(path)?, &name).map_err(list_file::at(path))
    };
    let token = args.token_file.as_ref().map(token).transpose()?;
    let (start, patience) = (Instant::now(), args.wait.unwrap_or_default());
    let addresses = loop {
        let outcome = match args.enforcer {
            true => answer(authkey_enforcer::enrol(&config, token.clone()).map(|()| Vec::new())),
            false => attempt(&config, token.clone(), args.again),
        };
        match outcome? {
            Err(why)
                if matches!(why.reason, NotAdmitted | NoAuthority)
                    && start.elapsed() < patience =>
            {
                thread::sleep(RETRY);
            }
            outcome => break outcome?,
        }
    };
    let addresses = json!(addresses.iter().filter(|ip| !ip.is_loopback()).collect::<Vec<_>>());
    match args.enforcer {
        true => {
            say(format_args!("{name} is enrolled; bind its ports with `authkey enforcer bind`"))
        }
        false => say(format_args!("{name} is enrolled, with the addresses {}", text(&addresses))),
    }
    if args.json {
        print(&format!("{}\n", json!({"name": name, "addresses": addresses})))
    } else {
        Ok(())
    }
}

fn attempt(
    config: &Config,
    token: Option<JoinToken>,
    again: bool,
) -> Result<Result<Vec<IpAddr>, Refusal>> {
    let Some(status) = agent(config)? else {
        return answer(authkey_agent::site::enrol_alone(config, token));
    };
    match (status.certificate, status.offline_reason) {
        (Some((_, addresses)), None) if !again => return Ok(Ok(addresses)),
        // A new key would cut off its jobs, and mend nothing.
        (Some(_), Some(why)) if !again => return Ok(Err(why)),
        _ => {}
    }
    match control::ask(&config.agent.socket, &Request::Enrol(token)) {
        Ok(Response::Enrolled(addresses)) => Ok(Ok(addresses)),
        Err(control::Error::Refused(why)) => Ok(Err(why)),
        other => bail!(other.err().map_or_else(status::confused, Into::into)),
    }
}

/// Sets a refusal, which may pass, apart from other errors.
fn answer<T>(outcome: Result<T, ClientError>) -> Result<Result<T, Refusal>> {
    match outcome {
        Err(ClientError::Refused(why)) => Ok(Err(why)),
        other => Ok(Ok(other?)),
    }
}

/// How the agent stands, if it is running.
fn agent(config: &Config) -> Result<Option<Status>> {
    let socket = &config.agent.socket;
    UnixStream::connect(socket).ok().map(|_| status::of_agent(socket)).transpose()
}
