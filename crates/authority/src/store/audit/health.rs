//! What nodes have last said of themselves, and when each was last heard.

use std::collections::HashMap;
use std::time::SystemTime;

use authkey_cluster::wire::NodeHealth;
use authkey_proto::NodeName;

use super::AuditStore;
use crate::error::Result;
use crate::store::database::{Purpose, Row, sql, text};

#[derive(Clone)]
pub struct StoredHealth {
    pub last_contact: SystemTime,
    pub version: Option<String>,
    pub skew: Option<i64>,
    pub problem: Option<String>,
}

impl AuditStore {
    pub fn set_health(&self, node: &NodeName, health: &NodeHealth, now: SystemTime) -> Result<()> {
        let upsert = sql!(
            "INSERT INTO node_health VALUES ($1, $2, $3, $4, $5) ON CONFLICT (node)
             DO UPDATE SET last_contact = $2, version = $3, skew_ms = $4, problem = $5",
            text(node),
            now,
            text(&health.version),
            health.skew,
            health.problem.as_ref().map(text)
        );
        self.with(&self.writer, |database| database.execute(&[upsert]))
    }

    /// Instances that give their `contacts` in the same order can't deadlock.
    pub fn set_contacts(&self, contacts: Vec<(NodeName, SystemTime)>) -> Result<()> {
        let upsert = "INSERT INTO node_health VALUES ($1, $2, NULL, NULL, NULL) ON CONFLICT (node)
            DO UPDATE SET last_contact = $2 WHERE node_health.last_contact < $2";
        let all = contacts.into_iter().map(|(node, time)| sql!(upsert, text(node), time));
        self.with(&self.writer, |database| {
            database.begin(Purpose::Audit)?;
            database.execute(&Vec::from_iter(all))?;
            database.commit()
        })
    }

    pub fn health(&self) -> Result<HashMap<NodeName, StoredHealth>> {
        let rows =
            self.with(&self.reader, |database| database.query(&sql!("SELECT * FROM node_health")))?;
        let read = |mut row: Row| {
            let node = row.parse()?;
            let health = StoredHealth {
                last_contact: row.time()?,
                version: row.optional(Row::parse)?,
                skew: row.optional(Row::integer)?,
                problem: row.optional(Row::parse)?,
            };
            Ok((node, health))
        };
        rows.into_iter().map(read).collect()
    }
}
