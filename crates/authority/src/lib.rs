//! A cluster's authority. It enrols nodes, signs grants, and publishes revocations.
//!
//! `server` reads requests from the network, `api` allows or refuses each one, and `state` holds
//! what is known. Every decision is made in memory under one lock. Its outcome is a list of changes
//! to the `model`, which the `store` writes before they take effect. Instances that share a database
//! take turns at that. `docs/authority.md` gives the rules and the limits.

mod api;
mod cluster_audit;
mod commands;
mod connection_limiter;
mod error;
mod keyring;
mod manufacturers;
mod merge;
mod model;
mod server;
mod setup;
mod state;
mod store;
mod trail;
mod user_socket;

pub use crate::commands::{Restored, backup, create, move_to_postgresql, restore};
pub use crate::error::Error;
pub use crate::server::AuthorityService;
