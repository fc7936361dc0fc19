//! Reads the ledger in a state folder. Readers take no lock, since the file is replaced whole.

use std::fs::File;
use std::path::{Path, PathBuf};

use authkey_io::file::{self, Access, Fault, FileError};
use authkey_policy::Policy;
use authkey_proto::FormatError;

use super::Error;

pub(super) fn path(folder: &Path) -> PathBuf {
    folder.join("ledger")
}

pub(super) fn read(folder: &Path) -> Result<Policy, Error> {
    decode_or_reread(folder, read_bytes(folder)?.as_deref())
}

/// On a full disk a replaced ledger is soon written over, which a slow reader sees as damage.
pub(super) fn decode_or_reread(folder: &Path, bytes: Option<&[u8]>) -> Result<Policy, Error> {
    decode(folder, bytes).or_else(|damage| match read_bytes(folder)? {
        Some(bytes) => decode(folder, Some(&bytes)),
        None => Err(damage),
    })
}

/// The file is opened by name each time, because that makes NFS ask its server again.
pub(super) fn read_bytes(folder: &Path) -> Result<Option<Vec<u8>>, Error> {
    let read = || match file::read_optional(&path(folder), Access::Private, Policy::MAX_LEN) {
        Ok(bytes) => Ok(bytes.map(|bytes| bytes.to_vec())),
        Err(FileError { path, fault: Fault::TooLong(max_len) }) => {
            Err(Error::DamagedLedger(path, FormatError::TooLong { name: "ledger", max_len }))
        }
        Err(error) => Err(error.into()),
    };
    if let Some(bytes) = read()? {
        return Ok(Some(bytes));
    }
    // NFS remembers that a name was missing until it looks at the folder, which opening that does.
    drop(File::open(folder));
    read()
}

/// Without a file, the policy is empty.
pub(super) fn decode(folder: &Path, bytes: Option<&[u8]>) -> Result<Policy, Error> {
    let Some(bytes) = bytes else { return Ok(Policy::default()) };
    Policy::from_bytes(bytes).map_err(|error| Error::DamagedLedger(path(folder), error))
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, SystemTime};

    use super::*;

    #[test]
    fn damaged_bytes_are_believed_unless_a_second_read_finds_a_whole_ledger() {
        let folder = tempfile::tempdir().unwrap();
        let read = || decode_or_reread(folder.path(), Some(b"a mixture"));
        assert!(matches!(read(), Err(Error::DamagedLedger(..))));
        file::replace(&path(folder.path()), b"damaged").unwrap();
        assert!(matches!(read(), Err(Error::DamagedLedger(..))));

        let (mut policy, minute) = (Policy::default(), Duration::from_secs(60));
        policy.revoke_job(1, "j".parse().unwrap(), minute, SystemTime::now()).unwrap();
        file::replace(&path(folder.path()), &policy.to_bytes().unwrap()).unwrap();
        assert_eq!(read().unwrap(), policy);
    }
}
