//! Turns a batch of records into rows, and a row back into records.

use std::time::{Duration, SystemTime};

use authkey_audit::{Batch, Event, Origin, Position, Record, VERSION, name_of};
use authkey_proto::NodeName;
use aws_lc_rs::digest::{SHA256, digest};

use crate::error::Result;
use crate::store::database::{MALFORMED, Statement, sql, text};

/// About what a row and its index entries take, besides its records.
pub const ROW_OVERHEAD: u64 = 256;
/// A row's records are all from less than this long after its time.
pub const ROW_PERIOD: Duration = Duration::from_secs(1);
/// A row ends with the record that takes it beyond this many bytes.
const ROW_LEN: usize = 32 << 10;

/// Whose trail a batch is from.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    /// A node speaks only for itself, and only of the events that agents send.
    Node(&'a NodeName),
    Instance(&'a NodeName),
}

impl<'a> Source<'a> {
    pub(super) fn key(self) -> (bool, &'a NodeName) {
        match self {
            Self::Node(name) => (true, name),
            Self::Instance(name) => (false, name),
        }
    }
}

struct NewRow {
    time: SystemTime,
    position: Position,
    first: Record,
    lines: String,
}

impl NewRow {
    fn takes(&self, record: &Record, time: SystemTime) -> bool {
        let columns =
            |of: &Record| (of.event, of.job.clone(), of.uid, of.peer_job.clone(), of.peer_uid);
        (self.time..self.time + ROW_PERIOD).contains(&time)
            && self.lines.len() < ROW_LEN
            && columns(&self.first) == columns(record)
    }
}

/// Gives the statements that store `batch`, the space that takes, and the batch's last position.
pub fn encode(
    source: Source<'_>,
    batch: &Batch,
    now: SystemTime,
) -> (Vec<Statement>, u64, Option<Position>) {
    let (is_node, name) = source.key();
    let mut rows: Vec<NewRow> = Vec::new();
    let mut last = None;
    for line in &batch.lines {
        let Some(position) = Position::of_line(line) else { continue };
        let before = last.replace(position.clone()).or_else(|| batch.after.clone());
        let expected =
            before.filter(|before| before.chain == position.chain).map_or(0, |before| before.seq)
                + 1;
        let record = Record::from_line(line.as_bytes())
            .filter(|record| record.v == VERSION && (!is_node || record.is_for_cluster()));
        let lost = position.seq.saturating_sub(expected) + u64::from(record.is_none());
        let gap = (lost > 0).then(|| {
            let origin = Origin { job: None, uid: 0, node: name.to_string() };
            let why = "records were rotated out before they were sent, or can't be read";
            let gap = Record::new(now, Event::AuditGap, &origin).detailed(why);
            Record {
                count: lost,
                time: record.as_ref().map_or(gap.time.clone(), |next| next.time.clone()),
                ..gap
            }
        });
        for mut record in gap.into_iter().chain(record) {
            record.shorten();
            if is_node {
                record.node = name.to_string();
            }
            // A record from the future would never be removed.
            let time = humantime::parse_rfc3339(&record.time).map_or(now, |time| time.min(now));
            let line = record.to_short_line();
            match rows.last_mut().filter(|row| row.takes(&record, time)) {
                Some(row) => row.lines += &line,
                None => rows.push(NewRow {
                    time,
                    position: position.clone(),
                    first: record,
                    lines: line,
                }),
            }
        }
    }
    let mut bytes = 0;
    let insert = |NewRow { time, position, first, lines }| {
        let event = name_of(first.event);
        let identity = format!("{is_node} {name} {} {} {event}", position.chain, position.seq);
        let hash = digest(&SHA256, identity.as_bytes());
        let id = i64::from_be_bytes(*hash.as_ref().first_chunk().expect("a digest has 32 bytes"));
        let records = lz4_flex::compress_prepend_size(lines.as_bytes());
        let size = records.len() as u64 + ROW_OVERHEAD;
        bytes += size;
        let count = "UPDATE audit_store SET bytes = bytes + $1
            WHERE NOT EXISTS (SELECT 1 FROM audit_records WHERE time = $2 AND id = $3)";
        let insert = sql!(
            "INSERT INTO audit_records VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9) ON CONFLICT DO NOTHING",
            time,
            id,
            is_node,
            text(event),
            first.job.as_ref().map(text),
            first.uid,
            first.peer_job.as_ref().filter(|_| first.is_between_jobs()).map(text),
            first.peer_uid.filter(|uid| *uid != first.uid),
            records
        );
        [sql!(count, size, time, id), insert]
    };
    (rows.into_iter().flat_map(insert).collect(), bytes, last)
}

/// The lines in a row's column `records`.
pub fn decode(records: &[u8]) -> Result<String> {
    let (len, block) = lz4_flex::block::uncompressed_size(records).map_err(|_| MALFORMED)?;
    let bytes = lz4_flex::decompress(block, len.min(2 * ROW_LEN)).map_err(|_| MALFORMED)?;
    Ok(String::from_utf8(bytes).map_err(|_| MALFORMED)?)
}
