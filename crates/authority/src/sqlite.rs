//! The store in SQLite. All records are in one SQL table, whose column `shelf` names their own table.

use std::fs::OpenOptions;
use std::path::{Path, PathBuf};
use std::time::Duration;

use authkey_io::file::{self, Access, FileError};
use rusqlite::{Connection, OpenFlags, OptionalExtension, params};

use crate::error::{Error, Result, ensure};
use crate::store::{Batch, Store};

const BUSY_TIMEOUT: Duration = Duration::from_secs(5);
/// `AKDB` in ASCII.
const APPLICATION_ID: u32 = 0x414b_4442;

/// The version also covers the encoding of every record.
const VERSION: u32 = 2;
const SCHEMA: &str = "CREATE TABLE records (
    shelf TEXT NOT NULL, name TEXT NOT NULL, record BLOB NOT NULL, PRIMARY KEY (shelf, name)
) WITHOUT ROWID";

pub struct SqliteStore(Connection);

impl SqliteStore {
    pub fn path(folder: &Path) -> PathBuf {
        folder.join("authority.db")
    }

    /// Opens the database in `folder`, whose lock the caller holds.
    pub fn open(folder: &Path) -> Result<Self> {
        let path = Self::path(folder);
        // SQLite would create a file that everyone can read. Its other files get this one's mode.
        if !path.exists() {
            file::open(&path, OpenOptions::new().write(true).create_new(true), Access::Any)?;
        }
        let connection = connect(&path)?;
        connection.execute_batch(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON",
        )?;
        if pragma(&connection, "schema_version")? == 0 {
            connection.execute_batch(&format!(
                "BEGIN; {SCHEMA}; PRAGMA application_id = {APPLICATION_ID};
                 PRAGMA user_version = {VERSION}; COMMIT"
            ))?;
        }
        check(&connection, &path)?;
        Ok(Self(connection))
    }
}

impl Store for SqliteStore {
    fn commit(&mut self, batch: &Batch) -> Result<()> {
        if batch.changes.is_empty() {
            return Ok(());
        }
        let transaction = self.0.transaction()?;
        for (table, name, record) in &batch.changes {
            match record {
                Some(record) => transaction
                    .prepare_cached("INSERT OR REPLACE INTO records VALUES (?, ?, ?)")?
                    .execute(params![table, name, record]),
                None => transaction
                    .prepare_cached("DELETE FROM records WHERE shelf = ? AND name = ?")?
                    .execute(params![table, name]),
            }?;
        }
        Ok(transaction.commit()?)
    }

    fn read(&self, table: &str, name: &str) -> Result<Option<Vec<u8>>> {
        let mut query =
            self.0.prepare_cached("SELECT record FROM records WHERE shelf = ? AND name = ?")?;
        Ok(query.query_row([table, name], |row| row.get(0)).optional()?)
    }

    fn read_all(&self, table: &str) -> Result<Vec<(String, Vec<u8>)>> {
        let mut query = self.0.prepare("SELECT name, record FROM records WHERE shelf = ?")?;
        let rows = query.query_map([table], |row| Ok((row.get(0)?, row.get(1)?)))?;
        Ok(rows.collect::<Result<_, _>>()?)
    }
}

/// Opens a database that exists.
pub fn connect(path: &Path) -> Result<Connection> {
    let connection = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE)
        .map_err(|error| FileError::new(path, error))?;
    connection.busy_timeout(BUSY_TIMEOUT)?;
    Ok(connection)
}

/// Checks that the file is an authority's database, of this version and undamaged.
pub fn check(connection: &Connection, path: &Path) -> Result<()> {
    ensure!(
        pragma(connection, "application_id").is_ok_and(|id| id == APPLICATION_ID),
        "{path:?} is not an authority's database; name a file from `authkey authority backup`"
    );
    let version = pragma(connection, "user_version")?;
    if version != VERSION {
        return Err(Error::Version(path.into(), version));
    }
    let verdict: String = connection.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
    ensure!(verdict == "ok", "{path:?} is damaged ({verdict}); restore a backup that is whole");
    Ok(())
}

fn pragma(connection: &Connection, name: &str) -> rusqlite::Result<u32> {
    connection.pragma_query_value(None, name, |row| row.get(0))
}
