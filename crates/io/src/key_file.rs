//! Key files on disk.

use std::io;
use std::path::{Path, PathBuf};

use authkey_proto::Secret;
use authkey_proto::key_file::{self, BadKeyFile};
use zeroize::Zeroizing;

use crate::file::{self, Access, Fault};
use crate::host;

const MAKE_KEY: &str = "make a key with `authkey keygen FILE`";

#[derive(Debug, thiserror::Error)]
#[error("the key file {path:?} can't be used: {why}")]
pub struct KeyFileError {
    path: PathBuf,
    why: String,
}

/// Reads the secret in the key file at `path`, which must be private to this user.
pub fn read(path: &Path) -> Result<Secret, KeyFileError> {
    let secret = match file::read(path, Access::Private, key_file::MAX_LEN) {
        Ok(contents) => key_file::parse(&contents).map_err(explain_contents),
        Err(error) => Err(explain_file(error.fault)),
    };
    secret.map_err(|why| KeyFileError { path: path.to_owned(), why })
}

fn explain_file(fault: Fault) -> String {
    match fault {
        Fault::Io(error) => format!("{error}; check the path, or {MAKE_KEY}"),
        Fault::NotAFile => format!("it is not a regular file; {MAKE_KEY}"),
        Fault::Foreign(uid) => {
            format!("it belongs to another user (uid {uid}); use a key file of your own")
        }
        Fault::Exposed(mode) => format!(
            "other users have access to it (mode {mode:03o}); run `chmod 600` on it, or replace it \
             if they may have read it"
        ),
        Fault::TooLong(_) => explain_contents(BadKeyFile::Huge),
    }
}

fn explain_contents(error: BadKeyFile) -> String {
    format!("{error}; copy it again, or {MAKE_KEY}")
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
