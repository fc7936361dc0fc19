//! Reads the cluster's audit records.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use authkey_audit::{Record, name_of};
use authkey_cluster::wire::{AuditPage, AuditQuery, PageMark};
use authkey_proto::{JobId, NodeName, since_epoch};

use super::AuditStore;
use super::rows::{ROW_PERIOD, decode};
use crate::error::Result;
use crate::store::database::{MALFORMED, Value, sql, text};

/// It is the `LIMIT` in [`rows_where`].
const ROWS_PER_PAGE: usize = 256;
const MAX_ENDS_PER_ROW: usize = 4;
/// A summary is written at most this long after its period began.
const MAX_SUMMARY_PERIOD: Duration = Duration::from_secs(2 * 60 * 60);

/// The next rows that meet a condition on `$1`, and that the user `$5` may see unless that is -1.
macro_rules! rows_where {
    ($condition:literal) => {
        concat!(
            "SELECT time, id, records FROM audit_records WHERE ",
            $condition,
            " AND (time, id) > ($2, $3) AND time <= $4
              AND (CAST($5 AS BIGINT) < 0 OR (uid + 0 = $5 AND job IS NOT NULL) OR peer_uid + 0 = $5)
              ORDER BY time, id LIMIT 256"
        )
    };
}

/// The records of a job's starts and ends.
#[derive(Default)]
pub struct JobRecords {
    pub of_authority: Vec<Record>,
    /// How often each node has ended the job, and when it last did.
    pub of_nodes: BTreeMap<String, (usize, String)>,
}

impl AuditStore {
    /// With a `reader`, the page has only records that have a job of that user at one end.
    pub fn page(&self, query: &AuditQuery, reader: Option<u32>) -> Result<AuditPage> {
        let nanoseconds = |time| i64::try_from(since_epoch(time).as_nanos()).unwrap_or(i64::MAX);
        let since = query.since.map_or(0, nanoseconds) - ROW_PERIOD.as_nanos() as i64;
        let PageMark(time, id) = query.after.unwrap_or(PageMark(since, i64::MIN));
        let until = query.until.map_or(i64::MAX, nanoseconds);
        let until = until.saturating_add(MAX_SUMMARY_PERIOD.as_nanos() as i64);
        let mut rows = BTreeMap::new();
        self.with(&self.reader, |database| {
            for (select, value) in selections(query, reader) {
                let statement = sql!(select, value, time, id, until, reader.map_or(-1, i64::from));
                for mut row in database.query(&statement)? {
                    rows.insert(PageMark(row.integer()?, row.integer()?), row.bytes()?);
                }
                while rows.len() > ROWS_PER_PAGE {
                    rows.pop_last();
                }
            }
            Ok(())
        })?;
        let next = rows.keys().nth(ROWS_PER_PAGE - 1).copied();
        let lines = rows.values().map(|records| decode(records)).collect::<Result<_>>()?;
        Ok(AuditPage { lines, next, gaps: Vec::new() })
    }

    pub fn job_records(&self, job: &JobId, reader: Option<u32>) -> Result<JobRecords> {
        // A node's end of a job has a short row to itself, and a larger one is not worth the memory.
        let select = "SELECT is_from_node, records FROM audit_records
            WHERE job = $1 AND event || '' IN ('job_start', 'job_end')
            AND (NOT is_from_node OR length(records) <= 512) LIMIT 262144";
        let mut all = JobRecords::default();
        for mut row in
            self.with(&self.reader, |database| database.query(&sql!(select, text(job))))?
        {
            let (is_from_node, lines) = (row.bool()?, decode(&row.bytes()?)?);
            let records = lines.lines().filter_map(|line| Record::from_line(line.as_bytes()));
            let records = records.filter(|record| reader.is_none_or(|uid| uid == record.uid));
            if !is_from_node {
                all.of_authority.extend(records);
                continue;
            }
            for Record { node, time, .. } in records.take(MAX_ENDS_PER_ROW) {
                let (count, last) = all.of_nodes.entry(node).or_default();
                (*count, *last) = (*count + 1, time.max(last.clone()));
            }
        }
        Ok(all)
    }

    /// Records before this time are missing.
    pub fn complete_since(&self) -> Result<SystemTime> {
        let select = sql!("SELECT complete_since FROM audit_store");
        self.with(&self.reader, |database| database.query(&select)?.pop().ok_or(MALFORMED)?.time())
    }

    /// The nodes and instances that have more to send.
    pub fn sources_behind(&self) -> Result<Vec<NodeName>> {
        let select = sql!("SELECT name FROM audit_sources WHERE has_more");
        let rows = self.with(&self.reader, |database| database.query(&select))?;
        rows.into_iter().map(|mut row| row.parse()).collect()
    }
}

/// The statements whose rows together answer `query`. Each reads one index in order. The `+ 0` and
/// `|| ''` in this file keep the database from choosing another.
fn selections(query: &AuditQuery, reader: Option<u32>) -> Vec<(&'static str, Value)> {
    let of_job =
        |job| [(rows_where!("job = $1"), text(job)), (rows_where!("peer_job = $1"), text(job))];
    let of_user = |uid: u32| {
        [(rows_where!("uid = $1"), uid.into()), (rows_where!("peer_uid = $1"), uid.into())]
    };
    if !query.jobs.is_empty() {
        query.jobs.iter().flat_map(of_job).collect()
    } else if let Some(uid) = reader {
        of_user(uid).into()
    } else if !query.users.is_empty() {
        query.users.iter().copied().flat_map(of_user).collect()
    } else if !query.events.is_empty() {
        // Whatever is asked for may be among the records that were lost.
        let events = query.events.iter().chain([&authkey_audit::Event::AuditGap]);
        events.map(|event| (rows_where!("event = $1"), text(name_of(event)))).collect()
    } else {
        vec![(rows_where!("CAST($1 AS BOOLEAN)"), true.into())]
    }
}
