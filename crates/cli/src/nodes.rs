//! `authkey node`.

pub mod list_file;

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use authkey_authority_client::ask;
use authkey_cluster::wire::{AdminRequest, Admission, Response};
use authkey_proto::NodeName;
use authkey_trust::Fingerprint;
use clap::ArgGroup;
use serde_json::json;

use crate::admin::Admin;
use crate::output::Format;
use crate::{parse, print, say};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the nodes, and the TPMs that have applied
    List(Format),
    /// Admit the TPMs that have applied under these names
    Approve {
        #[command(flatten)]
        nodes: Nodes,
        /// Trust them without a manufacturer's certificate
        #[arg(long)]
        pin: bool,
    },
    /// Pin and admit a TPM, in place of any other or of a revocation; or set a node's addresses
    #[command(group(ArgGroup::new("what").args(["ek", "address", "file"]).required(true).multiple(true)))]
    Admit {
        #[arg(required_unless_present = "file")]
        name: Option<NodeName>,
        /// Its endorsement key, as `authkey enroll --show` prints it
        #[arg(long, value_name = "FINGERPRINT")]
        ek: Option<Fingerprint>,
        /// An address that it may use; may be repeated [default: those that it first enrols with]
        #[arg(long, value_name = "IP")]
        address: Vec<IpAddr>,
        /// Admit many, from lines of NAME FINGERPRINT [IP]...; - for stdin
        #[arg(long, conflicts_with_all = ["name", "ek", "address"])]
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
    /// Cut nodes out of their jobs, and refuse their TPMs from now on
    Revoke(Nodes),
    /// Forget revoked nodes, so that their names, TPMs and addresses can be used afresh
    Forget(Nodes),
}

#[derive(clap::Args)]
pub struct Nodes {
    /// Names, or lists such as n[01-16]
    #[arg(required = true, value_parser = parse::hosts)]
    nodes: Vec<String>,
}

impl Nodes {
    fn list(&self) -> String {
        self.nodes.join(",")
    }
}

pub fn run(admin: &Admin, command: Command) -> Result<()> {
    let (request, deed) = match command {
        Command::List(format) => {
            let nodes = ask!(admin.link()?, AdminRequest::Nodes, Response::Nodes(it) => it)?;
            let rows = nodes.into_iter().map(|it| {
                let ek = it.ek.map(|ek| ek.to_string());
                json!({"name": it.name, "state": it.state, "ek": ek, "addresses": it.addresses})
            });
            return format.list(&["name", "state", "ek", "addresses"], rows);
        }
        Command::Token { nodes, pin, expires } => {
            let request = AdminRequest::Tokens { nodes: nodes.list(), pin, lifetime: expires };
            let tokens = ask!(admin.link()?, request, Response::Tokens(it) => it)?;
            let lines = tokens.iter().map(|(name, token)| format!("{name} {}\n", token.reveal()));
            return print(&lines.collect::<String>());
        }
        Command::Approve { nodes, pin } => (
            AdminRequest::Approve { nodes: nodes.list(), pin },
            format!("approved {}", nodes.list()),
        ),
        Command::Admit { file: Some(file), .. } => {
            let all =
                list_file::admissions(&list_file::read(&file)?).map_err(list_file::at(&file))?;
            let deed = format!("admitted {} nodes", all.len());
            (AdminRequest::Admit(all), deed)
        }
        Command::Admit { name, ek, address, .. } => {
            let one = name.map(|name| Admission { name, ek, addresses: address });
            (AdminRequest::Admit(one.into_iter().collect()), "admitted".into())
        }
        Command::Revoke(nodes) => {
            (AdminRequest::Revoke(nodes.list()), format!("revoked {}", nodes.list()))
        }
        Command::Forget(nodes) => {
            (AdminRequest::Forget(nodes.list()), format!("forgot {}", nodes.list()))
        }
    };
    ask!(admin.link()?, request, Response::Done => say(&deed))?;
    Ok(())
}
