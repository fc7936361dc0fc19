//! The interface to the authority's database, which holds named records in tables.

use std::str::FromStr;

use authkey_proto::FormatError;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::Result;

/// The steady clock's file, beside the database.
pub const CLOCK_FILE: &str = "clock";

/// A kind of record. Its table's name and the order of its fields are part of the stored format.
pub trait Stored: Serialize + DeserializeOwned {
    const TABLE: &str;
}

/// Changes that are stored together or not at all.
#[derive(Default)]
pub struct Batch {
    /// The table, the name, and the new record or `None` to remove it.
    pub changes: Vec<(&'static str, String, Option<Vec<u8>>)>,
}

impl Batch {
    pub fn put<T: Stored>(&mut self, name: impl ToString, record: &T) -> &mut Self {
        self.changes.push((T::TABLE, name.to_string(), Some(authkey_proto::rpc::encode(record))));
        self
    }

    pub fn remove<T: Stored>(&mut self, name: impl ToString) -> &mut Self {
        self.changes.push((T::TABLE, name.to_string(), None));
        self
    }
}

pub trait Store: Send {
    /// Makes all of the changes or none. They are durable when this returns.
    fn commit(&mut self, batch: &Batch) -> Result<()>;

    fn read(&self, table: &str, name: &str) -> Result<Option<Vec<u8>>>;

    /// Every record in a table, with its name.
    fn read_all(&self, table: &str) -> Result<Vec<(String, Vec<u8>)>>;
}

impl dyn Store + '_ {
    pub fn get<T: Stored>(&self, name: &str) -> Result<Option<T>> {
        self.read(T::TABLE, name)?.map(|record| decode(&record)).transpose()
    }

    pub fn all<N: FromStr, T: Stored, C: FromIterator<(N, T)>>(&self) -> Result<C> {
        let parse = |(name, record): (String, Vec<u8>)| {
            Ok((name.parse().map_err(|_| malformed::<T>())?, decode(&record)?))
        };
        self.read_all(T::TABLE)?.into_iter().map(parse).collect()
    }
}

fn decode<T: Stored>(bytes: &[u8]) -> Result<T> {
    Ok(authkey_proto::rpc::decode(bytes).ok_or_else(malformed::<T>)?)
}

fn malformed<T: Stored>() -> FormatError {
    FormatError::Malformed { name: T::TABLE }
}
