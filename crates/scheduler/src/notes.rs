//! What the schedulers' hooks note about jobs on a node. Only root writes it, and every user reads it.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;

use authkey_io::file::{self, FileError};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub const FOLDER: &str = "/run/authkey-jobs";

pub fn create_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o755).create(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o755))
}

pub fn read<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

pub fn write(path: &Path, note: &impl Serialize) -> Result<(), FileError> {
    let write = || {
        path.parent().map(create_folder).transpose()?;
        let mut draft = file::draft(path, None)?;
        draft.as_file().set_permissions(Permissions::from_mode(0o644))?;
        draft.write_all(&serde_json::to_vec(note)?)?;
        file::publish(draft, path, true)
    };
    write().map_err(FileError::at(path))
}
