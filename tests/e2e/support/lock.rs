//! Locks that hold between tests, whether those are threads of one process or processes of their own.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use authkey_io::file_lock::FileLock;

/// A test may have to wait for all the others that want the lock.
const LOCK_TIMEOUT: Duration = Duration::from_secs(20 * 60);

/// Locks `folder` itself. That writes nothing, so it also works in a read-only checkout.
#[track_caller]
pub fn lock_folder(folder: impl AsRef<Path>) -> FileLock {
    let folder = folder.as_ref();
    let lock = FileLock::exclusive(File::open(folder).unwrap(), LOCK_TIMEOUT).unwrap();
    lock.unwrap_or_else(|| panic!("another test never released its lock on {folder:?}"))
}
