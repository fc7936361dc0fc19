//! `authkey authority`.

mod identities;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use authkey_authority::{AuthorityService, Restored, backup, create, move_to_postgresql, restore};
use authkey_authority_client::ask;
use authkey_cluster::wire::{AdminRequest, JobInfo, Response};
use authkey_io::host::SystemClock;
use authkey_proto::NodeName;
use serde_json::json;

use crate::admin::{AUTHORITY_TABLES, Admin};
use crate::output::{Format, print, print_line, say, time};
use crate::service;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run the authority, creating its key and database if there are none
    Serve,
    /// Print the root certificate, which every node needs as /etc/authkey/authority.pem
    Root,
    /// Show the jobs that have grants
    Jobs,
    /// Revoke every shared key that a user has made
    RevokeKeys { uid: u32 },
    /// Manage the identities of schedulers and of administrators on other hosts
    #[command(subcommand)]
    Identity(identities::Command),
    /// Change to a new signing key, while jobs run
    Rotate {
        /// Stop trusting the old key at once, as after a theft. Connections that are being made may fail
        #[arg(long)]
        now: bool,
    },
    /// Copy all of the authority's state, its key included, to a file. The authority may be running
    Backup {
        file: PathBuf,
        /// Overwrite an earlier backup there
        #[arg(long)]
        replace: bool,
    },
    /// Restore the authority's state from a backup, keeping later revocations. This host's instance must be stopped
    Restore {
        file: PathBuf,
        /// Move the existing state aside first
        #[arg(long)]
        replace: bool,
    },
    /// Move the authority's state from SQLite to the PostgreSQL database that the configuration names. The authority must be stopped
    Move,
    /// Create a new authority on a host that has had one before
    Create {
        /// Confirm that the previous one is lost for good. Every node must then be enrolled again
        #[arg(long, required = true)]
        abandon_previous: bool,
    },
    /// Print what a node has reported of its audit trail, for `authkey audit verify --heads`
    Heads { node: NodeName },
}

pub fn run(admin: &Admin, format: &Format, command: Command) -> Result<u8> {
    let config = || admin.config.load(AUTHORITY_TABLES);
    match command {
        Command::Serve => return Ok(service::run(|| start(admin))),
        Command::Root => {
            let pem = ask!(admin.connect()?, AdminRequest::Roots, Response::Roots(all) => all.to_pem())?;
            if format.json { print_line(json!({"root": pem})) } else { print(&pem) }
        }
        Command::Jobs => {
            let jobs = ask!(admin.connect()?, AdminRequest::Jobs, Response::Jobs(all) => all)?;
            let rows = jobs.into_iter().map(|JobInfo { job, uid, nodes, until, is_revoked, used }| {
                json!({"job": job, "uid": uid, "used": used, "revoked": is_revoked, "until": time(until), "nodes": nodes})
            });
            format.print(&["job", "uid", "used", "revoked", "until", "nodes"], rows)
        }
        Command::RevokeKeys { uid } => format.report(
            admin.change(AdminRequest::RevokeKeys(uid))?,
            format!("revoked the shared keys of uid {uid}"),
            format!("uid {uid} has no live key"),
        ),
        Command::Identity(command) => identities::run(admin, format, command),
        Command::Rotate { now } => rotate(admin, format, now),
        Command::Backup { file, replace } => format.report(
            backup(&config()?, &file, replace)?,
            format!("wrote {file:?}; keep it as secret as the authority's key"),
            format!("{file:?} holds the present state"),
        ),
        Command::Restore { file, replace } => {
            let restored = restore(&config()?, &file, replace)?;
            if let Some(Restored { set_aside: Some(folder), is_merged }) = &restored {
                let kept = if *is_merged {
                    "its revocations and running jobs are kept"
                } else {
                    "nothing could be kept of it"
                };
                say!("the state that was there is in {folder:?}, and {kept}");
            }
            format.report(
                restored.is_some(),
                "restored; start the authority. It takes later revocations from its audit trail and \
                 its nodes, as `authkey audit --event restore` then shows",
                "that backup has just been restored; start the authority",
            )
        }
        Command::Move => {
            let config = config()?;
            let folder = move_to_postgresql(&config)?;
            let done = format!(
                "moved; the old database is in {:?}. Start the authority. Each further instance needs a copy of {:?}",
                folder.clone().unwrap_or_default(),
                config.authority.state.join("database.key")
            );
            format.report(folder.is_some(), done, "it has been moved already; start the authority")
        }
        Command::Create { .. } => format.report(
            create(&config()?)?,
            "created; start the authority, give every host its new root certificate, and admit the nodes again",
            "the database holds an authority; start it",
        ),
        Command::Heads { node } => {
            let request = AdminRequest::Heads(node);
            print_line(ask!(admin.connect()?, request, Response::Heads(heads) => json!(heads))?)
        }
    }?;
    Ok(0)
}

fn start(admin: &Admin) -> Result<AuthorityService> {
    let service =
        AuthorityService::start(admin.config.load(AUTHORITY_TABLES)?, Arc::new(SystemClock))?;
    tracing::info!("the authority listens on {}", service.address());
    Ok(service)
}

fn rotate(admin: &Admin, format: &Format, now: bool) -> Result<()> {
    let response = admin.connect()?.call(AdminRequest::Rotate { now })?;
    let changed = !matches!(response, Response::NoChange);
    let rotation = admin.overview()?.rotation.map(|(switch, retire)| [switch, retire].map(time));
    let state = match &rotation {
        Some([switch, retire]) => {
            format!("the new key signs from {switch}, and the old one is trusted until {retire}")
        }
        None => {
            "the new key signs, and the old one is no longer trusted. After a theft, also replace \
                 every identity and every node's authority.pem, which hold the old root"
                .into()
        }
    };
    format.report(
        changed,
        format!("{state}. Make a new backup, and put what `authkey authority root` prints in your node images"),
        format!("a rotation is under way; {state}"),
    )
}
