//! The interface to an SQL database, which SQLite and PostgreSQL each implement.

use std::str::FromStr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use authkey_proto::{FormatError, since_epoch};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::Result;

pub trait Database: Send {
    /// What messages call it.
    fn name(&self) -> String;

    /// The version of the format, or `None` if the database has no tables of ours.
    fn version(&mut self) -> Result<Option<i64>>;

    fn begin(&mut self, purpose: Purpose) -> Result<()>;

    /// The changes are durable when this returns.
    fn commit(&mut self) -> Result<()>;

    fn roll_back(&mut self);

    /// Runs a script, and sets the version to which it leads.
    fn migrate(&mut self, script: &str, version: i64) -> Result<()>;

    /// Runs statements that have no parameters.
    fn run_script(&mut self, script: &str) -> Result<()>;

    /// Runs the statements in order.
    fn execute(&mut self, statements: &[Statement]) -> Result<()>;

    fn query(&mut self, statement: &Statement) -> Result<Vec<Row>>;

    /// Sets disk space aside, unless that has been done.
    fn keep_reserve(&mut self) -> Result<()>;

    /// Frees that space if the last failure may have been for want of it, and gives whether it did.
    fn release_reserve(&mut self) -> bool;
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// The transaction sees one state of the database throughout.
    Read,
    /// No other transaction writes meanwhile.
    Write,
    /// The same, in a database that may have no tables yet.
    Migrate,
    /// It writes only the cluster's audit, of which other instances need no notice.
    Audit,
}

/// SQL and its parameters, which are `$1`, `$2` and so on in the order of their first use.
pub struct Statement(pub &'static str, pub Vec<Value>);

/// Makes a [`Statement`].
macro_rules! sql {
    ($text:expr $(, $value:expr)* $(,)?) => {
        $crate::store::database::Statement($text, vec![$($crate::store::database::Value::from($value)),*])
    };
}
pub(super) use sql;

#[derive(Debug)]
pub enum Value {
    Null,
    Bool(bool),
    Integer(i64),
    Text(String),
    Bytes(Vec<u8>),
}

pub fn text(value: impl ToString) -> Value {
    Value::Text(value.to_string())
}

pub fn json(value: &impl Serialize) -> Value {
    Value::Text(serde_json::to_string(value).expect("records are plain data"))
}

impl From<bool> for Value {
    fn from(value: bool) -> Self {
        Self::Bool(value)
    }
}

impl From<i64> for Value {
    fn from(value: i64) -> Self {
        Self::Integer(value)
    }
}

impl From<u32> for Value {
    fn from(value: u32) -> Self {
        Self::Integer(value.into())
    }
}

impl From<u64> for Value {
    fn from(value: u64) -> Self {
        Self::Integer(value.try_into().unwrap_or(i64::MAX))
    }
}

impl From<SystemTime> for Value {
    fn from(time: SystemTime) -> Self {
        Self::Integer(since_epoch(time).as_nanos().try_into().unwrap_or(i64::MAX))
    }
}

impl From<Vec<u8>> for Value {
    fn from(bytes: Vec<u8>) -> Self {
        Self::Bytes(bytes)
    }
}

impl<T: Into<Self>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

/// A row of a result. Each method takes the next column.
pub struct Row(std::vec::IntoIter<Value>);

pub const MALFORMED: FormatError = FormatError::Malformed { name: "row" };

impl Row {
    pub fn new(values: Vec<Value>) -> Self {
        Self(values.into_iter())
    }

    /// Takes the column with `read`, unless it is null.
    pub fn optional<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<Option<T>> {
        if let [Value::Null, ..] = self.0.as_slice() {
            self.0.next();
            return Ok(None);
        }
        read(self).map(Some)
    }

    pub fn bool(&mut self) -> Result<bool> {
        match self.0.next() {
            Some(Value::Bool(value)) => Ok(value),
            // SQLite has no type for truth values.
            Some(Value::Integer(value @ (0 | 1))) => Ok(value == 1),
            _ => Err(MALFORMED.into()),
        }
    }

    pub fn integer<T: TryFrom<i64>>(&mut self) -> Result<T> {
        let Some(Value::Integer(value)) = self.0.next() else { return Err(MALFORMED.into()) };
        Ok(value.try_into().map_err(|_| MALFORMED)?)
    }

    pub fn time(&mut self) -> Result<SystemTime> {
        Ok(UNIX_EPOCH + Duration::from_nanos(self.integer()?))
    }

    pub fn parse<T: FromStr>(&mut self) -> Result<T> {
        let Some(Value::Text(text)) = self.0.next() else { return Err(MALFORMED.into()) };
        Ok(text.parse().map_err(|_| MALFORMED)?)
    }

    pub fn json<T: DeserializeOwned>(&mut self) -> Result<T> {
        Ok(serde_json::from_str(&self.parse::<String>()?).map_err(|_| MALFORMED)?)
    }

    pub fn bytes(&mut self) -> Result<Vec<u8>> {
        let Some(Value::Bytes(bytes)) = self.0.next() else { return Err(MALFORMED.into()) };
        Ok(bytes)
    }
}
