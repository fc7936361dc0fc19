//! `authkey enroll`.

use std::net::IpAddr;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Error, Result, bail};
use authkey_authority_client::{
    Backoff, Connector, Error as ClientError, REQUEST_TIMEOUT, ask, enrolment,
};
use authkey_cluster::config::Config;
use authkey_cluster::control::{self, Request, Response, Status};
use authkey_cluster::pem;
use authkey_cluster::wire::{self, JoinToken, NodeRequest, Refusal};
use authkey_proto::DenyReason::{NoAuthority, NotAdmitted};
use authkey_trust::NodeCertificate;
use serde_json::json;

use crate::admin::{AGENT_TABLES, ConfigArg};
use crate::input::read_list;
use crate::output::{Format, cell, print_line};
use crate::{agent, list_file, parse};

const RETRY_BACKOFF: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[command(
    after_help = "This command may be repeated, with the agent running or not. An agent also enrols by \
                        itself once its TPM is admitted, which is all that a diskless node needs."
)]
pub struct Args {
    #[command(flatten)]
    config: ConfigArg,
    /// Only print this node's name and endorsement key, as `authkey node admit --file` takes them
    #[arg(long, conflicts_with_all = ["token_file", "wait", "again"])]
    show: bool,
    /// A file with this node's token, such as all that `authkey node token` printed; - for stdin
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Keep trying for this long, until the authority answers and has admitted the node
    #[arg(long, value_name = "DURATION", value_parser = parse::duration)]
    wait: Option<Duration>,
    /// Make a new node key although the node is enrolled. This cuts its jobs' connections
    #[arg(long)]
    again: bool,
    /// Enrol an enforcer, which has no addresses. It must not be running
    #[arg(long, conflicts_with = "again")]
    enforcer: bool,
    #[command(flatten)]
    format: Format,
}

pub fn run(args: &Args) -> Result<()> {
    let config = args.config.load(AGENT_TABLES)?;
    let name = config.agent.node_name()?;
    if args.show {
        let ek = match running_agent(&config)?.and_then(|status| status.ek) {
            Some(ek) => ek.to_string(),
            None => enrolment::endorsement_key(&config)?.to_string(),
        };
        if args.format.json {
            return print_line(json!({"name": name, "ek": ek}));
        }
        return print_line(format_args!("{name} {ek}"));
    }
    let mut token = None;
    if let Some(path) = &args.token_file {
        token = read_list(path, |text| list_file::token(text, &name))?;
    }
    let started = Instant::now();
    let mut backoff = Backoff::new(RETRY_BACKOFF, RETRY_BACKOFF);
    let (changed, mut addresses) = loop {
        match enrol(&config, args, token.clone()) {
            Err(error)
                if may_change(&error) && started.elapsed() < args.wait.unwrap_or_default() =>
            {
                thread::sleep(backoff.next_delay());
            }
            // A node whose TPM is admitted needs no token, and `node token` prints none for it.
            Err(error) if token.is_none() && args.token_file.is_some() => {
                bail!("the file has no token for {name}, and without one: {error}")
            }
            outcome => break outcome?,
        }
    };
    addresses.retain(|ip| !ip.is_loopback());
    let state = if args.enforcer {
        format!("{name} is enrolled; bind its ports with `authkey enforcer bind`")
    } else {
        format!("{name} is enrolled, with the addresses {}", cell(&json!(addresses)))
    };
    args.format.report_with(changed, &state, &state, json!({"name": name, "addresses": addresses}))
}

/// Makes one attempt, and gives whether it enrolled, and the node's addresses. A refusal is always a plain [`Refusal`].
fn enrol(config: &Config, args: &Args, token: Option<JoinToken>) -> Result<(bool, Vec<IpAddr>)> {
    if args.enforcer {
        authkey_enforcer::enrol(config, token).map_err(unwrap_refusal)?;
        return Ok((true, Vec::new()));
    }
    let Some(status) = running_agent(config)? else {
        if let Some(addresses) = enrolled_addresses(config).filter(|_| !args.again) {
            return Ok((false, addresses));
        }
        return Ok((
            true,
            authkey_agent::site::enrol_alone(config, token).map_err(unwrap_refusal)?,
        ));
    };
    if let Some((_, addresses)) = status.certificate.filter(|_| !args.again) {
        // If the agent is offline, a new key would cut its jobs' connections and mend nothing.
        return status.offline_reason.map_or(Ok((false, addresses)), |why| Err(why.into()));
    }
    match control::ask(&config.agent.socket, &Request::Enrol(token)) {
        Ok(Response::Enrolled(addresses)) => Ok((true, addresses)),
        Ok(_) => bail!(agent::UNEXPECTED_RESPONSE),
        Err(control::Error::Refused(why)) => Err(why.into()),
        Err(error) => Err(error.into()),
    }
}

/// The node's addresses, if the authority honours its stored enrolment.
fn enrolled_addresses(config: &Config) -> Option<Vec<IpAddr>> {
    let (credential, roots) =
        (enrolment::credential(config).ok()??, pem::read_roots(&config.cluster.root).ok()?);
    let connector =
        Connector::new(config.cluster.authority.clone()?.into(), &roots, Some(&credential)).ok()?;
    let der = ask!(connector.connect(REQUEST_TIMEOUT).ok()?, NodeRequest::Certify, wire::Response::Certificate(der, _) => der);
    Some(NodeCertificate::from_der(&der.ok()?).ok()?.addresses().to_vec())
}

fn unwrap_refusal(error: ClientError) -> Error {
    match error {
        ClientError::Refused(why) => why.into(),
        other => other.into(),
    }
}

/// Whether waiting for the authority or for an administrator may end the refusal.
fn may_change(error: &Error) -> bool {
    matches!(error.downcast_ref(), Some(Refusal { reason: NotAdmitted | NoAuthority, .. }))
}

fn running_agent(config: &Config) -> Result<Option<Status>> {
    let socket = &config.agent.socket;
    UnixStream::connect(socket).ok().map(|_| agent::status(socket)).transpose()
}
