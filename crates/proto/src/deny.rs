//! Why a connection is refused. One reason feeds the wire, the message and the audit record.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Methods;

macro_rules! reasons {
    ($($variant:ident = $code:literal, $cause:literal, $remedy:literal;)*) => {
        /// The cause of a denial. The value is its code on the wire.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[derive(thiserror::Error)]
        #[serde(rename_all = "snake_case")]
        #[repr(u8)]
        pub enum DenyReason {
            $(#[doc = $cause] #[error($cause)] $variant = $code,)*
        }

        impl DenyReason {
            pub fn from_code(code: u8) -> Self {
                match code {
                    $($code => Self::$variant,)*
                    _ => Self::Unknown,
                }
            }

            /// What went wrong, as a clause that reads the same at either end.
            pub fn cause(self) -> &'static str {
                match self {
                    $(Self::$variant => $cause,)*
                }
            }

            pub fn remedy(self) -> &'static str {
                match self {
                    $(Self::$variant => $remedy,)*
                }
            }
        }
    };
}

// Append only: the agent's interface encodes a reason by its position.
reasons! {
    Unknown = 0, "the reason is one that this release doesn't know",
        "read the peer's audit trail";
    NotAuthkey = 1, "the peer doesn't speak authkey",
        "check the address, and start both ends with FI_PROVIDER=authkey";
    Malformed = 2, "a handshake message was malformed or out of turn",
        "check the address, and run the same authkey release at both ends";
    Version = 3, "the two ends speak different protocol versions",
        "run the same authkey release at both ends";
    NoCommonMethod = 4, "the two ends have no method in common",
        "list the same method in FI_AUTHKEY_METHODS at both ends";
    BadProof = 5, "a proof didn't match: the keys differ, or the handshake was replayed or relayed",
        "give both ends the same auth_key, key file and core, with no NAT or proxy between them";
    UnknownTicket = 6, "the connection's ticket was used before, lapsed or never issued",
        "connect again";
    Unenrolled = 7, "a TPM is not enrolled with the other end's authority",
        "start both ends from one AUTHKEY_HOME, or enrol both nodes with one authority";
    BadGrant = 8, "a grant is forged, or is for another node, job or user",
        "start the job again to get a new grant";
    GrantExpired = 9, "a grant has expired or is not yet valid",
        "see `authkey status` for an outage or a wrong clock, and start the job again";
    OtherJob = 10, "the two ends belong to different jobs",
        "start both in one job, by one `authkey run`, --job or allocation, or use a shared key";
    WrongAddress = 11, "a node used an address that its certificate doesn't list",
        "use an address that the node is enrolled with, or had when the job started, and no NAT";
    WrongUser = 12, "the process's user is not the one in the job's grant",
        "run it as the user who started the job";
    HandshakeFailed = 13, "the TLS handshake between the agents failed",
        "check both nodes' clocks, and run the same authkey release at both ends";
    NoAgent = 14, "an agent didn't answer",
        "keep `authkey run` alive for as long as its job runs, or on a cluster run `authkey doctor`";
    AuditFailed = 15, "the decision could not be written to the audit trail",
        "make room for the audit file, or name another";
    NotListed = 16, "a job is not on the shared key's list, or there is no such key",
        "have the key's owner run `authkey key allow`";
    KeyRevoked = 17, "the shared key was revoked, for everyone or for one of the two jobs",
        "ask the key's owner for a new key, or to be allowed again";
    KeyExpired = 18, "the shared key, or a job's membership of it, has expired",
        "ask the key's owner for a new key, or to be allowed for longer";
    JobRevoked = 19, "a job was revoked",
        "start a new job under another name";
    JobEnded = 20, "this job, or the peer's, has ended",
        "close connections to a job before it ends";
    NoLedger = 21, "an agent can't read the authority's ledger of keys and revocations",
        "run `authkey key list` on that node, which says what to mend";
    NotInJob = 22, "the process is in no job of the scheduler's, and in none of its user's own",
        "start it through the scheduler, as with srun or sbatch, or with `authkey run --hosts`";
    NoGrant = 23, "the authority has no grant for the job",
        "use a partition that has authkey turned on, or have the administrator run `authkey doctor`";
    NotInGrant = 24, "a node is not one of the job's",
        "run the job's processes only on the nodes that it has now";
    WrongTpm = 25, "a node's TPM is not the one that was enrolled under its name",
        "if the TPM was replaced, have the administrator run `authkey node admit` for the new one";
    PcrMismatch = 26, "a node's measured boot is not one of the allowed states",
        "have the administrator run `authkey status` on that node, which names the PCR";
    NodeRevoked = 27, "a node was revoked",
        "start the job on other nodes";
    NoAuthority = 28, "the node's agent can't reach the authority, so the job has no grant yet",
        "start the job again when the authority is back; `authkey status` shows when it is";
    NotAdmitted = 29, "the node is not enrolled, and no administrator has admitted its TPM",
        "have the administrator run `authkey node list` and `authkey node approve`";
    NotPermitted = 30, "the authority doesn't permit that to this user, node or identity",
        "ask the administrator";
    NoTpm = 31, "the node's agent can't use its TPM",
        "have the administrator run `authkey doctor` on that node";
    NoDescriptors = 32, "the listening process has run out of file descriptors",
        "raise its limit with `ulimit -n`";
    NoIpsec = 33, "IPsec is not up between the job's nodes",
        "have the administrator run `authkey status` on them";
}

impl DenyReason {
    /// The name in audit records.
    pub fn name(self) -> String {
        serde_json::json!(self).as_str().unwrap_or_default().to_owned()
    }

    /// Whether something is out of order, rather than a right ended. A lease outlasts such a denial.
    pub fn is_outage(self) -> bool {
        matches!(
            self,
            Self::NoAgent | Self::NoLedger | Self::NoAuthority | Self::NoTpm | Self::AuditFailed
        )
    }
}

/// A refused connection, as one end learned of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Denial {
    pub reason: DenyReason,
    /// Whether the peer refused us. Its reason is then a claim that nothing proves.
    pub by_peer: bool,
    /// Our methods and the peer's, when they have none in common.
    pub methods: Option<(Methods, Methods)>,
}

impl Denial {
    /// We refuse the peer.
    pub fn ours(reason: DenyReason) -> Self {
        Self { reason, by_peer: false, methods: None }
    }

    /// The peer refuses us.
    pub fn theirs(reason: DenyReason) -> Self {
        Self { by_peer: true, ..Self::ours(reason) }
    }
}

impl fmt::Display for Denial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let who = if self.by_peer { "by the peer" } else { "here" };
        write!(f, "denied {who}: {}", self.reason.cause())?;
        if let Some((ours, theirs)) = self.methods {
            write!(f, " (ours {ours}, the peer's {theirs})")?;
        }
        write!(f, "; {}", self.reason.remedy())
    }
}
