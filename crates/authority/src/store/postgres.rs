//! The database in PostgreSQL, which several instances share.
//!
//! An instance locks the row in `cluster` while it decides on a change, and notifies the others when
//! it commits. Every call has a time limit, because the server may stop answering at any moment.

use std::collections::HashMap;
use std::future::poll_fn;
use std::time::Duration;

use authkey_io::Waker;
use bytes::BytesMut;
use futures_util::future::try_join_all;
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{FromSql, IsNull, ToSql, Type, to_sql_checked};
use tokio_postgres::{AsyncMessage, Client};

use super::database::{Database, Purpose, Row, Statement, Value};
use super::postgres_settings::{Settings, describe};
use crate::error::{Error, Result};

/// This is longer than another instance can hold the lock while it is stopped or cut off.
const CALL_TIMEOUT: Duration = Duration::from_secs(4);
/// Each of the hosts that the setting names gets this long.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// This many statements are sent before the first of them is answered.
const MAX_PIPELINED: usize = 256;

/// The server ends the session of an instance that goes silent with the lock, and so frees it. A
/// change is acknowledged only when it is on the server's disk.
const SESSION: &str = "SET idle_in_transaction_session_timeout = '2s'; SET tcp_user_timeout = '4s';
    SELECT set_config('synchronous_commit', 'on', false)
        WHERE current_setting('synchronous_commit') = 'off';
    LISTEN authkey";
/// The lock's number is `AKDB` in ASCII.
const BEGIN_MIGRATION: &str = "BEGIN; SELECT pg_advisory_xact_lock(1095451714)";
/// The rows hold 4 MiB in all, which PostgreSQL is told not to compress.
const KEEP_RESERVE: &str = "CREATE TABLE IF NOT EXISTS reserve (filler BYTEA NOT NULL);
    DO $$ BEGIN IF NOT EXISTS (SELECT FROM reserve) THEN
        ALTER TABLE reserve ALTER filler SET STORAGE PLAIN;
        INSERT INTO reserve SELECT repeat('0', 4000)::bytea FROM generate_series(1, 1024);
    END IF; END $$";

pub struct Postgres {
    settings: Settings,
    /// This is woken when another instance has made a change.
    waker: Waker,
    session: Option<Session>,
    /// A session that is lost in a transaction must not be replaced until that has been rolled back.
    transaction: Option<Purpose>,
    was_disk_full: bool,
    runtime: Option<Runtime>,
}

struct Session {
    client: Client,
    prepared: HashMap<&'static str, tokio_postgres::Statement>,
    driver: JoinHandle<()>,
}

type Outcome<T> = Result<T, tokio_postgres::Error>;

impl Postgres {
    pub fn new(settings: Settings, waker: Waker) -> Result<Self> {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let mut settings = settings;
        settings.config.connect_timeout(CONNECT_TIMEOUT);
        Ok(Self {
            settings,
            waker,
            session: None,
            transaction: None,
            was_disk_full: false,
            runtime: Some(runtime),
        })
    }

    /// Runs `work` on the session. Any failure ends the session, which rolls back its transaction.
    fn call<T>(&mut self, work: impl AsyncFnOnce(&mut Session) -> Outcome<T>) -> Result<T> {
        let session = self.session.take().filter(|session| !session.client.is_closed());
        if session.is_none() && self.transaction.is_some() {
            return Err(Error::Postgres("the connection was lost".into()));
        }
        let attempt = async {
            let mut session = match session {
                Some(session) => session,
                None => Session::open(&self.settings, self.waker.clone()).await?,
            };
            work(&mut session).await.map(|outcome| (session, outcome))
        };
        let runtime = self.runtime.as_ref().expect("only the drop takes it");
        match runtime.block_on(async { timeout(CALL_TIMEOUT, attempt).await }) {
            Ok(Ok((session, outcome))) => {
                self.session = Some(session);
                Ok(outcome)
            }
            Ok(Err(error)) => {
                self.was_disk_full = error.code() == Some(&SqlState::DISK_FULL);
                Err(Error::Postgres(describe(&error)))
            }
            Err(_) => Err(Error::Postgres(format!("no answer in {} s", CALL_TIMEOUT.as_secs()))),
        }
    }

    fn run(&mut self, script: &str) -> Result<()> {
        self.call(async |session| session.client.batch_execute(script).await)
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        // A plain drop would panic on a thread of another runtime.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

impl Session {
    async fn open(settings: &Settings, waker: Waker) -> Outcome<Self> {
        let (client, mut connection) = settings.config.connect(settings.tls.clone()).await?;
        let driver = tokio::spawn(async move {
            while let Some(Ok(message)) = poll_fn(|context| connection.poll_message(context)).await
            {
                if let AsyncMessage::Notification(_) = message {
                    waker.wake();
                }
            }
            waker.wake();
        });
        let session = Self { client, prepared: HashMap::new(), driver };
        session.client.batch_execute(SESSION).await?;
        Ok(session)
    }

    async fn prepare(&mut self, sql: &'static str) -> Outcome<()> {
        if !self.prepared.contains_key(sql) {
            self.prepared.insert(sql, self.client.prepare(sql).await?);
        }
        Ok(())
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.driver.abort();
    }
}

impl Database for Postgres {
    fn name(&self) -> String {
        "the database in PostgreSQL".into()
    }

    fn version(&mut self) -> Result<Option<i64>> {
        self.call(async |Session { client, .. }| {
            let tables =
                "SELECT FROM pg_tables WHERE schemaname = current_schema AND tablename = 'cluster'";
            if client.query(tables, &[]).await?.is_empty() {
                return Ok(None);
            }
            client.query_one("SELECT version FROM cluster", &[]).await?.try_get(0)
        })
    }

    fn begin(&mut self, purpose: Purpose) -> Result<()> {
        self.run(match purpose {
            Purpose::Read => "BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY",
            Purpose::Write => {
                "BEGIN ISOLATION LEVEL READ COMMITTED; SELECT FROM cluster FOR UPDATE"
            }
            Purpose::Migrate => BEGIN_MIGRATION,
            Purpose::Audit => "BEGIN ISOLATION LEVEL READ COMMITTED",
        })?;
        self.transaction = Some(purpose);
        Ok(())
    }

    fn commit(&mut self) -> Result<()> {
        let is_news = self.transaction != Some(Purpose::Audit);
        self.run(if is_news { "NOTIFY authkey; COMMIT" } else { "COMMIT" })?;
        self.transaction = None;
        Ok(())
    }

    fn roll_back(&mut self) {
        if self.transaction.is_some() {
            // If this fails the session ends, which has the same effect.
            let _ = self.run("ROLLBACK");
        }
        self.transaction = None;
    }

    fn migrate(&mut self, script: &str, version: i64) -> Result<()> {
        self.run(&format!("{script}; UPDATE cluster SET version = {version}"))
    }

    fn run_script(&mut self, script: &str) -> Result<()> {
        self.run(script)
    }

    fn execute(&mut self, statements: &[Statement]) -> Result<()> {
        for chunk in statements.chunks(MAX_PIPELINED) {
            self.call(async |session| {
                for Statement(sql, _) in chunk {
                    session.prepare(sql).await?;
                }
                let Session { client, prepared, .. } = &*session;
                let sent = chunk
                    .iter()
                    .map(|Statement(sql, values)| client.execute_raw(&prepared[sql], values));
                try_join_all(sent).await
            })?;
        }
        Ok(())
    }

    fn query(&mut self, Statement(sql, values): &Statement) -> Result<Vec<Row>> {
        self.call(async |session| {
            session.prepare(sql).await?;
            let values: Vec<_> = values.iter().map(|value| value as _).collect();
            let rows = session.client.query(&session.prepared[sql], &values).await?;
            let read = |row: &tokio_postgres::Row| {
                (0..row.len())
                    .map(|column| row.try_get(column))
                    .collect::<Outcome<_>>()
                    .map(Row::new)
            };
            rows.iter().map(read).collect()
        })
    }

    fn keep_reserve(&mut self) -> Result<()> {
        self.run(&format!("{BEGIN_MIGRATION}; {KEEP_RESERVE}; COMMIT"))
    }

    fn release_reserve(&mut self) -> bool {
        self.was_disk_full && self.run("DROP TABLE reserve").is_ok()
    }
}

type ConversionError = Box<dyn std::error::Error + Sync + Send>;

impl ToSql for Value {
    fn to_sql(&self, kind: &Type, out: &mut BytesMut) -> Result<IsNull, ConversionError> {
        match self {
            Self::Null => Ok(IsNull::Yes),
            Self::Bool(value) => value.to_sql_checked(kind, out),
            Self::Integer(value) => value.to_sql_checked(kind, out),
            Self::Text(text) => text.to_sql_checked(kind, out),
            Self::Bytes(bytes) => bytes.to_sql_checked(kind, out),
        }
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

impl FromSql<'_> for Value {
    fn from_sql(kind: &Type, raw: &[u8]) -> Result<Self, ConversionError> {
        match *kind {
            Type::BOOL => FromSql::from_sql(kind, raw).map(Self::Bool),
            Type::INT8 => FromSql::from_sql(kind, raw).map(Self::Integer),
            Type::TEXT => FromSql::from_sql(kind, raw).map(Self::Text),
            _ => FromSql::from_sql(kind, raw).map(Self::Bytes),
        }
    }

    fn from_sql_null(_: &Type) -> Result<Self, ConversionError> {
        Ok(Self::Null)
    }

    fn accepts(kind: &Type) -> bool {
        [Type::BOOL, Type::INT8, Type::TEXT, Type::BYTEA].contains(kind)
    }
}
