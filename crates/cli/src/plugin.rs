//! Finds the provider library.

use std::env;
use std::path::PathBuf;

use anyhow::{Result, anyhow};

pub const FILE: &str = "libauthkey_fi.so";

/// The folder that holds the library: beside this program as built, in its prefix as installed, or in
/// `FI_PROVIDER_PATH`.
pub fn folder() -> Result<PathBuf> {
    let program = env::current_exe()?;
    let mut folders = Vec::from_iter(program.ancestors().nth(1).map(PathBuf::from));
    folders.extend(program.ancestors().nth(2).map(|prefix| prefix.join("lib/libfabric")));
    folders.extend(env::split_paths(&env::var_os("FI_PROVIDER_PATH").unwrap_or_default()));
    folders.retain(|folder| folder.is_absolute());
    folders.iter().find(|folder| folder.join(FILE).is_file()).cloned().ok_or_else(|| {
        anyhow!(
            "{FILE} is in none of {folders:?}; run `cargo build --release`, or add its folder to \
             FI_PROVIDER_PATH"
        )
    })
}
