//! A cluster's authority. It enrols nodes, signs grants, and publishes revocations.
//!
//! `server` reads requests from the network, `api` allows or refuses each one, and `state` holds
//! what is known. Every decision is made in memory under one lock, and every change is written to
//! the `store` first. `docs/authority.md` gives the rules and the limits.

mod api;
mod backup;
mod connection_limiter;
mod error;
mod keyring;
mod manufacturers;
mod server;
mod sqlite;
mod state;
mod store;

pub use crate::backup::{backup, restore};
pub use crate::error::Error;
pub use crate::server::AuthorityService;
