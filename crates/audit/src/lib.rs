//! Audit records and where they are kept, as `docs/audit.md` describes them.
//!
//! A job appends [`Record`]s to a plain [`AuditFile`]. A service keeps a chained and rotated
//! [`AuditTrail`], which [`verify`] checks. A [`Reader`] reads both, and [`Batches`] reads a trail
//! for the authority to copy.

mod audit_file;
mod batches;
mod chain;
mod coalescer;
mod files;
mod lines;
mod reader;
mod record;
mod trail;
mod verify;

pub use audit_file::{AuditFile, AuditSink};
pub use batches::{Batch, Batches, Position};
pub use chain::{ChainHead, ascii};
pub use coalescer::Coalescer;
pub use reader::{Entry, Reader};
pub use record::{Event, Origin, Record, VERSION, name_of};
pub use trail::{AuditTrail, TrailCounts, TrailHealth, TrailSettings};
pub use verify::{Finding, VerifyReport, verify};
