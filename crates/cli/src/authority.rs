//! `authkey authority`.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use authkey_authority_client::{Connection, ask};
use authkey_cluster::wire::{AdminRequest, ClientRole, IdentityInfo, Response};
use authkey_io::file::{self, FileError};
use authkey_io::host;
use authkey_proto::Label;
use authkey_trust::mtls::ClientIdentity;
use nix::unistd::User;
use serde_json::json;

use crate::admin::Admin;
use crate::output::{Format, time};
use crate::{print, say, service};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run the authority, creating its key and database if there are none
    Serve,
    /// Print the root certificate, which every node needs as /etc/authkey/authority.pem
    Root,
    /// Show the jobs that have grants
    Jobs(Format),
    /// Revoke every shared key that a user has made
    RevokeKeys { uid: u32 },
    /// Manage the identities of the scheduler and of administrators on other hosts
    #[command(subcommand)]
    Identity(Identity),
    /// Change to a new signing key, while jobs run
    Rotate {
        /// Stop trusting the old key at once, as after a theft. Connections that are being made may fail
        #[arg(long)]
        now: bool,
    },
    /// Copy all of the authority's state, its key included, to a new file. It may be running
    Backup { file: PathBuf },
    /// Make a backup the authority's state. It must be stopped
    Restore {
        file: PathBuf,
        /// Set aside the state that is there
        #[arg(long)]
        replace: bool,
    },
    /// Print what a node has reported of its audit trail, for `authkey audit verify --heads`
    Heads { node: authkey_proto::NodeName },
}

#[derive(clap::Subcommand)]
pub enum Identity {
    /// Make an identity, and write it to a new file
    Add {
        name: Label,
        file: PathBuf,
        /// scheduler, which may make grants for any user, or admin
        #[arg(long, value_parser = role)]
        role: ClientRole,
        /// The user who is to own the file
        #[arg(long, value_name = "USER")]
        owner: Option<String>,
    },
    /// Show them
    List(Format),
    /// Make one useless
    Remove { name: Label },
}

fn role(text: &str) -> Result<ClientRole, &'static str> {
    serde_json::from_value(text.into()).map_err(|_| "say scheduler or admin")
}

pub fn run(admin: &Admin, command: Command) -> Result<u8> {
    match command {
        Command::Serve => return Ok(service::authority(&admin.site)),
        Command::Root => {
            print(&ask!(admin.link()?, AdminRequest::Roots, Response::Roots(it) => it)?.to_pem())?
        }
        Command::Jobs(format) => {
            let jobs = ask!(admin.link()?, AdminRequest::Jobs, Response::Jobs(it) => it)?;
            let rows = jobs.into_iter().map(|it| {
                json!({"job": it.job, "uid": it.uid, "used": it.used, "until": time(it.until), "nodes": it.nodes})
            });
            format.list(&["job", "uid", "used", "until", "nodes"], rows)?;
        }
        Command::RevokeKeys { uid } => {
            ask!(admin.link()?, AdminRequest::RevokeKeys(uid), Response::Done => ())?;
            say(format_args!("revoked the shared keys of uid {uid}"));
        }
        Command::Identity(command) => identity(&mut admin.link()?, command)?,
        Command::Rotate { now } => {
            let state =
                ask!(admin.link()?, AdminRequest::Rotate { now }, Response::Overview(it) => it)?;
            match state.rotation.map(|(switch, retire)| (time(switch), time(retire))) {
                Some((switch, retire)) => say(format_args!(
                    "the new key signs from {switch}, and the old one is trusted until {retire}"
                )),
                None => say(
                    "the new key signs, and the old one is no longer trusted. After a theft, also \
                     replace every identity and every node's authority.pem, which hold the old root",
                ),
            }
            say(
                "make a new backup, and put what `authkey authority root` prints in your node images",
            );
        }
        Command::Backup { file } => {
            authkey_authority::backup(&admin.site.load()?.authority.state, &file)?;
            say(format_args!("wrote {file:?}; keep it as secret as the authority's key"));
        }
        Command::Restore { file, replace } => {
            let kept =
                authkey_authority::restore(&admin.site.load()?.authority.state, &file, replace)?;
            kept.inspect(|kept| say(format_args!("the state that was there is in {kept:?}")));
            say(
                "restored; start the authority, and revoke again whatever was revoked since the backup",
            );
        }
        Command::Heads { node } => {
            let heads = ask!(admin.link()?, AdminRequest::Heads(node), Response::Heads(it) => it)?;
            print(&format!("{}\n", json!(heads)))?;
        }
    }
    Ok(0)
}

fn identity(link: &mut Connection, command: Identity) -> Result<()> {
    match command {
        Identity::Add { name, file, role, owner } => add(link, name, &file, role, owner.as_deref()),
        Identity::List(format) => {
            let mut all = ask!(link, AdminRequest::Identities, Response::Identities(it) => it)?;
            all.sort_by(|a, b| a.name.cmp(&b.name));
            let rows = all
                .iter()
                .map(|it| json!({"name": it.name, "role": it.role, "key": it.key.to_string()}));
            format.list(&["name", "role", "key"], rows)
        }
        Identity::Remove { name } => {
            Ok(ask!(link, AdminRequest::RemoveIdentity(name), Response::Done => ())?)
        }
    }
}

/// The key is made here, and the authority learns only its fingerprint.
fn add(
    link: &mut Connection,
    name: Label,
    path: &Path,
    role: ClientRole,
    owner: Option<&str>,
) -> Result<()> {
    ensure!(!path.exists(), "{path:?} exists; name a new file, or remove that one");
    let uid = |user: &str| {
        let uid = user.parse().ok().or_else(|| Some(User::from_name(user).ok()??.uid.as_raw()));
        uid.ok_or_else(|| anyhow!("this host has no user {user:?}; name another --owner"))
    };
    let owner = owner.map_or(Ok(host::uid()), uid)?;
    let badge =
        ClientIdentity::generate(ask!(link, AdminRequest::Roots, Response::Roots(it) => it)?)?;
    let mut draft = file::draft(path, Some(owner)).map_err(FileError::at(path))?;
    draft.write_all(badge.to_pem()?.as_bytes()).map_err(FileError::at(path))?;
    let new = IdentityInfo { name, role, key: badge.fingerprint() };
    ask!(link, AdminRequest::AddIdentity(new), Response::Done => ())?;
    file::publish(draft, path, false).map_err(FileError::at(path))?;
    say(format_args!("wrote {path:?}; keep it secret"));
    Ok(())
}
