//! The authority's database, in SQLite or in PostgreSQL. Both have the tables in `store/schema.sql`.

mod audit;
mod database;
mod encryption;
mod instances;
mod postgres;
mod postgres_settings;
mod read;
mod sqlite;
mod version_2;
mod write;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use authkey_io::Waker;
use authkey_proto::{NodeName, rpc};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::audit::{AuditStore, JobRecords, Source, StoredHealth};
use self::database::{Database, MALFORMED, Purpose, Row, Statement, sql, text};
use self::encryption::Encryption;
pub use self::encryption::KEY_FILE;
pub use self::instances::{InstanceReport, Instances, PendingNode};
use self::postgres::Postgres;
use self::postgres_settings::Settings;
use self::sqlite::Sqlite;
use crate::error::{Error, Result};
use crate::keyring::StoredKeys;
use crate::model::{AuditHeads, Change, Contents, Stamp};

/// The steady clock's file, in the state folder.
pub const CLOCK_FILE: &str = "clock";

/// Each script leads to the version that it is listed with, from the one before.
const MIGRATIONS: [(i64, &str); 1] = [(3, include_str!("store/schema.sql"))];
const VERSION: i64 = MIGRATIONS[MIGRATIONS.len() - 1].0;
/// An instance that is further behind than this reads all the tables again.
const CHANGE_RETENTION: Duration = Duration::from_secs(60);
/// Old changes are removed along with every so many new ones.
const CHANGES_PER_CLEANUP: u64 = 16;

pub struct Store {
    database: Box<dyn Database>,
    /// A shared database has this.
    encryption: Option<Encryption>,
    /// The clock's file, which dates a database of version 2.
    clock_path: Option<PathBuf>,
    /// These are read in place of signing keys that can't be decrypted.
    pub substitute_keys: Option<StoredKeys>,
    is_locked: bool,
}

/// What has happened to a shared database since some revision.
pub enum News {
    /// Other instances have made these changes, if any.
    Changes(Vec<Change>, Stamp),
    /// It must be read whole.
    Reload,
    /// It has lost changes, and has had as many others since.
    Diverged,
}

impl Store {
    pub fn sqlite_path(folder: &Path) -> PathBuf {
        folder.join("authority.db")
    }

    /// Opens an SQLite file that exists, and changes nothing in it.
    pub fn file(path: &Path) -> Result<Self> {
        Ok(Self::of_sqlite(Sqlite::open_checked(path)?, path))
    }

    /// The same, for an authority that is to run on it.
    pub fn live_file(path: &Path) -> Result<Self> {
        let database = Sqlite::open_checked(path)?;
        database.use_log()?;
        Ok(Self::of_sqlite(database, path))
    }

    fn of_sqlite(database: Sqlite, path: &Path) -> Self {
        let clock_path = Some(path.with_file_name(CLOCK_FILE));
        Self {
            database: Box::new(database),
            encryption: None,
            clock_path,
            substitute_keys: None,
            is_locked: false,
        }
    }

    /// `folder` has its secrets, and `waker` is woken when it may have news.
    pub fn postgres(url: &str, folder: &Path, waker: Waker) -> Result<Self> {
        let database = Box::new(Postgres::new(Settings::new(url, folder)?, waker)?);
        Ok(Self {
            database,
            encryption: Some(Encryption::new(folder)),
            clock_path: None,
            substitute_keys: None,
            is_locked: false,
        })
    }

    pub fn is_shared(&self) -> bool {
        self.encryption.is_some()
    }

    pub fn name(&self) -> String {
        self.database.name()
    }

    /// Makes the tables, or brings them to this release's version.
    pub fn migrate(&mut self) -> Result<()> {
        if self.checked_version()? == Some(VERSION) {
            return Ok(());
        }
        self.database.begin(Purpose::Migrate)?;
        let outcome = self.run_migrations().and_then(|()| self.database.commit());
        outcome.inspect_err(|_| self.database.roll_back())
    }

    fn run_migrations(&mut self) -> Result<()> {
        let from = self.checked_version()?;
        let old = if from == Some(2) { self.read_version_2()? } else { None };
        for (version, script) in MIGRATIONS.into_iter().filter(|(version, _)| from < Some(*version))
        {
            self.database.migrate(script, version)?;
        }
        if from == Some(2) {
            self.database.execute(&[sql!("DROP TABLE records")])?;
        }
        old.map_or(Ok(()), |contents| self.write_contents(contents))
    }

    fn checked_version(&mut self) -> Result<Option<i64>> {
        match self.database.version()? {
            Some(version) if !(2..=VERSION).contains(&version) => {
                Err(Error::Version(self.name(), version))
            }
            version => Ok(version),
        }
    }

    fn read_version_2(&mut self) -> Result<Option<Contents>> {
        let clock = self.clock_path.as_ref().and_then(|path| fs::read(path).ok());
        version_2::read(&mut *self.database, clock)
    }

    /// Whether it holds an authority. Its version must be this release's.
    pub fn has_authority(&mut self) -> Result<bool> {
        Ok(!self
            .database
            .query(&sql!("SELECT id FROM cluster WHERE signing_keys IS NOT NULL"))?
            .is_empty())
    }

    /// What a running authority keeps in memory, or `None` if the database holds no authority.
    pub fn load(&mut self) -> Result<Option<Contents>> {
        self.in_snapshot(Self::read_contents)
    }

    /// The same with the audit heads, for a copy.
    pub fn load_whole(&mut self) -> Result<Option<Contents>> {
        self.in_snapshot(|store| {
            let mut contents = store.read_contents()?;
            if let Some(contents) = &mut contents
                && store.database.version()? == Some(VERSION)
            {
                contents.audit_heads = read::all_audit_heads(&mut *store.database)?;
            }
            Ok(contents)
        })
    }

    fn in_snapshot<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.is_locked {
            return read(self);
        }
        self.database.begin(Purpose::Read)?;
        let outcome = read(self);
        self.database.roll_back();
        outcome
    }

    fn read_contents(&mut self) -> Result<Option<Contents>> {
        match self.checked_version()? {
            None => return Ok(None),
            Some(2) => return self.read_version_2(),
            Some(_) => {}
        }
        let query = sql!("SELECT signing_keys, clock FROM cluster");
        let mut row = self.database.query(&query)?.pop().ok_or(MALFORMED)?;
        let Some(keys) = row.optional(Row::bytes)? else { return Ok(None) };
        let keys = match self.substitute_keys.clone() {
            Some(keys) => keys,
            None => self.decode("signing_keys", keys)?,
        };
        let mut contents = Contents::new(read::stamp(&mut *self.database)?, keys);
        contents.clock = row.optional(Row::bytes)?;
        read::tables(&mut *self.database, &mut contents)?;
        Ok(Some(contents))
    }

    /// Keeps other instances from writing until the next commit or [`unlock`](Self::unlock).
    pub fn lock(&mut self) -> Result<()> {
        if !self.is_locked {
            self.database.begin(Purpose::Write)?;
            self.is_locked = true;
        }
        Ok(())
    }

    pub fn is_locked(&self) -> bool {
        self.is_locked
    }

    pub fn unlock(&mut self) {
        if std::mem::take(&mut self.is_locked) {
            self.database.roll_back();
        }
    }

    /// Makes all of `changes` or none, and unlocks. They are durable when this returns.
    pub fn commit(&mut self, changes: &[Change], stamp: Stamp) -> Result<()> {
        self.write_and_unlock(|store| {
            let mut statements = store.statements(changes, stamp)?;
            if store.is_shared() {
                let (serial, encrypted) =
                    (stamp.revision.serial, store.encode("changes", &changes)?);
                let insert =
                    "INSERT INTO changes VALUES ($1, $2, (SELECT changed FROM cluster), $3)";
                statements.insert(0, sql!(insert, serial, stamp.time, encrypted));
                if serial.is_multiple_of(CHANGES_PER_CLEANUP) {
                    statements.push(sql!(
                        "DELETE FROM changes WHERE changed < $1",
                        stamp.time - CHANGE_RETENTION
                    ));
                }
            }
            store.database.execute(&statements)
        })
    }

    /// Replaces all that the database holds, and unlocks.
    pub fn replace(&mut self, contents: Contents) -> Result<()> {
        self.write_and_unlock(|store| store.write_contents(contents))
    }

    fn write_and_unlock(&mut self, write: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        self.lock()?;
        self.is_locked = false;
        let outcome = write(self).and_then(|()| self.database.commit());
        outcome.inspect_err(|_| self.database.roll_back())
    }

    fn write_contents(&mut self, mut contents: Contents) -> Result<()> {
        if let Some(encryption) = &self.encryption {
            encryption.create_key()?;
        }
        let (stamp, heads) = (contents.stamp, std::mem::take(&mut contents.audit_heads));
        let mut statements = Vec::from(write::CLEAR.map(|delete| sql!(delete)));
        statements.push(sql!("UPDATE cluster SET clock = $1", contents.clock.take()));
        statements.extend(self.statements(&contents.into_changes(), stamp)?);
        statements.extend(heads.iter().map(|(node, heads)| write::audit_heads(node, heads)));
        self.database.execute(&statements)
    }

    fn statements(&mut self, changes: &[Change], stamp: Stamp) -> Result<Vec<Statement>> {
        let mut statements = vec![write::stamp(stamp)];
        for change in changes {
            if let Change::SigningKeys(keys) = change {
                statements.push(sql!(
                    "UPDATE cluster SET signing_keys = $1",
                    self.encode("signing_keys", keys)?
                ));
            }
            write::change(&mut statements, change)?;
        }
        Ok(statements)
    }

    pub fn news_since(&mut self, known: Stamp) -> Result<News> {
        let stamp = read::stamp(&mut *self.database)?;
        let (first, last) = (known.revision.serial, stamp.revision.serial);
        if stamp.revision.generation != known.revision.generation || last < first {
            return Ok(News::Reload);
        }
        let mut changes = Vec::new();
        let mut first_changed = (first == last).then_some(stamp.time);
        if first < last {
            let query = "SELECT previously_changed, changes FROM changes WHERE serial > $1 AND serial <= $2 ORDER BY serial";
            let rows = self.database.query(&sql!(query, first, last))?;
            if rows.len() as u64 != last - first {
                return Ok(News::Reload);
            }
            for mut row in rows {
                first_changed.get_or_insert(row.time()?);
                changes.extend(self.decode::<Vec<Change>>("changes", row.bytes()?)?);
            }
        }
        Ok(if first_changed == Some(known.time) {
            News::Changes(changes, stamp)
        } else {
            News::Diverged
        })
    }

    pub fn audit_heads(&mut self, node: &NodeName) -> Result<AuditHeads> {
        let query = sql!("SELECT heads FROM audit_heads WHERE node = $1", text(node));
        self.database.query(&query)?.pop().map_or(Ok(AuditHeads::default()), |mut row| row.json())
    }

    /// This needs no lock, since nothing else depends on the heads.
    pub fn set_audit_heads(&mut self, node: &NodeName, heads: &AuditHeads) -> Result<()> {
        self.database.execute(&[write::audit_heads(node, heads)])
    }

    pub fn publish_report(
        &mut self,
        instances: &mut Instances,
        report: InstanceReport,
        now: SystemTime,
    ) -> Result<()> {
        instances.publish(&mut *self.database, report, now)
    }

    /// Gives the latest time that another instance has published, with its age, if another is alive.
    pub fn read_reports(
        &mut self,
        instances: &mut Instances,
    ) -> Result<Option<(SystemTime, Duration)>> {
        instances.read(&mut *self.database)
    }

    /// Sets disk space aside for revocations, unless that has been done.
    pub fn keep_reserve(&mut self) -> Result<()> {
        self.database.keep_reserve()
    }

    /// Frees that space after a failure, and gives whether it did.
    pub fn release_reserve(&mut self) -> bool {
        self.database.release_reserve()
    }

    fn encode(&mut self, column: &str, value: &impl Serialize) -> Result<Vec<u8>> {
        match &mut self.encryption {
            Some(encryption) => encryption.encrypt(column, rpc::encode(value)),
            None => Ok(rpc::encode(value)),
        }
    }

    fn decode<T: DeserializeOwned>(&mut self, column: &str, bytes: Vec<u8>) -> Result<T> {
        let bytes = match &mut self.encryption {
            Some(encryption) => encryption.decrypt(column, bytes)?,
            None => bytes.into(),
        };
        Ok(rpc::decode(&bytes).ok_or(MALFORMED)?)
    }
}
