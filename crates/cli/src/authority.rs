//! `authkey authority`.

use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use authkey_authority::{AuthorityService, Restored, backup, create, move_to_postgresql, restore};
use authkey_authority_client::ask;
use authkey_cluster::wire::{AdminRequest, ClientRole, IdentityInfo, JobInfo, Response};
use authkey_io::file::{self, FileError};
use authkey_io::host::{self, SystemClock};
use authkey_proto::{Label, NodeName};
use authkey_trust::mtls::ClientIdentity;
use nix::unistd::User;
use serde_json::json;

use crate::admin::Admin;
use crate::output::{ListFormat, print, print_line, say, time};
use crate::service;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run the authority, creating its key and database if there are none
    Serve,
    /// Print the root certificate, which every node needs as /etc/authkey/authority.pem
    Root,
    /// Show the jobs that have grants
    Jobs(ListFormat),
    /// Revoke every shared key that a user has made
    RevokeKeys { uid: u32 },
    /// Manage the identities of the scheduler and of administrators on other hosts
    #[command(subcommand)]
    Identity(IdentityCommand),
    /// Change to a new signing key, while jobs run
    Rotate {
        /// Stop trusting the old key at once, as after a theft. Connections that are being made may fail
        #[arg(long)]
        now: bool,
    },
    /// Copy all of the authority's state, its key included, to a new file. The authority may be running
    Backup { file: PathBuf },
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

#[derive(clap::Subcommand)]
pub enum IdentityCommand {
    /// Make an identity, and write it to a new file
    Add(NewIdentity),
    /// Show the identities
    List(ListFormat),
    /// Remove an identity, so that the authority refuses its file
    Remove { name: Label },
}

#[derive(clap::Args)]
pub struct NewIdentity {
    name: Label,
    file: PathBuf,
    /// scheduler, which may make grants for any user, or admin
    #[arg(long, value_parser = role)]
    role: ClientRole,
    /// The user who is to own the file
    #[arg(long, value_name = "USER")]
    owner: Option<String>,
}

fn role(text: &str) -> Result<ClientRole, &'static str> {
    serde_json::from_value(text.into()).map_err(|_| "say scheduler or admin")
}

pub fn run(admin: &Admin, command: Command) -> Result<u8> {
    match command {
        Command::Serve => return Ok(service::run(|| start(admin))),
        Command::Root => {
            let roots = ask!(admin.connect()?, AdminRequest::Roots, Response::Roots(all) => all)?;
            print(&roots.to_pem())?;
        }
        Command::Jobs(format) => {
            let jobs = ask!(admin.connect()?, AdminRequest::Jobs, Response::Jobs(all) => all)?;
            let rows = jobs.into_iter().map(|JobInfo { job, uid, nodes, until, is_revoked, used }| {
                json!({"job": job, "uid": uid, "used": used, "revoked": is_revoked, "until": time(until), "nodes": nodes})
            });
            format.print(&["job", "uid", "used", "revoked", "until", "nodes"], rows)?;
        }
        Command::RevokeKeys { uid } => {
            admin.change(AdminRequest::RevokeKeys(uid))?;
            say!("revoked the shared keys of uid {uid}");
        }
        Command::Identity(IdentityCommand::Add(new)) => add_identity(admin, new)?,
        Command::Identity(IdentityCommand::List(format)) => list_identities(admin, &format)?,
        Command::Identity(IdentityCommand::Remove { name }) => {
            admin.change(AdminRequest::RemoveIdentity(name))?;
        }
        Command::Rotate { now } => rotate(admin, now)?,
        Command::Backup { file } => {
            backup(&admin.config.load()?, &file)?;
            say!("wrote {file:?}; keep it as secret as the authority's key");
        }
        Command::Restore { file, replace } => {
            let Restored { set_aside, is_merged } = restore(&admin.config.load()?, &file, replace)?;
            if let Some(folder) = set_aside {
                let kept = if is_merged {
                    "its revocations and running jobs are kept"
                } else {
                    "nothing could be kept of it"
                };
                say!("the state that was there is in {folder:?}, and {kept}");
            }
            say!(
                "restored; start the authority. It takes later revocations from its audit trail and \
                 its nodes, as `authkey audit --event restore` then shows"
            );
        }
        Command::Move => {
            let config = admin.config.load()?;
            let folder = move_to_postgresql(&config)?;
            say!("moved; the old database is in {folder:?}. Start the authority");
            say!(
                "each further instance needs a copy of {:?}",
                config.authority.state.join("database.key")
            );
        }
        Command::Create { .. } => {
            create(&admin.config.load()?)?;
            say!(
                "created; start the authority, give every host its new root certificate, and admit the nodes again"
            );
        }
        Command::Heads { node } => {
            let request = AdminRequest::Heads(node);
            print_line(ask!(admin.connect()?, request, Response::Heads(heads) => json!(heads))?)?;
        }
    }
    Ok(0)
}

fn start(admin: &Admin) -> Result<AuthorityService> {
    let service = AuthorityService::start(admin.config.load()?, Arc::new(SystemClock))?;
    tracing::info!("the authority listens on {}", service.address());
    Ok(service)
}

fn rotate(admin: &Admin, now: bool) -> Result<()> {
    let request = AdminRequest::Rotate { now };
    match ask!(admin.connect()?, request, Response::Overview(state) => state.rotation)? {
        Some((switch, retire)) => {
            let [switch, retire] = [switch, retire].map(time);
            say!("the new key signs from {switch}, and the old one is trusted until {retire}");
        }
        None => say!(
            "the new key signs, and the old one is no longer trusted. After a theft, also replace \
             every identity and every node's authority.pem, which hold the old root"
        ),
    }
    say!("make a new backup, and put what `authkey authority root` prints in your node images");
    Ok(())
}

fn list_identities(admin: &Admin, format: &ListFormat) -> Result<()> {
    let mut all =
        ask!(admin.connect()?, AdminRequest::Identities, Response::Identities(all) => all)?;
    all.sort_by(|a, b| a.name.cmp(&b.name));
    let row =
        |id: IdentityInfo| json!({"name": id.name, "role": id.role, "key": id.key.to_string()});
    format.print(&["name", "role", "key"], all.into_iter().map(row))
}

/// The key is made here, and the authority learns only its fingerprint.
fn add_identity(admin: &Admin, NewIdentity { name, file, role, owner }: NewIdentity) -> Result<()> {
    let mut connection = admin.connect()?;
    ensure!(!file.exists(), "{file:?} exists; name a new file, or remove that one");
    let owner = owner.as_deref().map_or(Ok(host::uid()), uid_of)?;
    let roots = ask!(connection, AdminRequest::Roots, Response::Roots(roots) => roots)?;
    let identity = ClientIdentity::generate(roots)?;
    let mut draft = file::draft(&file, Some(owner)).map_err(FileError::at(&file))?;
    draft.write_all(identity.to_pem()?.as_bytes()).map_err(FileError::at(&file))?;
    let new = IdentityInfo { name, role, key: identity.fingerprint() };
    ask!(connection, AdminRequest::AddIdentity(new), Response::Done => ())?;
    file::publish(draft, &file, false).map_err(FileError::at(&file))?;
    say!("wrote {file:?}; keep it secret");
    Ok(())
}

fn uid_of(user: &str) -> Result<u32> {
    let uid = user.parse().ok().or_else(|| Some(User::from_name(user).ok()??.uid.as_raw()));
    uid.ok_or_else(|| anyhow!("this host has no user {user:?}; name another --owner"))
}
