//! Lets a file that hosts share be replaced on a full disk, by keeping a spare file beside it.
//!
//! The caller holds a lock that keeps writers out, as for [`file::replace_shared`].

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::file::{self, Access, FileError};
use crate::host;

/// The spare is kept at least this much longer than the file. It grows to twice this.
const MIN_MARGIN: u64 = 16 << 10;
const BLOCK_LEN: usize = 4096;

fn spare_of(path: &Path) -> PathBuf {
    path.with_extension("spare")
}

/// Makes sure that the spare of `path` has room for somewhat more than `len` bytes.
pub fn reserve(path: &Path, len: usize) -> Result<(), FileError> {
    let (spare, len) = (spare_of(path), len as u64);
    if fs::metadata(&spare).is_ok_and(|spare| spare.len() >= len + MIN_MARGIN && spare.nlink() == 1)
    {
        return Ok(());
    }
    // A backup may have linked it, and must not be written to.
    if fs::metadata(&spare).is_ok_and(|spare| spare.nlink() > 1) {
        fs::remove_file(&spare).map_err(FileError::at(&spare))?;
    }
    let mut file =
        file::open(&spare, OpenOptions::new().append(true).create(true), Access::Private)?;
    let mut grow = || {
        // NFS before 4.2 can't allocate without writing, and ZFS gives no room to zeros.
        for _ in (file.metadata()?.len()..len + 2 * MIN_MARGIN).step_by(BLOCK_LEN) {
            file.write_all(&host::random::<BLOCK_LEN>()?)?;
        }
        file.sync_all()
    };
    grow().map_err(FileError::at(&spare))
}

/// As [`file::replace_shared`], but on a full disk it writes over the spare.
///
/// The replaced file then becomes the spare, since room that is freed may be taken at once, or may
/// not be this user's to have. So a reader that is slower than two such changes can see a mixture,
/// and must read again if the contents are damaged.
pub fn replace(path: &Path, contents: &[u8]) -> Result<(), FileError> {
    let full = match file::replace_shared(path, contents) {
        Err(error) if error.is_disk_full() => error,
        Err(error) => return Err(error),
        Ok(()) => {
            // The change is made, whether or not there is room for the next.
            let _ = reserve(path, contents.len());
            return Ok(());
        }
    };
    // Taking the spare by renaming it keeps out a host that the lock did not.
    let draft = file::shared_draft(path);
    if fs::rename(spare_of(path), &draft).is_err() {
        return Err(full);
    }
    if overwrite(&draft, contents).is_err() {
        // A file system that copies on write can use the spare's room only once that is freed.
        let _ = fs::remove_file(&draft);
        return file::replace_shared(path, contents);
    }
    // The spare's own name is not linked, because a crash would leave it naming the file in use.
    let old = path.with_extension("old");
    let _ = fs::remove_file(&old);
    let is_kept = fs::hard_link(path, &old).is_ok();
    // The replaced file may be written over only once a crash can't bring it back.
    fs::rename(&draft, path)
        .and_then(|()| file::sync_folder_of(path))
        .map_err(FileError::at(path))?;
    if !is_kept || fs::rename(&old, spare_of(path)).is_err() {
        let _ = reserve(path, contents.len());
    }
    Ok(())
}

fn overwrite(path: &Path, contents: &[u8]) -> io::Result<()> {
    let mut file = file::open(path, OpenOptions::new().write(true), Access::Private)?;
    if file.metadata()?.nlink() > 1 {
        return Err(io::ErrorKind::TooManyLinks.into());
    }
    file.write_all(contents)?;
    file.set_len(contents.len() as u64)?;
    file.sync_all()
}
