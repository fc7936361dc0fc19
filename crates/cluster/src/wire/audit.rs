//! Questions about the whole cluster's audit records.

use std::time::SystemTime;

use authkey_audit::Event;
use authkey_proto::JobId;
use serde::{Deserialize, Serialize};

/// It narrows down what is read. The answer may hold more, so the client applies its filter too.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct AuditQuery {
    pub jobs: Vec<JobId>,
    pub users: Vec<u32>,
    pub events: Vec<Event>,
    pub since: Option<SystemTime>,
    pub until: Option<SystemTime>,
    /// Where the last page ended.
    pub after: Option<PageMark>,
}

impl AuditQuery {
    /// The most values in each list.
    pub const MAX_VALUES: usize = 64;
}

/// The time of a row of records, in nanoseconds since 1970, and its id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PageMark(pub i64, pub i64);

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct AuditPage {
    /// Records as lines of JSON, the oldest first.
    pub lines: String,
    /// The next page follows this, if there is one.
    pub next: Option<PageMark>,
    /// The first page says what the answer lacks.
    pub gaps: Vec<Gap>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Gap {
    /// The job's later traffic has yet to be summed up.
    Running(JobId),
    /// Records are missing, for this reason.
    Missing(String),
}
