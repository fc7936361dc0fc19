//! What a service keeps on disk, so that it can be restarted while the authority is away.

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;

use authkey_io::file::{self, Access, FileError};
use authkey_proto::{Format, FormatError};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tracing::warn;

/// A file that holds nothing secret, and nothing without which the service can't start.
#[derive(Debug)]
pub struct StateCache {
    format: Format,
    path: PathBuf,
}

/// The file is out of date, and could be neither replaced nor removed.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{0}, and it can't be removed either; a restart while the authority is away could bring back \
     rights that have ended, so mend that disk or remove the file"
)]
pub struct StaleCache(String);

impl StateCache {
    pub fn new(format: Format, path: PathBuf) -> Self {
        Self { format, path }
    }

    /// A file that can't be read is logged, and counts as none.
    pub fn load<T: DeserializeOwned>(&self) -> Option<T> {
        self.load_extended(self.format.version, &[])
    }

    /// The same, for a format that has gained fields at its end since version `old`. `added` is what
    /// they hold for a file of that version.
    pub fn load_extended<T: DeserializeOwned>(&self, old: u8, added: &[u8]) -> Option<T> {
        self.read(old, added).inspect_err(|why| warn!("{why}; asking the authority again")).ok()?
    }

    /// Replaces what is stored. If that fails the file is removed, since an old one could bring
    /// back a revoked right.
    pub fn store(&self, value: &impl Serialize) -> Result<(), StaleCache> {
        let bytes = self.format.encode(value).map_err(|why| FileError::new(&self.path, why));
        let Err(why) = bytes.and_then(|bytes| file::replace(&self.path, &bytes)) else {
            return Ok(());
        };
        match fs::remove_file(&self.path) {
            Ok(()) => warn!("{why}; until that is mended, a restart needs the authority"),
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(_) => return Err(StaleCache(self.describe(&why))),
        }
        Ok(())
    }

    fn read<T: DeserializeOwned>(&self, old: u8, added: &[u8]) -> Result<Option<T>, FileError> {
        let Some(bytes) = file::read_optional(&self.path, Access::Any, self.format.max_len)? else {
            return Ok(None);
        };
        let extended = || Format { version: old, ..self.format }.decode(&[&bytes, added].concat());
        let decoded = match self.format.decode(&bytes) {
            Err(FormatError::Version { found, .. }) if found == old => extended(),
            decoded => decoded,
        };
        decoded.map(Some).map_err(|why| FileError::new(&self.path, why))
    }

    /// The draft's random name is left out, so that a lasting failure reads the same each time.
    fn describe(&self, error: &FileError) -> String {
        match &error.fault {
            file::Fault::Io(error) if error.kind() != ErrorKind::Other => {
                format!("cannot write {:?}: {}", self.path, error.kind())
            }
            _ => error.to_string(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_write_removes_the_old_state_or_says_that_it_could_not() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("cache");
        let cache = StateCache::new(
            Format { name: "note", tag: *b"NOTE", version: 1, max_len: 8 },
            path.clone(),
        );
        cache.store(&"ok").unwrap();
        assert_eq!(cache.load::<String>().unwrap(), "ok");
        cache.store(&"too long").unwrap();
        assert_eq!(cache.load::<String>(), None);

        // A folder in the file's place can be neither replaced nor unlinked.
        fs::create_dir(&path).unwrap();
        let error = cache.store(&"ok").unwrap_err();
        assert!(error.to_string().contains("can't be removed"), "{error}");
        assert_eq!(cache.store(&"ok"), Err(error));
    }
}
