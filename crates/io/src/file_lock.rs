//! Advisory locks. The kernel releases one when its holder dies, so it is never stale.

use std::fs::{self, File, OpenOptions};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{io, thread};

use rustix::fs::{FlockOperation, OFlags, flock};
use rustix::io::Errno;

use crate::file::{DRAFT_PREFIX, FileError, set_owner};

/// The lock file of a state folder.
const LOCK_FILE: &str = "lock";
/// How long a folder's new owner waits for shared locks to be released.
const OWNER_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_RETRY_INTERVAL: Duration = Duration::from_millis(10);

/// A lock on a file or a folder, which is released when dropped.
#[derive(Debug)]
pub struct FileLock(File);

impl FileLock {
    /// Takes the only lock on `file`. Gives `None` if another is still held after `timeout`.
    pub fn exclusive(file: File, timeout: Duration) -> io::Result<Option<Self>> {
        Self::acquire(file, FlockOperation::NonBlockingLockExclusive, timeout)
    }

    /// Takes one of any number of locks. Gives `None` if an exclusive one is held after `timeout`.
    pub fn shared(file: File, timeout: Duration) -> io::Result<Option<Self>> {
        Self::acquire(file, FlockOperation::NonBlockingLockShared, timeout)
    }

    pub fn file(&self) -> &File {
        &self.0
    }

    fn acquire(file: File, kind: FlockOperation, timeout: Duration) -> io::Result<Option<Self>> {
        let started = Instant::now();
        loop {
            match flock(&file, kind) {
                Ok(()) => return Ok(Some(Self(file))),
                Err(Errno::WOULDBLOCK) if started.elapsed() >= timeout => return Ok(None),
                Err(Errno::WOULDBLOCK) => {
                    thread::sleep((started.elapsed() / 4).min(MAX_RETRY_INTERVAL))
                }
                Err(error) => return Err(error.into()),
            }
        }
    }
}

impl Drop for FileLock {
    fn drop(&mut self) {
        // Closing is not enough while a child, between fork and exec, shares the descriptor.
        let _ = flock(&self.0, FlockOperation::Unlock);
    }
}

/// Opens a file that exists only to be locked, creating it for the owner of its folder.
pub fn open(path: &Path) -> io::Result<File> {
    let mut options = OpenOptions::new();
    // NFS gives a shared lock only to a reader.
    options.read(true).append(true).mode(0o600).custom_flags(OFlags::NOFOLLOW.bits() as i32);
    match options.clone().create_new(true).open(path) {
        Ok(file) => set_owner(&file, path, None).map(|()| file),
        Err(_) => options.create(true).open(path),
    }
}

/// Becomes the owner of a state folder, unless it has one, and removes the drafts that a killed
/// owner left. It waits a while for those who [share](share_folder) the folder.
pub fn own_folder(folder: &Path) -> Result<Option<FileLock>, FileError> {
    let path = folder.join(LOCK_FILE);
    let Some(lock) = take_ownership(&path, OWNER_TIMEOUT).map_err(FileError::at(&path))? else {
        return Ok(None);
    };
    for entry in fs::read_dir(folder).map_err(FileError::at(folder))?.flatten() {
        if entry.file_name().to_string_lossy().starts_with(DRAFT_PREFIX) {
            // A leftover does no harm.
            let _ = fs::remove_file(entry.path());
        }
    }
    Ok(Some(lock))
}

/// Keeps a state folder from getting an owner while the result lives, unless it has one.
///
/// This is for a timer's work, which must not make a command that meets it fail.
pub fn share_folder(folder: &Path) -> Result<Option<FileLock>, FileError> {
    let path = folder.join(LOCK_FILE);
    open(&path)
        .and_then(|file| FileLock::shared(file, Duration::ZERO))
        .map_err(FileError::at(&path))
}

fn take_ownership(path: &Path, timeout: Duration) -> io::Result<Option<FileLock>> {
    let started = Instant::now();
    loop {
        if let Some(lock) = FileLock::exclusive(open(path)?, Duration::ZERO)? {
            return Ok(Some(lock));
        }
        // Only an owner keeps a shared lock out.
        if started.elapsed() >= timeout || FileLock::shared(open(path)?, Duration::ZERO)?.is_none()
        {
            return Ok(None);
        }
        thread::sleep(MAX_RETRY_INTERVAL);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_owner_keeps_out_owners_and_sharers_without_a_wait() {
        let folder = tempfile::tempdir().unwrap();
        let owner = own_folder(folder.path()).unwrap().unwrap();
        assert!(take_ownership(&folder.path().join(LOCK_FILE), Duration::MAX).unwrap().is_none());
        assert!(share_folder(folder.path()).unwrap().is_none());
        drop(owner);
        assert!(share_folder(folder.path()).unwrap().is_some());
    }

    #[test]
    fn an_owner_waits_for_a_sharer_to_leave() {
        let folder = tempfile::tempdir().unwrap();
        let sharer = share_folder(folder.path()).unwrap().unwrap();
        thread::scope(|scope| {
            let owner = scope.spawn(|| own_folder(folder.path()));
            thread::sleep(MAX_RETRY_INTERVAL * 10);
            assert!(!owner.is_finished());
            drop(sharer);
            assert!(owner.join().unwrap().unwrap().is_some());
        });
    }

    #[test]
    fn the_wait_for_a_sharer_is_bounded() {
        let folder = tempfile::tempdir().unwrap();
        let _sharer = share_folder(folder.path()).unwrap().unwrap();
        assert!(
            take_ownership(&folder.path().join(LOCK_FILE), MAX_RETRY_INTERVAL * 3)
                .unwrap()
                .is_none()
        );
    }
}
