//! Callers of a real authority and a database for it, for its tests and for `bench/cluster`. None of this is installed.
//!
//! A [`SimulatedNode`] asks what an agent asks, over the same connection, but its [`SimulatedTpm`] is
//! a few keys in memory.

mod identity_client;
mod node;
mod postgres;
mod tpm;
mod trail;

pub use crate::identity_client::IdentityClient;
pub use crate::node::{SimulatedNode, TlsStream};
pub use crate::postgres::Postgres;
pub use crate::tpm::SimulatedTpm;
pub use crate::trail::SimulatedTrail;
