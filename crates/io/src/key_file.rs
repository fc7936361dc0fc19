//! Key files on disk.

use std::io;
use std::path::{Path, PathBuf};

use authkey_proto::Secret;
use authkey_proto::key_file::{self, BadKeyFile};
use zeroize::Zeroizing;

use crate::file::{self, Access};
use crate::host;

/// Why a key file can't be used.
#[derive(Debug, thiserror::Error)]
#[error("the key file {path:?} can't be used: {fault}")]
pub struct KeyFileError {
    path: PathBuf,
    fault: Fault,
}

#[derive(Debug, thiserror::Error)]
enum Fault {
    #[error("{0}; check the path, or make a key with `authkey keygen FILE`")]
    Io(#[from] io::Error),
    #[error("it is not a regular file; make a key with `authkey keygen FILE`")]
    NotAFile,
    #[error(
        "other users have access to it (mode {0:03o}); run `chmod 600` on it, or replace it if they may have read it"
    )]
    Exposed(u32),
    #[error("it belongs to another user (uid {0}); use a key file of your own")]
    Foreign(u32),
    #[error("{0}; copy it again, or make a key with `authkey keygen FILE`")]
    Contents(#[from] BadKeyFile),
}

/// Reads the secret in the key file at `path`, which must be private to this user.
pub fn read(path: &Path) -> Result<Secret, KeyFileError> {
    read_checked(path).map_err(|fault| KeyFileError { path: path.to_owned(), fault })
}

fn read_checked(path: &Path) -> Result<Secret, Fault> {
    let contents =
        file::read(path, Access::Private, key_file::MAX_LEN).map_err(|error| {
            match error.fault {
                file::Fault::Io(error) => Fault::Io(error),
                file::Fault::NotAFile => Fault::NotAFile,
                file::Fault::Foreign(uid) => Fault::Foreign(uid),
                file::Fault::Exposed(mode) => Fault::Exposed(mode),
                file::Fault::TooLong(_) => BadKeyFile::Huge.into(),
            }
        })?;
    Ok(key_file::parse(&contents)?)
}

/// Writes a new key to `path`, for this user alone. It never replaces a file.
pub fn create(path: &Path) -> io::Result<()> {
    let text = key_file::generate(&Zeroizing::new(host::random()?));
    file::create(path, text.as_bytes())
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn only_a_private_regular_file_is_read() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("key");
        let fault = |path: &Path| read(path).unwrap_err().to_string();
        assert!(fault(&path).contains("authkey keygen"));
        assert!(fault(folder.path()).contains("not a regular file"));

        create(&path).unwrap();
        read(&path).unwrap();
        assert_eq!(create(&path).unwrap_err().kind(), io::ErrorKind::AlreadyExists);

        for mode in [0o640, 0o604, 0o620] {
            fs::set_permissions(&path, fs::Permissions::from_mode(mode)).unwrap();
            assert!(fault(&path).contains("chmod 600"));
        }
    }
}
