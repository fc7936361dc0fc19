//! The commands that work on the database itself: backup, restore, move and create.

use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fs, io};

use authkey_cluster::config::Config;
use authkey_cluster::wire::Revision;
use authkey_io::Waker;
use authkey_io::file::{self, FileError};
use authkey_io::host::{self, SystemClock};

use crate::error::{Error, Result, ensure};
use crate::merge::{add_revocations, merge};
use crate::model::{Contents, Recovery, Stamp};
use crate::setup;
use crate::store::{CLOCK_FILE, Store};

/// What a restore did with the database that was there.
#[derive(Debug, PartialEq)]
pub struct Restored {
    /// The folder in which it is now.
    pub set_aside: Option<PathBuf>,
    /// Whether it could be read, and was the same authority's.
    pub is_merged: bool,
}

/// Writes the whole database to the SQLite file `to`, and gives whether that was not so already. The
/// authority may be running. Only a backup is ever replaced, and only with `replace`.
pub fn backup(config: &Config, to: &Path, replace: bool) -> Result<bool> {
    let folder = &config.authority.state;
    let store = match &config.authority.database {
        Some(url) => Store::postgres(url, folder, Waker::new()?)?,
        None => Store::file(&Store::sqlite_path(folder))?,
    };
    let mut contents = read_whole(store)?;
    // The database's dates are by this clock, which may differ from the wall clock.
    contents.clock = fs::read(folder.join(CLOCK_FILE)).ok();
    if to.exists() {
        let is_live =
            fs::canonicalize(to).ok() == fs::canonicalize(Store::sqlite_path(folder)).ok();
        ensure!(!is_live, "{to:?} is the authority's own database; name another file");
        let old = Store::file(to).and_then(read_whole);
        ensure!(old.is_ok(), "{to:?} exists, and is no backup; name a new file");
        if old.is_ok_and(|old| old.stamp == contents.stamp) {
            return Ok(false);
        }
        ensure!(
            replace,
            "{to:?} exists, and holds another state; name a new file, or pass --replace"
        );
    }
    write_file(contents, to, Some(host::uid()), replace, || Ok(())).map(|()| true)
}

/// Makes the backup at `from` the configured database. Replacing one is an error without `replace`.
/// Gives `None` if the database is that backup, restored and not served since.
pub fn restore(config: &Config, from: &Path, replace: bool) -> Result<Option<Restored>> {
    let _lock = setup::lock_folder(config)?;
    let (folder, backup) = (&config.authority.state, read_whole(Store::file(from)?)?);
    let exists = |name| {
        Error::Invalid(format!(
            "{name} exists; to set it aside and restore all the same, pass --replace"
        ))
    };
    let path = Store::sqlite_path(folder);
    let is_restored = |present: &Contents| {
        present.recovery.as_ref().is_some_and(|recovery| {
            recovery.began.is_none() && recovery.cause == restored_cause(&backup)
        })
    };
    let mut set_aside = None;
    let is_merged;
    if config.authority.database.is_some() {
        let mut store = setup::open(config, Waker::new()?)?;
        if store.load().ok().flatten().is_some_and(|present| is_restored(&present)) {
            return Ok(None);
        }
        if store.has_authority()? && !replace {
            return Err(exists(store.name()));
        }
        // Without `database.key` the tables can still be read, though not whose they are.
        let is_readable = !matches!(store.load(), Err(Error::File(_)));
        store.substitute_keys = (!is_readable).then(|| backup.signing_keys.clone());
        if let Some(replaced) = store.load_whole()? {
            let copy = Store::sqlite_path(set_aside.insert(make_folder(folder, "replaced")?));
            write_file(replaced, &copy, None, true, || Ok(()))?;
        }
        // Other instances may be running, so what is kept is read under the lock.
        store.lock()?;
        let contents;
        (contents, is_merged) =
            restored_contents(config, backup, store.load_whole()?, is_readable)?;
        store.replace(contents)?;
    } else {
        // Closing the old database also leaves it whole without its log, in case the restore is
        // interrupted. It may be too damaged for that.
        let replaced = Store::file(&path).and_then(read_whole).ok();
        if replaced.as_ref().is_some_and(is_restored) {
            return Ok(None);
        }
        if path.exists() && !replace {
            return Err(exists(format!("{path:?}")));
        }
        let contents;
        (contents, is_merged) = restored_contents(config, backup, replaced, true)?;
        write_file(contents, &path, None, true, || {
            set_aside = link_aside(&path, "replaced")?;
            Ok(())
        })?;
    }
    Ok(Some(Restored { set_aside, is_merged }))
}

fn restored_cause(backup: &Contents) -> String {
    let Revision { generation, serial } = backup.stamp.revision;
    format!("the database was restored from a backup of revision {generation}.{serial}")
}

/// Copies the state folder's database to the empty one that is configured, and sets the former aside.
/// Gives the folder in which it is then, or `None` if it has been moved already.
pub fn move_to_postgresql(config: &Config) -> Result<Option<PathBuf>> {
    ensure!(config.authority.database.is_some(), "set `database` under [authority] first");
    let _lock = setup::lock_folder(config)?;
    let path = Store::sqlite_path(&config.authority.state);
    let mut store = setup::open(config, Waker::new()?)?;
    if !path.exists() {
        ensure!(
            store.has_authority()?,
            "there is no {path:?} to move; check `state` under [authority]"
        );
        return Ok(None);
    }
    let contents = read_whole(Store::file(&path)?)?;
    store.lock()?;
    ensure!(
        !store.has_authority()?,
        "{} holds an authority already; name an empty database",
        store.name()
    );
    store.replace(contents)?;
    // Left in place, it would undo later revocations if the setting were ever removed.
    let kept = link_aside(&path, "moved")?.unwrap_or_default();
    fs::remove_file(&path).map_err(FileError::at(&path))?;
    Ok(Some(kept))
}

/// Creates a new authority, although the host shows that there has been another. Gives `false`
/// if the database holds one already.
pub fn create(config: &Config) -> Result<bool> {
    let _lock = setup::lock_folder(config)?;
    let mut store = setup::open(config, Waker::new()?)?;
    let is_new = setup::create(&mut store, config, &SystemClock)?;
    if is_new {
        let _ = fs::remove_file(setup::revision_path(config));
    }
    Ok(is_new)
}

fn read_whole(mut store: Store) -> Result<Contents> {
    let name = store.name();
    store.load_whole()?.ok_or_else(|| {
        Error::Invalid(format!(
            "{name} is not an authority's database; name a file from `authkey authority backup`"
        ))
    })
}

/// Also gives whether `replaced` was the same authority's.
fn restored_contents(
    config: &Config,
    mut backup: Contents,
    replaced: Option<Contents>,
    has_own_keys: bool,
) -> Result<(Contents, bool)> {
    let cause = restored_cause(&backup);
    // An existing clock is kept, because it has run on since the backup.
    let clock_path = config.authority.state.join(CLOCK_FILE);
    if let Some(clock) = backup.clock.take().filter(|_| !clock_path.exists()) {
        file::replace(&clock_path, &clock)?;
    }
    let lost =
        replaced.as_ref().map(|replaced| replaced.stamp.revision).max(setup::last_revision(config));
    let (mut contents, is_merged) = match replaced {
        Some(replaced) if has_own_keys => merge(backup, replaced)?,
        Some(replaced) => (add_revocations(backup, replaced, false), true),
        None => (backup, false),
    };
    let kept = contents.stamp;
    contents.stamp = Stamp {
        revision: kept.next_generation(lost.unwrap_or_default(), SystemTime::now()),
        ..kept
    };
    contents.recovery = Some(Recovery { cause, kept, began: None });
    contents.recovered.clear();
    contents.recovered_revocations.clear();
    Ok((contents, is_merged))
}

/// Makes an SQLite file appear whole at `path`. `before` is called once the file is ready.
fn write_file(
    contents: Contents,
    path: &Path,
    owner: Option<u32>,
    may_replace: bool,
    before: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let draft = file::draft(path, owner).map_err(FileError::at(path))?;
    let mut store = Store::file(draft.path())?;
    store.migrate()?;
    store.replace(contents)?;
    drop(store);
    before()?;
    Ok(file::publish(draft, path, may_replace).map_err(FileError::at(path))?)
}

fn make_folder(parent: &Path, prefix: &str) -> Result<PathBuf> {
    let folder =
        parent.join(format!("{prefix}-{}", humantime::format_rfc3339_millis(SystemTime::now())));
    fs::create_dir(&folder).map_err(FileError::at(&folder))?;
    Ok(folder)
}

/// Gives the database at `path`, if any, a second name in a new folder, and moves its log there.
fn link_aside(path: &Path, prefix: &str) -> Result<Option<PathBuf>> {
    let parent = path.parent().unwrap_or(path);
    let kept = path.exists().then(|| make_folder(parent, prefix)).transpose()?;
    let link = || -> io::Result<()> {
        if let Some(kept) = &kept {
            fs::hard_link(path, Store::sqlite_path(kept))?;
        }
        // SQLite would apply the old database's log to the new one.
        for extension in ["db-wal", "db-shm"] {
            let side_file = path.with_extension(extension);
            match &kept {
                _ if !side_file.exists() => {}
                Some(kept) => {
                    fs::rename(side_file, Store::sqlite_path(kept).with_extension(extension))?
                }
                None => fs::remove_file(side_file)?,
            }
        }
        Ok(())
    };
    link().map_err(FileError::at(path))?;
    Ok(kept)
}
