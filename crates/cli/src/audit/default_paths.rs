//! Where the trails are when none is named.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Error, Result, anyhow, bail};
use authkey_cluster::config::Config;
use authkey_io::host;

use crate::admin::ConfigArg;
use crate::output::say;

/// The services' trails that this user can read, else the user's own files.
pub fn to_read() -> Result<Vec<PathBuf>> {
    let folders = configured();
    let (readable, forbidden) = partition(&folders);
    if !readable.is_empty() {
        for path in forbidden {
            say!("leaving out {path:?}, which needs root");
        }
        return Ok(readable);
    }
    let own = host::state_folder().ok().map(|state| state.join("audit")).filter(|own| own.is_dir());
    if let Some(site) = forbidden.first() {
        let Some(own) = &own else {
            return Err(unreadable(site, ErrorKind::PermissionDenied.into()));
        };
        say!("showing your own {own:?}; the site's trail {site:?} needs root");
    }
    let [site, _] = &folders;
    let own = own.ok_or_else(|| {
        anyhow!(
            "there is no audit trail in {site:?} or in your state folder; name a file or a folder"
        )
    })?;
    Ok(vec![own])
}

/// The first of the services' trails.
pub fn to_verify() -> Result<PathBuf> {
    let folders = configured();
    let (readable, forbidden) = partition(&folders);
    match readable.into_iter().chain(forbidden).next() {
        Some(folder) => Ok(folder),
        None => bail!("there is no trail in {:?} or {:?}; name its folder", folders[0], folders[1]),
    }
}

pub fn unreadable(path: &Path, error: io::Error) -> Error {
    let remedy = match error.kind() {
        ErrorKind::PermissionDenied => "a service's trail needs root, so use sudo",
        _ => "check the path",
    };
    anyhow!("cannot read {path:?}: {error}; {remedy}")
}

/// The agent's or enforcer's trail, and the authority's. A broken configuration must not hide them.
fn configured() -> [PathBuf; 2] {
    let config = ConfigArg::default().load(&[]).unwrap_or_else(|why| {
        say!("looking in the default folders, because {why}");
        Config::default()
    });
    [config.agent.audit, config.authority.audit]
}

/// Gives the folders that hold something, and those that this user may not read.
fn partition(folders: &[PathBuf]) -> (Vec<PathBuf>, Vec<PathBuf>) {
    let mut readable = Vec::new();
    let mut forbidden = Vec::new();
    for path in folders {
        match fs::read_dir(path).map(|mut entries| entries.next().is_some()) {
            Ok(true) => readable.push(path.into()),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                forbidden.push(path.into())
            }
            _ => {}
        }
    }
    (readable, forbidden)
}
