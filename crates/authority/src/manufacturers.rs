//! Loads the certificates of the TPM manufacturers that the site trusts.

use std::path::Path;
use std::{fs, io};

use authkey_io::file::{self, Access, FileError};
use authkey_trust::enrol::EkPolicy;

use crate::error::{Error, Result};

const MAX_BUNDLE_LEN: usize = 8 << 20;

/// If `folder` is missing, no manufacturer is trusted.
pub fn load(folder: &Path) -> Result<EkPolicy> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        listed => listed.and_then(Iterator::collect),
    };
    let mut bundles = Vec::new();
    for entry in entries.map_err(FileError::at(folder))? {
        if !entry.file_name().to_string_lossy().starts_with('.')
            && let Some(bytes) = file::read_optional(&entry.path(), Access::Any, MAX_BUNDLE_LEN)?
        {
            bundles.push((entry.path().display().to_string(), bytes));
        }
    }
    EkPolicy::from_files(bundles.iter().map(|(name, bytes)| (name.as_str(), &bytes[..])))
        .map_err(|why| Error::Invalid(why.to_string()))
}
