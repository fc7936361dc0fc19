//! Where the authority's state lasts: encoded records, each under a shelf and a name.

use std::str::FromStr;

use authkey_proto::FormatError;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::Error;

/// A kind of record.
pub(crate) trait Stored: Serialize + DeserializeOwned {
    const SHELF: &str;
}

/// Changes that are stored together or not at all.
#[derive(Default)]
pub(crate) struct Batch {
    /// The shelf, the name, and the new record or `None` to remove it.
    pub(crate) changes: Vec<(&'static str, String, Option<Vec<u8>>)>,
}

impl Batch {
    pub(crate) fn put<T: Stored>(&mut self, name: impl ToString, record: &T) -> &mut Self {
        self.changes.push((T::SHELF, name.to_string(), Some(authkey_proto::rpc::encode(record))));
        self
    }

    pub(crate) fn remove<T: Stored>(&mut self, name: impl ToString) -> &mut Self {
        self.changes.push((T::SHELF, name.to_string(), None));
        self
    }
}

/// A database.
pub(crate) trait Store: Send {
    /// Makes all of the changes or none. They are durable when this returns.
    fn commit(&mut self, batch: &Batch) -> Result<(), Error>;

    /// One record, if it is there.
    fn read(&self, shelf: &str, name: &str) -> Result<Option<Vec<u8>>, Error>;

    /// Every record on a shelf, with its name.
    fn read_all(&self, shelf: &str) -> Result<Vec<(String, Vec<u8>)>, Error>;
}

impl dyn Store + '_ {
    pub(crate) fn get<T: Stored>(&self, name: &str) -> Result<Option<T>, Error> {
        self.read(T::SHELF, name)?.map(|record| decode(&record)).transpose()
    }

    pub(crate) fn all<N: FromStr, T: Stored>(&self) -> Result<Vec<(N, T)>, Error> {
        let mut all = Vec::new();
        for (name, record) in self.read_all(T::SHELF)? {
            all.push((name.parse().map_err(|_| malformed::<T>())?, decode(&record)?));
        }
        Ok(all)
    }
}

fn decode<T: Stored>(bytes: &[u8]) -> Result<T, Error> {
    Ok(authkey_proto::rpc::decode(bytes).ok_or_else(malformed::<T>)?)
}

fn malformed<T: Stored>() -> FormatError {
    FormatError::Malformed { name: T::SHELF }
}
