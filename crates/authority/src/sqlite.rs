//! The store in SQLite: one table of records, each under a shelf and a name.

use std::fs::OpenOptions;
use std::path::{Path, PathBuf};
use std::time::Duration;

use authkey_io::file::{self, Access, FileError};
use rusqlite::{Connection, OpenFlags, OptionalExtension, params};

use crate::error::{Error, ensure};
use crate::store::{Batch, Store};

/// `AKDB`.
const APPLICATION_ID: u32 = 0x414b_4442;

/// Covers the encoding of every record too.
const VERSION: u32 = 2;
const SCHEMA: &str = "CREATE TABLE records (
    shelf TEXT NOT NULL, name TEXT NOT NULL, record BLOB NOT NULL, PRIMARY KEY (shelf, name)
) WITHOUT ROWID";

pub(crate) struct SqliteStore(Connection);

impl SqliteStore {
    pub(crate) fn path(folder: &Path) -> PathBuf {
        folder.join("authority.db")
    }

    /// Opens the database in `folder`, whose lock the caller holds.
    pub(crate) fn open(folder: &Path) -> Result<Self, Error> {
        let path = Self::path(folder);
        // SQLite would make it readable by all. It gives its other files this one's mode.
        if !path.exists() {
            file::open(&path, OpenOptions::new().write(true).create_new(true), Access::Any)?;
        }
        let connection = connect(&path)?;
        connection.execute_batch(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON",
        )?;
        if number(&connection, "schema_version")? == 0 {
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
    fn commit(&mut self, batch: &Batch) -> Result<(), Error> {
        if batch.changes.is_empty() {
            return Ok(());
        }
        let transaction = self.0.transaction()?;
        for (shelf, name, record) in &batch.changes {
            match record {
                Some(record) => transaction
                    .prepare_cached("INSERT OR REPLACE INTO records VALUES (?, ?, ?)")?
                    .execute(params![shelf, name, record]),
                None => transaction
                    .prepare_cached("DELETE FROM records WHERE shelf = ? AND name = ?")?
                    .execute(params![shelf, name]),
            }?;
        }
        Ok(transaction.commit()?)
    }

    fn read(&self, shelf: &str, name: &str) -> Result<Option<Vec<u8>>, Error> {
        let mut query =
            self.0.prepare_cached("SELECT record FROM records WHERE shelf = ? AND name = ?")?;
        Ok(query.query_row([shelf, name], |row| row.get(0)).optional()?)
    }

    fn read_all(&self, shelf: &str) -> Result<Vec<(String, Vec<u8>)>, Error> {
        let mut query = self.0.prepare("SELECT name, record FROM records WHERE shelf = ?")?;
        let rows = query.query_map([shelf], |row| Ok((row.get(0)?, row.get(1)?)))?;
        Ok(rows.collect::<Result<_, _>>()?)
    }
}

/// Opens a database that exists.
pub(crate) fn connect(path: &Path) -> Result<Connection, Error> {
    let connection = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE)
        .map_err(|error| FileError::new(path, error))?;
    connection.busy_timeout(Duration::from_secs(5))?;
    Ok(connection)
}

/// Checks that it is an authority's database, of a known version and whole.
pub(crate) fn check(connection: &Connection, path: &Path) -> Result<(), Error> {
    ensure!(
        number(connection, "application_id").is_ok_and(|id| id == APPLICATION_ID),
        "{path:?} is not an authority's database; name a file from `authkey authority backup`"
    );
    match number(connection, "user_version")? {
        VERSION => {}
        other => return Err(Error::Version(path.into(), other)),
    }
    let verdict: String = connection.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
    ensure!(verdict == "ok", "{path:?} is damaged ({verdict}); restore a backup that is whole");
    Ok(())
}

fn number(connection: &Connection, pragma: &str) -> rusqlite::Result<u32> {
    connection.pragma_query_value(None, pragma, |row| row.get(0))
}
