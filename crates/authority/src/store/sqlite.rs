//! The database as a file, which one instance has to itself. A backup is such a file too.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use authkey_io::file::{self, FileError};
use rusqlite::types::{Null, ToSql, ToSqlOutput, ValueRef};
use rusqlite::{Connection, OpenFlags, params_from_iter};

use super::database::{Database, MALFORMED, Purpose, Row, Statement, Value};
use crate::error::{Result, ensure};

const BUSY_TIMEOUT: Duration = Duration::from_secs(5);
/// `AKDB` in ASCII.
const APPLICATION_ID: i64 = 0x414b_4442;
/// This is room for some tens of revocations.
const RESERVE_LEN: usize = 1 << 20;
const MAX_PREPARED_STATEMENTS: usize = 64;

pub struct Sqlite {
    connection: Connection,
    path: PathBuf,
}

impl Sqlite {
    /// Opens a file that exists, and changes nothing in it.
    pub fn open(path: &Path) -> Result<Self> {
        let connection = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE)
            .map_err(|error| FileError::new(path, error))?;
        connection.busy_timeout(BUSY_TIMEOUT)?;
        connection.set_prepared_statement_cache_capacity(MAX_PREPARED_STATEMENTS);
        let database = Self { connection, path: path.into() };
        let is_ours = |id| id == APPLICATION_ID || database.pragma("schema_version") == Ok(0);
        ensure!(
            database.pragma("application_id").is_ok_and(is_ours),
            "{path:?} is not an authority's database; name a file from `authkey authority backup`"
        );
        let connection = &database.connection;
        connection.execute_batch(
            "PRAGMA foreign_keys = ON; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON",
        )?;
        Ok(database)
    }

    /// The same, and it reads the whole file for damage.
    pub fn open_checked(path: &Path) -> Result<Self> {
        let database = Self::open(path)?;
        let verdict: String =
            database.connection.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
        ensure!(verdict == "ok", "{path:?} is damaged ({verdict}); restore a backup that is whole");
        Ok(database)
    }

    /// With a write-ahead log, a backup can read while the authority writes.
    pub fn use_log(&self) -> Result<()> {
        Ok(self.connection.execute_batch("PRAGMA journal_mode = WAL")?)
    }

    fn pragma(&self, name: &str) -> rusqlite::Result<i64> {
        self.connection.pragma_query_value(None, name, |row| row.get(0))
    }

    fn reserve_path(&self) -> PathBuf {
        self.path.with_file_name("reserve")
    }
}

impl Database for Sqlite {
    fn name(&self) -> String {
        format!("{:?}", self.path)
    }

    fn version(&mut self) -> Result<Option<i64>> {
        Ok((self.pragma("schema_version")? != 0).then_some(self.pragma("user_version")?))
    }

    fn begin(&mut self, purpose: Purpose) -> Result<()> {
        let begin = if purpose == Purpose::Read { "BEGIN" } else { "BEGIN IMMEDIATE" };
        Ok(self.connection.execute_batch(begin)?)
    }

    fn commit(&mut self) -> Result<()> {
        Ok(self.connection.execute_batch("COMMIT")?)
    }

    fn roll_back(&mut self) {
        // After some errors SQLite has rolled back by itself, and this fails.
        let _ = self.connection.execute_batch("ROLLBACK");
    }

    fn migrate(&mut self, script: &str, version: i64) -> Result<()> {
        self.run_script(script)?;
        Ok(self.connection.pragma_update(None, "user_version", version)?)
    }

    fn run_script(&mut self, script: &str) -> Result<()> {
        self.connection.pragma_update(None, "application_id", APPLICATION_ID)?;
        Ok(self.connection.execute_batch(script)?)
    }

    fn execute(&mut self, statements: &[Statement]) -> Result<()> {
        for Statement(sql, values) in statements {
            self.connection.prepare_cached(sql)?.execute(params_from_iter(values))?;
        }
        Ok(())
    }

    fn query(&mut self, Statement(sql, values): &Statement) -> Result<Vec<Row>> {
        let mut statement = self.connection.prepare_cached(sql)?;
        let columns = statement.column_count();
        let mut rows = statement.query(params_from_iter(values))?;
        let mut all = Vec::new();
        while let Some(row) = rows.next()? {
            let values = (0..columns).map(|column| read_value(row.get_ref(column)?));
            all.push(Row::new(values.collect::<Result<_>>()?));
        }
        Ok(all)
    }

    fn keep_reserve(&mut self) -> Result<()> {
        let path = self.reserve_path();
        if !path.exists() {
            // A file system that compresses would set no space aside for zeros.
            let mut bytes = vec![0; RESERVE_LEN];
            aws_lc_rs::rand::fill(&mut bytes).map_err(authkey_trust::Error::from)?;
            file::replace(&path, &bytes)?;
        }
        Ok(())
    }

    fn release_reserve(&mut self) -> bool {
        fs::remove_file(self.reserve_path()).is_ok()
    }
}

fn read_value(value: ValueRef<'_>) -> Result<Value> {
    Ok(match value {
        ValueRef::Null => Value::Null,
        ValueRef::Integer(value) => Value::Integer(value),
        ValueRef::Text(text) => Value::Text(String::from_utf8(text.into()).map_err(|_| MALFORMED)?),
        ValueRef::Blob(bytes) => Value::Bytes(bytes.into()),
        ValueRef::Real(_) => return Err(MALFORMED.into()),
    })
}

impl ToSql for Value {
    fn to_sql(&self) -> rusqlite::Result<ToSqlOutput<'_>> {
        match self {
            Self::Null => Null.to_sql(),
            Self::Bool(value) => value.to_sql(),
            Self::Integer(value) => value.to_sql(),
            Self::Text(text) => text.to_sql(),
            Self::Bytes(bytes) => bytes.to_sql(),
        }
    }
}
