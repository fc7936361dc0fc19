//! `authkey authority identity`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use authkey_authority_client::ask;
use authkey_cluster::pem;
use authkey_cluster::wire::{AdminRequest, ClientRole, IdentityInfo, Response};
use authkey_io::file::{self, FileError};
use authkey_io::host;
use authkey_proto::{JobPrefix, Label};
use authkey_trust::mtls::ClientIdentity;
use serde_json::json;

use crate::admin::Admin;
use crate::output::Format;
use crate::parse;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make an identity, and write it to a new file
    Add(NewIdentity),
    /// Show the identities
    List,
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
    #[arg(long, value_name = "USER", value_parser = parse::user)]
    owner: Option<u32>,
    /// What the names of the scheduler's jobs start with, before a colon. One Slurm can do without
    #[arg(long)]
    prefix: Option<JobPrefix>,
    /// Confirm that this is a further identity of a scheduler that has one
    #[arg(long)]
    same_scheduler: bool,
}

fn role(text: &str) -> Result<ClientRole, &'static str> {
    serde_json::from_value(text.into()).map_err(|_| "say scheduler or admin")
}

pub fn run(admin: &Admin, format: &Format, command: Command) -> Result<()> {
    match command {
        Command::Add(new) => add(admin, format, new),
        Command::List => {
            let row = |IdentityInfo { name, role, key, prefix }| json!({"name": name, "role": role, "key": key.to_string(), "prefix": prefix});
            format.print(&["name", "role", "key", "prefix"], known(admin)?.into_iter().map(row))
        }
        Command::Remove { name } => format.report(
            admin.change(AdminRequest::RemoveIdentity(name.clone()))?,
            format!("removed identity {name}"),
            format!("there is no identity {name}"),
        ),
    }
}

fn known(admin: &Admin) -> Result<Vec<IdentityInfo>> {
    let mut all =
        ask!(admin.connect()?, AdminRequest::Identities, Response::Identities(all) => all)?;
    all.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(all)
}

/// The key is made here, and the authority learns only its fingerprint.
fn add(admin: &Admin, format: &Format, new: NewIdentity) -> Result<()> {
    let NewIdentity { name, file, role, owner, prefix, same_scheduler } = new;
    let is_scheduler = role == ClientRole::Scheduler;
    ensure!(is_scheduler || prefix.is_none(), "only a scheduler has a prefix; leave out --prefix");
    let known = known(admin)?;
    let describe = |identity: &ClientIdentity| IdentityInfo {
        name: name.clone(),
        role,
        key: identity.fingerprint(),
        prefix: prefix.clone(),
    };
    let report = |changed| {
        format.report(
            changed,
            format!("wrote {file:?}; keep it secret"),
            format!("{file:?} is that identity"),
        )
    };
    if file.exists() {
        ensure!(
            pem::read_identity(&file).is_ok_and(|old| known.contains(&describe(&old))),
            "{file:?} exists, and is not that identity; name a new file, or remove that one"
        );
        return report(false);
    }
    // Two schedulers with one prefix would end each other's jobs.
    let rival =
        known.iter().find(|old| old.name != name && old.role == role && old.prefix == prefix);
    if let Some(old) = rival.filter(|_| is_scheduler && !same_scheduler) {
        bail!(
            "the identity {} names its jobs in the same way; give another scheduler its own --prefix, or pass --same-scheduler",
            old.name
        );
    }
    let mut connection = admin.connect()?;
    let roots = ask!(connection, AdminRequest::Roots, Response::Roots(roots) => roots)?;
    let identity = ClientIdentity::generate(roots)?;
    let mut draft =
        file::draft(&file, Some(owner.unwrap_or(host::uid()))).map_err(FileError::at(&file))?;
    draft.write_all(identity.to_pem()?.as_bytes()).map_err(FileError::at(&file))?;
    ask!(connection, AdminRequest::AddIdentity(describe(&identity)), Response::Done => ())?;
    file::publish(draft, &file, false).map_err(FileError::at(&file))?;
    report(true)
}
