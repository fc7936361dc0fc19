//! `authkey node`.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use authkey_authority_client::ask;
use authkey_cluster::NodeList;
use authkey_cluster::wire::{AdminRequest, Admission, JoinToken, NodeInfo, Response, TokenInfo};
use authkey_proto::NodeName;
use authkey_trust::Fingerprint;
use clap::ArgGroup;
use serde_json::{Value, json};

use crate::admin::Admin;
use crate::input::read_rows;
use crate::output::{Format, print, say, time};
use crate::{list_file, parse};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the nodes and their health, and the TPMs that wait to be admitted; exit with 1 if a node has a problem
    List,
    /// Admit the TPMs that have asked to enrol under these names
    Approve {
        #[command(flatten)]
        nodes: Nodes,
        /// Trust them without a manufacturer's certificate
        #[arg(long)]
        pin: bool,
    },
    /// Pin and admit a TPM, replacing any other TPM; or set a node's addresses
    #[command(group(ArgGroup::new("what").args(["ek", "address", "file", "reinstate"]).required(true).multiple(true)))]
    Admit {
        #[arg(required_unless_present = "file")]
        name: Option<NodeName>,
        /// The TPM's endorsement key, as `authkey enroll --show` prints it
        #[arg(long, value_name = "FINGERPRINT")]
        ek: Option<Fingerprint>,
        /// An address that the node may use; may be repeated [default: those that it first enrols with]
        #[arg(long, value_name = "IP")]
        address: Vec<IpAddr>,
        /// Lift the node's revocation
        #[arg(long)]
        reinstate: bool,
        /// Admit many, from lines of NAME FINGERPRINT [IP]... or a table with a header; - for stdin. Revoked nodes stay revoked
        #[arg(long, conflicts_with_all = ["name", "ek", "address", "reinstate"])]
        file: Option<PathBuf>,
        /// Keep the domains of the file's host names, for nodes whose names have dots
        #[arg(long, requires = "file")]
        full_names: bool,
    },
    /// Print a line NAME TOKEN for each node that has no TPM yet. A token admits one TPM under that name, once
    Token {
        #[command(flatten)]
        nodes: Nodes,
        /// Trust that TPM without a manufacturer's certificate
        #[arg(long)]
        pin: bool,
        /// How long the tokens last, at most 30d
        #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = parse::duration)]
        expires: Duration,
        /// Include nodes that have a TPM. The token's TPM then takes its place, and the node loses its jobs
        #[arg(long)]
        replace: bool,
        /// Cancel these nodes' tokens instead
        #[arg(long, conflicts_with_all = ["pin", "expires", "replace"])]
        cancel: bool,
    },
    /// Show the tokens that have been neither used nor cancelled, and have not expired
    Tokens,
    /// Remove nodes from their jobs, and refuse their TPMs from now on
    Revoke(Nodes),
    /// Forget revoked nodes, so that their names, TPMs and addresses can be used again
    Forget(Nodes),
}

#[derive(clap::Args)]
pub struct Nodes {
    /// Names, or lists such as n[01-16]
    #[arg(required = true, value_parser = parse::node_list)]
    nodes: Vec<String>,
}

impl Nodes {
    fn list(&self) -> String {
        self.nodes.join(",")
    }
}

pub fn run(admin: &Admin, format: &Format, command: Command) -> Result<u8> {
    let change =
        |request: fn(String) -> AdminRequest, nodes: Nodes, done: &str, unchanged: &str| {
            let list = nodes.list();
            format.report(admin.change(request(list.clone()))?, format!("{done} {list}"), unchanged)
        };
    match command {
        Command::List => {
            let nodes = admin.nodes()?;
            let columns = [
                "name",
                "state",
                "ek",
                "addresses",
                "version",
                "last_contact",
                "clock_skew_ms",
                "problem",
            ];
            format.print(&columns, nodes.iter().map(describe))?;
            return Ok(nodes.iter().any(|node| node.problem.is_some()).into());
        }
        Command::Token { nodes, cancel: true, .. } => change(
            AdminRequest::CancelTokens,
            nodes,
            "cancelled the tokens of",
            "none of them has a token",
        ),
        Command::Token { nodes, pin, expires, replace, .. } => {
            let asked = nodes.list().parse::<NodeList>()?.names().len();
            let request =
                AdminRequest::Tokens { nodes: nodes.list(), pin, replace, lifetime: expires };
            print_tokens(
                format,
                &ask!(admin.connect()?, request, Response::Tokens(all) => all)?,
                asked,
            )
        }
        Command::Tokens => {
            let all = ask!(admin.connect()?, AdminRequest::UnusedTokens, Response::UnusedTokens(all) => all)?;
            let row = |TokenInfo { node, expires, pin, replace }| json!({"name": node, "expires": time(expires), "pin": pin, "replace": replace});
            format.print(&["name", "expires", "pin", "replace"], all.into_iter().map(row))
        }
        Command::Approve { nodes, pin } => {
            let changed = admin.change(AdminRequest::Approve { nodes: nodes.list(), pin })?;
            format.report(
                changed,
                format!("approved {}", nodes.list()),
                "they are admitted already",
            )
        }
        Command::Admit { file: Some(file), full_names, .. } => {
            let mut all = read_rows(&file, list_file::admissions)?;
            for admission in all.iter_mut().filter(|_| !full_names) {
                admission.name = list_file::without_domain(&admission.name);
            }
            let (changed, left) = admit(admin, all)?;
            for name in &left {
                say!("warning: {}", still_revoked(name));
            }
            let fields = json!({"admitted": changed, "left_revoked": left});
            format.report_with(
                changed > 0,
                format!("admitted {changed} nodes"),
                "no node is new or different",
                fields,
            )
        }
        Command::Admit { name, ek, address, reinstate, .. } => {
            let admission =
                Admission { name: name.context("name a node")?, ek, addresses: address };
            if reinstate {
                format.report(
                    admin.change(AdminRequest::Reinstate(admission))?,
                    "reinstated",
                    "it is not revoked",
                )
            } else {
                let (changed, left) = admit(admin, vec![admission])?;
                if let Some(name) = left.first() {
                    bail!(still_revoked(name));
                }
                format.report(changed > 0, "admitted", "it is admitted in that way already")
            }
        }
        Command::Revoke(nodes) => {
            change(AdminRequest::Revoke, nodes, "revoked", "they are revoked already")
        }
        Command::Forget(nodes) => {
            change(AdminRequest::Forget, nodes, "forgot", "there is no such node")
        }
    }?;
    Ok(0)
}

pub fn describe(node: &NodeInfo) -> Value {
    json!({
        "name": node.name,
        "state": node.state,
        "ek": node.ek.map(|ek| ek.to_string()),
        "addresses": node.addresses,
        "version": node.version,
        "last_contact": node.last_contact.map(time),
        "clock_skew_ms": node.skew,
        "problem": node.problem,
    })
}

fn print_tokens(format: &Format, tokens: &[(NodeName, JoinToken)], asked: usize) -> Result<()> {
    if !format.json {
        print(&String::from_iter(
            tokens.iter().map(|(name, token)| format!("{name} {}\n", token.reveal())),
        ))?;
    }
    let left_out = format!(
        "{} nodes have a TPM already, and get a token only with --replace",
        asked - tokens.len()
    );
    let mut done = format!("made {} tokens", tokens.len());
    if tokens.len() < asked {
        done += &format!("; {left_out}");
    }
    let all = Value::from_iter(
        tokens.iter().map(|(name, token)| json!({"name": name, "token": token.reveal()})),
    );
    format.report_with(!tokens.is_empty(), done, left_out, json!({"tokens": all}))
}

/// Gives how many nodes have changed, and those that were left revoked.
fn admit(admin: &Admin, all: Vec<Admission>) -> Result<(u64, Vec<NodeName>)> {
    Ok(
        ask!(admin.connect()?, AdminRequest::Admit(all), Response::Admitted { changed, left_revoked } => (changed, left_revoked))?,
    )
}

fn still_revoked(name: &NodeName) -> String {
    format!(
        "{name} was not admitted, because it or that TPM is revoked; `authkey node admit {name} --reinstate` lifts that"
    )
}
