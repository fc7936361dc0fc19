//! The enforcer, as `docs/enforcer.md` describes it.
//!
//! The `sync` thread gets the policy from the authority. The `reconciler` thread owns the filter,
//! and has `path_sync` open and close paths in it. With two threads, neither an absent authority
//! nor a slow kernel holds up the other's work. Nothing that a guarded host says is trusted.

mod cache;
mod clock_offset;
mod commands;
mod drop_audit;
mod enforcer;
mod error;
mod path_audit;
mod path_sync;
mod policy;
mod reconciler;
mod settings;
mod shared;
mod startup;
mod sync;

pub use crate::startup::{TABLES, start_from};
pub use commands::{dry_run, enrol, expire, heads, remove};
pub use enforcer::Enforcer;
pub use error::Error;
