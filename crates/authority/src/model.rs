//! What the authority stores, and the changes that can be made to it.

mod audit_heads;
mod change;
mod contents;
mod job;
mod node;
mod revocation;

pub use self::audit_heads::AuditHeads;
pub use self::change::{BootCheck, Change, QuoteRequest, Recovery, SchedulerStatus, Stamp};
pub use self::contents::Contents;
pub use self::job::{Allocation, JobChange, JobRecord, KeyUseRecord, Revoker};
pub use self::node::{Node, StoredToken};
pub use self::revocation::{RecentRevocations, Revocation, add_recent};
