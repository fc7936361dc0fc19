//! Opens the configured database, and creates an authority only where there has been none.

use std::fs;
use std::path::PathBuf;

use authkey_cluster::config::Config;
use authkey_cluster::pem;
use authkey_cluster::wire::Revision;
use authkey_io::Waker;
use authkey_io::file::{self, Access};
use authkey_io::file_lock::{self, FileLock};
use authkey_proto::{Clock, Format};

use crate::error::{Error, Result, ensure};
use crate::keyring::StoredKeys;
use crate::model::{Contents, Stamp};
use crate::store::{KEY_FILE, Store};

const REVISION: Format = Format { name: "revision", tag: *b"AKRV", version: 1, max_len: 64 };

/// Takes the state folder, which one instance or command has at a time.
pub fn lock_folder(config: &Config) -> Result<FileLock> {
    let folder = &config.authority.state;
    file::create_folder(folder, Access::PrivateOrRoot)?;
    file_lock::own_folder(folder)?.ok_or_else(|| Error::Running(folder.clone()))
}

/// Opens the configured database at this release's version. It may hold no authority.
pub fn open(config: &Config, waker: Waker) -> Result<Store> {
    let folder = &config.authority.state;
    let mut store = match &config.authority.database {
        Some(url) => Store::postgres(url, folder, waker)?,
        None => {
            let path = Store::sqlite_path(folder);
            // SQLite would create a file that everyone can read. Its other files get this one's mode.
            if !path.exists() {
                file::replace(&path, &[])?;
            }
            Store::live_file(&path)?
        }
    };
    store.migrate()?;
    Ok(store)
}

pub fn open_or_create(config: &Config, clock: &dyn Clock, waker: Waker) -> Result<Store> {
    let sqlite = Store::sqlite_path(&config.authority.state);
    if config.authority.database.is_none() && !sqlite.exists() {
        refuse_after_another(config, &format!("{sqlite:?} is missing"))?;
    }
    let mut store = open(config, waker)?;
    if !store.has_authority()? {
        ensure!(
            !store.is_shared() || !sqlite.exists(),
            "`database` under [authority] names an empty database, and this host's authority is in \
             {sqlite:?}; run `authkey authority move`"
        );
        refuse_after_another(config, &format!("{} holds no authority", store.name()))?;
        create(&mut store, config, clock)?;
    }
    Ok(store)
}

/// Gives `store` a new authority unless it has one, and says whether it did.
pub fn create(store: &mut Store, config: &Config, clock: &dyn Clock) -> Result<bool> {
    let wall = clock.wall();
    let keys = StoredKeys::generate(config.authority.tpm.as_deref(), wall)?;
    store.lock()?;
    if store.has_authority()? {
        store.unlock();
        return Ok(false);
    }
    store
        .replace(Contents::new(Stamp { revision: Revision::default(), time: wall, wall }, keys))?;
    Ok(true)
}

fn refuse_after_another(config: &Config, fault: &str) -> Result<()> {
    let Some(trace) = trace_of_an_authority(config) else { return Ok(()) };
    Err(Error::Invalid(format!(
        "{fault}, but {trace:?} shows that there has been an authority. Check that its disk is \
         mounted and `database` under [authority] is right, or run `authkey authority restore`. To \
         start a new one, which no node will trust, run `authkey authority create --abandon-previous`"
    )))
}

/// These are on up to three disks, so that one is left when another is not mounted.
fn trace_of_an_authority(config: &Config) -> Option<PathBuf> {
    let authority = &config.authority;
    let mut files = vec![
        authority.admin_identity(),
        revision_path(config),
        authority.state.join(KEY_FILE),
        config.slurm.identity.clone(),
    ];
    let trail = fs::read_dir(&authority.audit).into_iter().flatten().flatten();
    files.extend(
        trail
            .map(|entry| entry.path())
            .filter(|path| path.extension().is_some_and(|end| end == "jsonl")),
    );
    files
        .extend(pem::read_roots(&config.cluster.root).is_ok().then(|| config.cluster.root.clone()));
    files.into_iter().find(|path| path.metadata().is_ok_and(|file| file.len() > 0))
}

pub fn revision_path(config: &Config) -> PathBuf {
    config.authority.state.join("revision")
}

/// The latest revision that this host has seen, which shows if the database has gone back.
pub fn last_revision(config: &Config) -> Option<Revision> {
    REVISION.decode(&file::read(&revision_path(config), Access::Any, REVISION.max_len).ok()?).ok()
}

pub fn store_revision(config: &Config, revision: Revision) -> Result<()> {
    Ok(file::replace(&revision_path(config), &REVISION.encode(&revision)?)?)
}
