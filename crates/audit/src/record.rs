//! Audit records, one JSON object a line, as `docs/audit.md` describes them.

use std::net::SocketAddr;
use std::time::SystemTime;

use authkey_proto::shared::Member;
use authkey_proto::{Attempt, Denial, DenyReason, Identity, JobId, Method, Role};
use serde::{Deserialize, Serialize};

/// The version of the record format.
pub const VERSION: u32 = 1;
/// The most bytes that a service keeps of a record's `detail`, and of its other texts.
const MAX_DETAIL: usize = 1024;
const MAX_TEXT: usize = 255;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    /// A process of the job began to use the provider.
    Open,
    /// The peer of a connection proved itself.
    Allow,
    Deny,
    /// Two agents finished a handshake.
    Session,
    /// The node's TPM made a signature.
    TpmSign,
    /// An established connection lost its right to its key.
    Cut,
    KeyCreate,
    /// A job or a user was put on a shared key's list.
    KeyAllow,
    /// A shared key was ended, or was denied to a job or a user.
    KeyRevoke,
    JobRevoke,
    /// An allowed connection ended, or its process did.
    Close,
    /// A job got its grant on a node, or the authority learned of it.
    JobStart,
    /// A job ended on a node, or on all of them.
    JobEnd,
    /// Traffic of a job went around the provider, or a user's own job of several nodes never used it.
    Unprotected,
    /// A node proved its TPM, and was enrolled.
    Enrol,
    NodeRevoke,
    /// An administrator changed something else, which `detail` names.
    Admin,
    Start,
    /// Records are missing from a trail, or a node's trail is not the one that it reported before.
    AuditGap,
    /// An enforcer let a host reach the hosts of a job.
    PathOpen,
    /// An enforcer stopped doing so, for all of them or for some.
    PathClose,
    /// An enforcer dropped packets.
    Drop,
    /// A node was the first to say that its job uses a shared key.
    KeyUse,
    /// The revocation of a node, a job or a key's member was lifted.
    Reinstate,
    /// The authority found that its database had gone back to an earlier state.
    Restore,
    /// A summary of a job's connections with one node, since the last such summary.
    Traffic,
    /// A step chose another level than its partition's.
    LevelChoice,
    /// A step that is only observed moved data between nodes, in a way that authkey could protect.
    Protectable,
    /// The same, in a way that it could not.
    Unprotectable,
}

/// Whose records these are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    /// The job, if the process was told of one.
    pub job: Option<JobId>,
    pub uid: u32,
    pub node: String,
}

/// One line of the audit trail. A field that doesn't apply is null. `job`, `uid`, `node`, `role`
/// and `local` describe our end of a connection.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    /// The format's [`VERSION`].
    pub v: u32,
    /// RFC 3339, in UTC.
    pub time: String,
    pub event: Event,
    /// Why a connection was denied or cut.
    pub reason: Option<DenyReason>,
    /// Whether the denial, and so its reason, came from the peer.
    pub by_peer: Option<bool>,
    pub method: Option<Method>,
    pub job: Option<JobId>,
    pub uid: u32,
    pub node: String,
    pub role: Option<Role>,
    pub local: Option<SocketAddr>,
    pub peer: Option<SocketAddr>,
    /// The peer's node, where a certificate proves it.
    pub peer_node: Option<String>,
    /// The peer's job, likewise; or the job that was allowed or revoked.
    pub peer_job: Option<JobId>,
    /// The peer's user, likewise; or the user who was allowed or revoked.
    pub peer_uid: Option<u32>,
    /// See [`Secret::key_id`](authkey_proto::Secret::key_id).
    pub key_id: Option<String>,
    /// The same in both ends' records of one connection.
    pub connection: Option<String>,
    /// When a new key, a membership or a job's revocation ends. RFC 3339, in UTC.
    pub expires: Option<String>,
    /// The process that asked the agent.
    pub pid: Option<u32>,
    /// That process's step of a scheduler's job.
    pub step: Option<String>,
    /// More about it, for people to read.
    pub detail: Option<String>,
    /// How many events this record covers.
    pub count: u64,
    /// When the period of a summary began. RFC 3339, in UTC.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<String>,
    /// How many bytes a summary's connections sent and received in that period, if that is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sent: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub received: Option<u64>,
    /// Whether the agent knows that IPsec carries an allowed connection.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub encrypted: Option<bool>,
}

impl Record {
    /// A record that concerns no connection.
    pub fn new(time: SystemTime, event: Event, origin: &Origin) -> Self {
        Self {
            v: VERSION,
            time: rfc3339(time),
            event,
            reason: None,
            by_peer: None,
            method: None,
            job: origin.job.clone(),
            uid: origin.uid,
            node: origin.node.clone(),
            role: None,
            local: None,
            peer: None,
            peer_node: None,
            peer_job: None,
            peer_uid: None,
            key_id: None,
            connection: None,
            expires: None,
            pid: None,
            step: None,
            detail: None,
            count: 1,
            since: None,
            sent: None,
            received: None,
            encrypted: (event == Event::Allow).then_some(false),
        }
    }

    /// Adds the connection that it concerns.
    pub fn about(self, attempt: &Attempt, key_id: String) -> Self {
        Self {
            method: attempt.method,
            role: Some(attempt.role),
            local: Some(attempt.local()),
            peer: Some(attempt.peer()),
            key_id: Some(key_id),
            connection: attempt.nonce.map(|nonce| hex::encode(&nonce[..8])),
            ..self
        }
    }

    /// Adds who the peer has proved to be.
    pub fn with_peer(self, peer: &Identity) -> Self {
        Self {
            peer_node: Some(peer.node.to_string()),
            peer_job: Some(peer.job.clone()),
            peer_uid: Some(peer.uid),
            ..self
        }
    }

    /// Adds whom a change to a key's list, or a revocation, concerns.
    pub fn with_member(self, member: &Member) -> Self {
        match member {
            Member::Job(job) => Self { peer_job: Some(job.clone()), ..self },
            Member::Uid(uid) => Self { peer_uid: Some(*uid), ..self },
        }
    }

    /// Adds when what it reports will end.
    pub fn until(self, time: SystemTime) -> Self {
        Self { expires: Some(rfc3339(time)), ..self }
    }

    pub fn at(self, time: SystemTime) -> Self {
        Self { time: rfc3339(time), ..self }
    }

    /// Adds when the period that it sums up began.
    pub fn beginning(self, time: SystemTime) -> Self {
        Self { since: Some(rfc3339(time)), ..self }
    }

    /// Whether its peer has proved to be in another job.
    pub fn is_between_jobs(&self) -> bool {
        self.peer_job.is_some() && self.peer_job != self.job
    }

    /// Whether an agent sends it to the authority. A job's own connections go only as summaries.
    pub fn is_for_cluster(&self) -> bool {
        use Event::*;
        match self.event {
            Allow | Close => self.is_between_jobs(),
            Deny | Cut | JobEnd | AuditGap | Traffic => true,
            Unprotected | LevelChoice | Protectable | Unprotectable => true,
            _ => false,
        }
    }

    /// Adds the cause of a denial or a cut.
    pub fn because(self, denial: Denial) -> Self {
        Self { reason: Some(denial.reason), by_peer: Some(denial.by_peer), ..self }
    }

    /// Adds more about it, for people to read.
    pub fn detailed(self, detail: impl ToString) -> Self {
        Self { detail: Some(detail.to_string()), ..self }
    }

    /// Cuts its texts to the lengths that a service keeps.
    pub fn shorten(&mut self) {
        let truncate = |text: &mut String, max: usize| {
            if text.len() > max {
                text.truncate((0..=max).rfind(|at| text.is_char_boundary(*at)).unwrap_or(0));
            }
        };
        let Self { time, node, peer_node, key_id, connection, expires, step, since, .. } = self;
        let optional = [peer_node, key_id, connection, expires, step, since].into_iter().flatten();
        for text in optional.chain([time, node]) {
            truncate(text, MAX_TEXT);
        }
        if let Some(detail) = &mut self.detail {
            truncate(detail, MAX_DETAIL);
        }
    }

    /// The record's line, with its newline.
    pub fn to_line(&self) -> String {
        let mut line = serde_json::to_string(self).expect("a record is plain data");
        line.push('\n');
        line
    }

    /// The same without the fields that are null, which takes half the space.
    pub fn to_short_line(&self) -> String {
        let mut value = serde_json::to_value(self).expect("a record is plain data");
        if let Some(fields) = value.as_object_mut() {
            fields.retain(|_, field| !field.is_null());
        }
        format!("{value}\n")
    }

    /// Reads one line. Fields that this release doesn't know are ignored.
    pub fn from_line(line: &[u8]) -> Option<Self> {
        serde_json::from_slice(line).ok()
    }
}

/// The name that an event, a reason or a role has in records and labels. That of `None` is empty.
pub fn name_of(value: impl Serialize) -> String {
    match serde_json::to_value(value) {
        Ok(serde_json::Value::String(name)) => name,
        _ => String::new(),
    }
}

fn rfc3339(time: SystemTime) -> String {
    humantime::format_rfc3339_micros(time.max(SystemTime::UNIX_EPOCH)).to_string()
}
