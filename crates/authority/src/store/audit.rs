//! The cluster's audit records and its nodes' health, in the tables of `audit/schema.sql`.
//!
//! No decision rests on them. So they have connections of their own, and with SQLite a file of their
//! own, and their failure stops no job.

mod health;
mod query;
mod rows;

use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{SystemTime, UNIX_EPOCH};

use authkey_audit::{Batch, Position};
use authkey_cluster::config::AuthorityConfig;
use authkey_io::{Waker, file, lock};

pub use self::health::StoredHealth;
pub use self::query::JobRecords;
pub use self::rows::Source;
use self::rows::{ROW_OVERHEAD, ROW_PERIOD, encode};
use super::database::{Database, MALFORMED, Purpose, Row, sql, text};
use super::postgres::Postgres;
use super::postgres_settings::Settings;
use super::sqlite::Sqlite;
use crate::error::{Error, Result, ensure};

const VERSION: i64 = 1;
/// This keeps other instances from changing the records until the transaction ends.
const LOCK: &str = "UPDATE audit_store SET bytes = bytes";
/// The file takes neither a disk's last twentieth nor its last gibibyte, whichever is less.
const SPARE_FRACTION: u64 = 20;
const MAX_SPARE: u64 = 1 << 30;

type Connection = Mutex<Option<Box<dyn Database>>>;

pub struct AuditStore {
    config: AuthorityConfig,
    begins: SystemTime,
    writer: Connection,
    reader: Connection,
}

impl AuditStore {
    /// This opens nothing yet. If there are no tables, they will be known to lack the records before
    /// the time at which the store `begins`.
    pub fn new(config: &AuthorityConfig, begins: SystemTime) -> Self {
        Self { config: config.clone(), begins, writer: Mutex::default(), reader: Mutex::default() }
    }

    fn path(&self) -> PathBuf {
        self.config.state.join("cluster-audit.db")
    }

    fn open(&self) -> Result<Box<dyn Database>> {
        let mut database: Box<dyn Database> = match &self.config.database {
            Some(url) => {
                Box::new(Postgres::new(Settings::new(url, &self.config.state)?, Waker::new()?)?)
            }
            None => {
                if !self.path().exists() {
                    file::replace(&self.path(), &[])?;
                }
                let mut database = Sqlite::open(&self.path())?;
                database.use_log()?;
                database.run_script("PRAGMA secure_delete = OFF; PRAGMA cache_size = -16384")?;
                Box::new(database)
            }
        };
        let version = sql!("SELECT version FROM audit_store");
        if database.query(&version).is_err() {
            database.begin(Purpose::Migrate)?;
            database.run_script(include_str!("audit/schema.sql"))?;
            let insert = "INSERT INTO audit_store VALUES (1, $1, 0, $2) ON CONFLICT DO NOTHING";
            database.execute(&[sql!(insert, VERSION, self.begins)])?;
            database.commit()?;
        }
        match database.query(&version)?.pop().ok_or(MALFORMED)?.integer()? {
            VERSION => Ok(database),
            other => Err(Error::Version("the cluster's audit".into(), other)),
        }
    }

    /// A failure closes the connection, which rolls back its transaction.
    fn with<T>(
        &self,
        connection: &Connection,
        work: impl FnOnce(&mut dyn Database) -> Result<T>,
    ) -> Result<T> {
        let mut connection = lock(connection);
        let attempt = || {
            let mut database = connection.take().map_or_else(|| self.open(), Ok)?;
            let outcome = work(&mut *database)?;
            *connection = Some(database);
            Ok(outcome)
        };
        attempt().map_err(|error| {
            let why = match error {
                Error::Sqlite(why) => format!(
                    "{why}; check the disk of {:?}, or stop the authority and move that file away",
                    self.path()
                ),
                other => other.to_string(),
            };
            Error::Invalid(format!("the cluster's audit is out of order: {why}"))
        })
    }

    /// Stores `batch` if it follows what is stored, and gives the position that is stored then. It is
    /// left for later unless `admit` accepts its size in bytes.
    pub fn add(
        &self,
        source: Source<'_>,
        batch: &Batch,
        now: SystemTime,
        admit: impl FnOnce(u64) -> bool,
    ) -> Result<Option<Position>> {
        let (statements, bytes, last) = encode(source, batch, now);
        let (is_node, name) = source.key();
        self.with(&self.writer, |database| {
            if bytes > 0 {
                self.check_room()?;
            }
            database.begin(Purpose::Audit)?;
            database.execute(&[sql!(LOCK)])?;
            let query = "SELECT chain, seq FROM audit_sources WHERE is_node = $1 AND name = $2";
            let row = database.query(&sql!(query, is_node, text(name)))?.pop();
            let mut stored = row.map_or(Ok(None), position)?;
            if stored != batch.after {
                database.roll_back();
                return Ok(stored);
            }
            let is_admitted = admit(bytes);
            if is_admitted {
                database.execute(&statements)?;
                stored = last.or(stored);
            }
            database.execute(&[sql!(
                "INSERT INTO audit_sources VALUES ($1, $2, $3, $4, $5)
                 ON CONFLICT (is_node, name) DO UPDATE SET chain = $3, seq = $4, has_more = $5",
                is_node,
                text(name),
                stored.as_ref().map(|stored| text(&stored.chain)),
                stored.as_ref().map(|stored| stored.seq),
                batch.has_more || !is_admitted
            )])?;
            database.commit()?;
            Ok(stored)
        })
    }

    /// Jobs can't start once the authority's disk is full, so the records wait on their nodes instead.
    fn check_room(&self) -> Result<()> {
        if self.config.database.is_none() {
            let disk = rustix::fs::statvfs(&self.config.state).map_err(std::io::Error::from)?;
            let spare = MAX_SPARE.min(disk.f_blocks * disk.f_frsize / SPARE_FRACTION);
            ensure!(
                disk.f_bavail * disk.f_frsize >= spare,
                "the disk of {:?} is nearly full; make room there",
                self.path()
            );
        }
        Ok(())
    }

    /// Removes some of the records that are too old or take too much space, and gives whether it did.
    pub fn prune(&self, now: SystemTime) -> Result<bool> {
        let oldest_kept = now.checked_sub(self.config.audit_retention.0).unwrap_or(UNIX_EPOCH);
        let max_bytes = u64::from(self.config.audit_size_mib.0) << 20;
        self.with(&self.writer, |database| {
            database.begin(Purpose::Audit)?;
            database.execute(&[sql!(LOCK)])?;
            let mut total = database.query(&sql!("SELECT bytes FROM audit_store"))?;
            let mut bytes: u64 = total.pop().ok_or(MALFORMED)?.integer()?;
            let oldest = "SELECT time, id, CAST(length(records) AS BIGINT) FROM audit_records
                ORDER BY time, id LIMIT 1024";
            let mut last = None;
            for mut row in database.query(&sql!(oldest))? {
                let (time, id) = (row.time()?, row.integer::<i64>()?);
                if oldest_kept <= time && bytes <= max_bytes {
                    break;
                }
                bytes = bytes.saturating_sub(row.integer::<u64>()? + ROW_OVERHEAD);
                last = Some((time, id));
            }
            let Some((time, id)) = last else {
                database.roll_back();
                return self.check_room().map(|()| false);
            };
            let update = "UPDATE audit_store SET bytes = $1,
                complete_since = CASE WHEN complete_since < $2 THEN $2 ELSE complete_since END";
            database.execute(&[
                sql!("DELETE FROM audit_records WHERE (time, id) <= ($1, $2)", time, id),
                sql!(update, bytes, time + ROW_PERIOD),
            ])?;
            database.commit()?;
            Ok(true)
        })
    }
}

fn position(mut row: Row) -> Result<Option<Position>> {
    let chain = row.optional(Row::parse)?;
    Ok(chain.zip(row.optional(Row::integer)?).map(|(chain, seq)| Position { chain, seq }))
}
