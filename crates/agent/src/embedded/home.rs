//! The state folder, which several hosts may share.

use std::fs::{self, DirBuilder, File, Metadata, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use authkey_cluster::SteadyClock;
use authkey_io::host;
use authkey_trust::{Authority, FormatError, NodeName};
use rustix::fs::{FlockOperation, OFlags, flock};
use rustix::io::Errno;
use tempfile::NamedTempFile;
use zeroize::Zeroizing;

use super::Error;

/// More than any stored secret's format allows.
const MAX_FILE_LEN: usize = 4096;
const LOCK_RETRY: Duration = Duration::from_millis(10);

/// A state folder that only its user can change.
#[derive(Clone, Debug)]
pub struct Home {
    path: PathBuf,
    /// Opened at its first use.
    pub(super) clock: Arc<OnceLock<Arc<SteadyClock>>>,
}

impl Home {
    /// Opens the folder at `path`, creating it for this user alone.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let path = std::path::absolute(path).map_err(Error::at(path))?;
        private_folder(path).map(|path| Self { path, clock: Arc::default() })
    }

    /// The folder.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The folder's authority, which the first caller on any host creates.
    pub fn authority(&self) -> Result<Authority, Error> {
        let path = self.path.join("authority");
        if let Some(authority) = load(&path, Authority::from_bytes)? {
            return Ok(authority);
        }
        create(&path, &Authority::generate(SystemTime::now())?.to_bytes()?)?;
        // Whoever won the race to create it, the file is the authority.
        load(&path, Authority::from_bytes)?.ok_or(Error::Io(path, io::ErrorKind::NotFound.into()))
    }

    /// The folder for audit files that have no other place.
    pub fn audit_folder(&self) -> Result<PathBuf, Error> {
        private_folder(self.path.join("audit"))
    }

    pub(super) fn node_folder(&self, name: &NodeName) -> Result<PathBuf, Error> {
        private_folder(private_folder(self.path.join("nodes"))?.join(name.as_str()))
    }
}

/// Decodes the secret file at `path`, if there is one.
pub(super) fn load<T>(
    path: &Path,
    decode: impl FnOnce(&[u8]) -> Result<T, FormatError>,
) -> Result<Option<T>, Error> {
    let Some(file) = open_private(path)? else { return Ok(None) };
    // Room for all of it, so that growing leaves no copy behind.
    let mut bytes = Zeroizing::new(Vec::with_capacity(2 * MAX_FILE_LEN));
    file.take(MAX_FILE_LEN as u64).read_to_end(&mut bytes).map_err(Error::at(path))?;
    decode(&bytes).map(Some).map_err(|error| Error::Unreadable(path.into(), error))
}

/// At most `limit` bytes of the private file at `path`, if there is one.
pub(super) fn read(path: &Path, limit: usize) -> Result<Option<Vec<u8>>, Error> {
    let Some(file) = open_private(path)? else { return Ok(None) };
    let mut bytes = Vec::new();
    file.take(limit as u64).read_to_end(&mut bytes).map_err(Error::at(path))?;
    Ok(Some(bytes))
}

fn open_private(path: &Path) -> Result<Option<File>, Error> {
    // Without the flag, opening a FIFO would wait for a writer.
    let opened =
        OpenOptions::new().read(true).custom_flags(OFlags::NONBLOCK.bits() as i32).open(path);
    let file = match opened {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        other => other.map_err(Error::at(path))?,
    };
    check_access(path, &file.metadata().map_err(Error::at(path))?, 0o077)?;
    Ok(Some(file))
}

/// Makes a secret file appear whole at `path`, unless one is there already.
pub(super) fn create(path: &Path, contents: &[u8]) -> Result<(), Error> {
    let write = || {
        let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
        let mut file = NamedTempFile::new_in(folder)?;
        file.write_all(contents)?;
        file.as_file().sync_all()?;
        // Where rename can't refuse to replace, as on NFS, this uses link.
        match file.persist_noclobber(path) {
            Err(failed) if failed.error.kind() != io::ErrorKind::AlreadyExists => Err(failed.error),
            _ => File::open(folder)?.sync_all(),
        }
    };
    write().map_err(Error::at(path))
}

/// Replaces the private file at `path` whole. The caller holds a lock that keeps other writers out.
pub(super) fn replace(path: &Path, contents: &[u8]) -> Result<(), Error> {
    // One name for each host: killed writers leave little behind, and where a lock holds only
    // within a host, two hosts still don't mix their bytes.
    let draft = path.with_extension(format!("{}.new", host::node_name()));
    let write = || {
        let mut file =
            OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        file.write_all(contents)?;
        file.sync_all()?;
        fs::rename(&draft, path)?;
        File::open(path.parent().ok_or(io::ErrorKind::InvalidInput)?)?.sync_all()
    };
    write().map_err(Error::at(&draft))
}

/// Takes the lock at `path`. The kernel releases it when its holder dies, so it is never stale.
pub(super) fn lock(path: &Path, patience: Duration) -> Result<File, Error> {
    let file = OpenOptions::new()
        .append(true)
        .create(true)
        .mode(0o600)
        .open(path)
        .map_err(Error::at(path))?;
    let deadline = Instant::now() + patience;
    loop {
        match flock(&file, FlockOperation::NonBlockingLockExclusive) {
            Ok(()) => return Ok(file),
            Err(Errno::WOULDBLOCK) if Instant::now() < deadline => thread::sleep(LOCK_RETRY),
            Err(Errno::WOULDBLOCK) => return Err(Error::Busy(path.into())),
            Err(error) => return Err(Error::Io(path.into(), error.into())),
        }
    }
}

/// Refuses a folder of secrets that others can look into.
pub(super) fn check_secret_folder(path: &Path) -> Result<(), Error> {
    check_access(path, &fs::metadata(path).map_err(Error::at(path))?, 0o077)
}

fn private_folder(path: PathBuf) -> Result<PathBuf, Error> {
    let created = DirBuilder::new().recursive(true).mode(0o700).create(&path);
    let plain = |error: io::Error| match error.kind() {
        io::ErrorKind::AlreadyExists => io::Error::other("it is not a folder"),
        _ => error,
    };
    created.map_err(plain).map_err(Error::at(&path))?;
    check_access(&path, &fs::metadata(&path).map_err(Error::at(&path))?, 0o022)?;
    Ok(path)
}

fn check_access(path: &Path, metadata: &Metadata, forbidden: u32) -> Result<(), Error> {
    if metadata.uid() != host::uid() {
        return Err(Error::Foreign(path.into(), metadata.uid()));
    }
    if metadata.mode() & forbidden != 0 {
        return Err(Error::Exposed(path.into(), metadata.mode() & 0o777));
    }
    Ok(())
}
