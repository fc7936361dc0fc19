//! `authkey node`.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use authkey_authority_client::ask;
use authkey_cluster::wire::{AdminRequest, Admission, Response};
use authkey_proto::NodeName;
use authkey_trust::Fingerprint;
use clap::ArgGroup;
use serde_json::json;

use crate::admin::Admin;
use crate::input::read_list;
use crate::output::{ListFormat, print, say};
use crate::{list_file, parse};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the nodes, and the TPMs that wait to be admitted
    List(ListFormat),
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
        /// Admit many, from lines of NAME FINGERPRINT [IP]...; - for stdin. Revoked nodes stay revoked
        #[arg(long, conflicts_with_all = ["name", "ek", "address", "reinstate"])]
        file: Option<PathBuf>,
    },
    /// Print a line NAME TOKEN for each node. A token admits one TPM under that name, once
    Token {
        #[command(flatten)]
        nodes: Nodes,
        /// Trust that TPM without a manufacturer's certificate
        #[arg(long)]
        pin: bool,
        /// How long the tokens last, at most 30d
        #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = parse::duration)]
        expires: Duration,
    },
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

pub fn run(admin: &Admin, command: Command) -> Result<()> {
    let (request, message) = match command {
        Command::List(format) => {
            let nodes = ask!(admin.connect()?, AdminRequest::Nodes, Response::Nodes(all) => all)?;
            let rows = nodes.into_iter().map(|node| {
                let ek = node.ek.map(|ek| ek.to_string());
                json!({"name": node.name, "state": node.state, "ek": ek, "addresses": node.addresses})
            });
            return format.print(&["name", "state", "ek", "addresses"], rows);
        }
        Command::Token { nodes, pin, expires } => {
            let request = AdminRequest::Tokens { nodes: nodes.list(), pin, lifetime: expires };
            let tokens = ask!(admin.connect()?, request, Response::Tokens(all) => all)?;
            let lines = tokens.iter().map(|(name, token)| format!("{name} {}\n", token.reveal()));
            return print(&lines.collect::<String>());
        }
        Command::Approve { nodes, pin } => (
            AdminRequest::Approve { nodes: nodes.list(), pin },
            format!("approved {}", nodes.list()),
        ),
        Command::Admit { file: Some(file), .. } => {
            let all = read_list(&file, list_file::admissions)?;
            let (count, left) = (all.len(), admit(admin, all)?);
            for name in &left {
                say!("warning: {}", still_revoked(name));
            }
            say!("admitted {} nodes", count - left.len());
            return Ok(());
        }
        Command::Admit { name, ek, address, reinstate, .. } => {
            let admission =
                Admission { name: name.context("name a node")?, ek, addresses: address };
            if !reinstate {
                if let Some(name) = admit(admin, vec![admission])?.first() {
                    bail!(still_revoked(name));
                }
                say!("admitted");
                return Ok(());
            }
            (AdminRequest::Reinstate(admission), "reinstated".into())
        }
        Command::Revoke(nodes) => {
            (AdminRequest::Revoke(nodes.list()), format!("revoked {}", nodes.list()))
        }
        Command::Forget(nodes) => {
            (AdminRequest::Forget(nodes.list()), format!("forgot {}", nodes.list()))
        }
    };
    admin.change(request)?;
    say!("{message}");
    Ok(())
}

/// Gives the nodes that were left revoked.
fn admit(admin: &Admin, all: Vec<Admission>) -> Result<Vec<NodeName>> {
    Ok(ask!(admin.connect()?, AdminRequest::Admit(all), Response::LeftRevoked(names) => names)?)
}

fn still_revoked(name: &NodeName) -> String {
    format!(
        "{name} was not admitted, because it or that TPM is revoked; `authkey node admit {name} --reinstate` lifts that"
    )
}
