//! What instances tell each other that need not outlast them. Only PostgreSQL runs these statements.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use authkey_proto::{NodeName, rpc};
use authkey_trust::Fingerprint;
use serde::{Deserialize, Serialize};

use super::database::{Database, MALFORMED, sql, text};
use crate::error::Result;

/// An instance that has been silent for this long is taken to be gone.
const INSTANCE_TIMEOUT: Duration = Duration::from_secs(5);

/// What one instance knows from its own connections.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct InstanceReport {
    /// The nodes whose agents or enforcers are connected to it.
    pub online: BTreeSet<NodeName>,
    pub pending: Vec<PendingNode>,
    /// Why enforcers cannot apply their policies, by their own account.
    pub enforcer_errors: BTreeMap<NodeName, String>,
}

/// A TPM that has proved itself, and waits to be admitted.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct PendingNode {
    pub name: NodeName,
    pub ek: Fingerprint,
    /// Whether a trusted manufacturer vouches for the TPM.
    pub certified: bool,
    pub from: IpAddr,
    /// Whether another TPM, which is no longer listed, may have asked for the same name.
    pub is_contested: bool,
}

/// This instance's part in the table `instances`, and what it has read of the others.
pub struct Instances {
    pub name: NodeName,
    /// The report that is in the table.
    published: Option<InstanceReport>,
    /// The reports of the other instances that are alive, each with its version.
    pub others: BTreeMap<NodeName, (i64, InstanceReport)>,
}

impl Instances {
    pub fn new(name: NodeName) -> Self {
        Self { name, published: None, others: BTreeMap::new() }
    }

    pub(super) fn publish(
        &mut self,
        database: &mut dyn Database,
        report: InstanceReport,
        now: SystemTime,
    ) -> Result<()> {
        let statement = if self.published.take().as_ref() == Some(&report) {
            sql!(
                "UPDATE instances SET heard = $2,
                     heard_by_database_clock = extract(epoch FROM clock_timestamp()) * 1e9
                 WHERE name = $1",
                text(&self.name),
                now
            )
        } else {
            sql!(
                "INSERT INTO instances VALUES ($1, $2, extract(epoch FROM clock_timestamp()) * 1e9, 0, $3)
                 ON CONFLICT (name) DO UPDATE SET heard = $2, report_version = instances.report_version + 1, report = $3,
                     heard_by_database_clock = excluded.heard_by_database_clock",
                text(&self.name),
                now,
                rpc::encode(&report)
            )
        };
        database.execute(&[statement])?;
        self.published = Some(report);
        Ok(())
    }

    /// Reads the reports that have changed, and gives the latest time that another instance has
    /// published, with its age.
    pub(super) fn read(
        &mut self,
        database: &mut dyn Database,
    ) -> Result<Option<(SystemTime, Duration)>> {
        let all = sql!(
            "SELECT name, report_version, heard,
                 (extract(epoch FROM clock_timestamp()) * 1e9)::bigint - heard_by_database_clock
             FROM instances"
        );
        let mut known = std::mem::take(&mut self.others);
        let (mut latest, mut is_listed) = (None, false);
        for mut row in database.query(&all)? {
            let (name, version, heard): (NodeName, _, _) =
                (row.parse()?, row.integer()?, row.time()?);
            let age = Duration::from_nanos(row.integer::<i64>()?.max(0).unsigned_abs());
            is_listed |= name == self.name;
            if name == self.name || age > INSTANCE_TIMEOUT {
                continue;
            }
            latest = latest.max(Some((heard, age)));
            let report = match known.remove(&name) {
                Some((old, report)) if old == version => report,
                _ => read_report(database, &name)?,
            };
            self.others.insert(name, (version, report));
        }
        if !is_listed {
            self.published = None;
        }
        Ok(latest)
    }
}

fn read_report(database: &mut dyn Database, name: &NodeName) -> Result<InstanceReport> {
    let query = sql!("SELECT report FROM instances WHERE name = $1", text(name));
    let bytes = database.query(&query)?.pop().ok_or(MALFORMED)?.bytes()?;
    Ok(rpc::decode(&bytes).ok_or(MALFORMED)?)
}
