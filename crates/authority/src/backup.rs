//! Backs up and restores the database.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{fs, io};

use authkey_io::file::{self, Access, FileError};
use authkey_io::file_lock;
use rusqlite::OptionalExtension;
use rusqlite::backup::Backup;

use crate::error::{Error, Result, ensure};
use crate::sqlite::{self, SqliteStore};
use crate::store::CLOCK_FILE;

const BUSY_BACKOFF: Duration = Duration::from_millis(50);

/// Writes all the state in `folder` to the new file `to`. The authority may be running.
pub fn backup(folder: &Path, to: &Path) -> Result<()> {
    ensure!(!to.exists(), "{to:?} exists; name a new file");
    let draft = file::draft(to, Some(authkey_io::host::uid())).map_err(FileError::at(to))?;
    copy(&SqliteStore::path(folder), draft.path())?;
    // The database's dates are by this clock, which may differ from the wall clock.
    if let Ok(clock) = fs::read(folder.join(CLOCK_FILE)) {
        let insert = "INSERT OR REPLACE INTO records VALUES ('clock', '', ?)";
        sqlite::connect(draft.path())?.execute(insert, [clock])?;
    }
    Ok(file::publish(draft, to, false).map_err(FileError::at(to))?)
}

/// Makes the backup at `from` the state in `folder`. Existing state is an error unless
/// `replace` is set, and is then kept in the folder that this returns.
pub fn restore(folder: &Path, from: &Path, replace: bool) -> Result<Option<PathBuf>> {
    file::create_folder(folder, Access::PrivateOrRoot)?;
    let _lock = file_lock::own_folder(folder)?.ok_or_else(|| Error::Running(folder.into()))?;
    let path = SqliteStore::path(folder);
    ensure!(
        replace || !path.exists(),
        "{path:?} exists; to set it aside and restore all the same, pass --replace"
    );
    let draft = file::draft(&path, None).map_err(FileError::at(&path))?;
    copy(from, draft.path())?;
    restore_clock(draft.path(), &folder.join(CLOCK_FILE))?;
    // A checkpoint leaves the old database whole without its log, in case the restore is
    // interrupted. The database may be too damaged for one.
    let _ = sqlite::connect(&path).map(|old| old.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)"));
    let kept = set_aside(&path).map_err(FileError::at(&path))?;
    file::publish(draft, &path, true).map_err(FileError::at(&path))?;
    Ok(kept)
}

/// An existing clock is kept, because it has run on since the backup.
fn restore_clock(database: &Path, to: &Path) -> Result<()> {
    let take = "DELETE FROM records WHERE shelf = 'clock' RETURNING record";
    let clock = sqlite::connect(database)?.query_row(take, [], |row| row.get::<_, Vec<u8>>(0));
    if let Some(clock) = clock.optional()?.filter(|_| !to.exists()) {
        file::replace(to, &clock)?;
    }
    Ok(())
}

fn copy(from: &Path, to: &Path) -> Result<()> {
    let source = sqlite::connect(from)?;
    let mut copy = sqlite::connect(to)?;
    sqlite::check(&source, from)?;
    // The copy is made in one step, because every write between two steps would restart it.
    Backup::new(&source, &mut copy)?.run_to_completion(i32::MAX, BUSY_BACKOFF, None)?;
    Ok(copy.execute_batch("PRAGMA journal_mode = DELETE")?)
}

/// The database itself stays until it is replaced, because an authority without one starts afresh.
fn set_aside(path: &Path) -> io::Result<Option<PathBuf>> {
    let time = humantime::format_rfc3339_millis(SystemTime::now());
    let kept = path.exists().then(|| path.with_file_name(format!("replaced-{time}")));
    if let Some(kept) = &kept {
        fs::create_dir(kept)?;
        fs::hard_link(path, SqliteStore::path(kept))?;
    }
    // SQLite would apply the old database's log to the new one.
    for extension in ["db-wal", "db-shm"] {
        let side_file = path.with_extension(extension);
        match &kept {
            _ if !side_file.exists() => {}
            Some(kept) => fs::rename(side_file, SqliteStore::path(kept).with_extension(extension))?,
            None => fs::remove_file(side_file)?,
        }
    }
    Ok(kept)
}
